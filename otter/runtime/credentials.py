"""Keep the credentials in URLs out of jobs' command lines, which Snakemake logs and other users can list.

A command has a placeholder instead, which names a file that only the user can read.
"""

import json
import os
import re
import secrets
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

from otter.runtime.errors import OtterError, redact_credentials
from otter.runtime.files import write_atomically

PLACEHOLDER = re.compile(r"otter-credential-[0-9a-f]{16}")


def get_private_directory() -> Path:
    (directory := Path(".snakemake") / "private").mkdir(0o700, parents=True, exist_ok=True)
    return directory


def find_credentials(value: Any) -> Iterator[str]:
    """Yield `://user:password@` and `?query` of each URL in the JSON value `value`."""
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from find_credentials(item)
    elif isinstance(value, str) and (url := re.match(r"[\w+]+(://[^/]*@)?(?(1)|://)[^?]*(\?.+)?", value)):
        yield from filter(None, url.groups())


class CredentialMask:
    def __init__(self, config: Any) -> None:
        """Store the credentials of the JSON value `config`, as they are and as JSON escapes them."""
        texts = {
            text
            for part in find_credentials(config)
            for text in (part, json.dumps(part)[1:-1], json.dumps(part, ensure_ascii=False)[1:-1])
        }
        self.placeholders = {text: _store_credential(text) for text in sorted(texts, key=len, reverse=True)}

    def apply(self, text: str) -> str:
        for credential, placeholder in self.placeholders.items():
            text = text.replace(credential, f"[{placeholder}]")
        return text


def _store_credential(text: str) -> str:
    """Return its placeholder. It is random, since a digest would let others test guesses of a password."""
    paths = sorted(path for path in get_private_directory().iterdir() if PLACEHOLDER.fullmatch(path.name))
    if not (path := next((path for path in paths if path.read_bytes() == os.fsencode(text)), None)):
        path = get_private_directory() / f"otter-credential-{secrets.token_hex(8)}"
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(os.fsencode(text))
    return path.name


def _read_credential(match: re.Match[str]) -> str:
    if not (path := get_private_directory() / match[0][1:-1]).exists():
        raise OtterError(f"{path}, which held a URL's credentials, was deleted. Start Snakemake again.")
    return os.fsdecode(path.read_bytes())


class _RedactingStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(redact_credentials(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def restore_credentials(arguments: list[str]) -> list[str]:
    """Replace the placeholders in `arguments`. Then tracebacks and libraries' warnings are redacted too."""
    restored = [re.sub(rf"\[{PLACEHOLDER.pattern}\]", _read_credential, word) for word in arguments]
    if restored != arguments:
        sys.stdout, sys.stderr = _RedactingStream(sys.stdout), _RedactingStream(sys.stderr)
    return restored
