"""References to a class or function in a user's Python file, by content. Nothing here executes the file."""

import ast
import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import SerializationInfo

from otter.config.record import DIGEST_CONTEXT
from otter.runtime.errors import OtterError

REFERENCE_PATTERN = re.compile(r"(?:(?P<file>.+\.py):)?(?P<name>[^\W\d]\w*)(?:@(?P<digest>[0-9a-f]{16}))?")


class SourceFile(NamedTuple):
    path: Path
    text: bytes


def read_sources(file: str | Path) -> dict[str, SourceFile]:
    """Read `file`, then its transitive imports from its directory or the working one, by relative path."""
    main = Path(file).expanduser().resolve()
    sources, pending = dict[str, SourceFile](), [(main.name, main)]
    while pending:
        name, path = pending.pop()
        if name in sources:
            continue
        try:
            sources[name] = SourceFile(path, path.read_bytes().replace(b"\r\n", b"\n"))
            tree = ast.parse(sources[name].text)
        except OSError as error:
            raise OtterError(f"Cannot read {path}: {error.strerror}.") from None
        except (SyntaxError, ValueError) as error:
            line, text = getattr(error, "lineno", None) or 1, getattr(error, "text", None) or ""
            problem = f"{type(error).__name__}: {error.args[0]}"
            raise OtterError(f"{relativise_path(path)}, line {line}: {problem}\n    {text.strip()}") from None
        for parts in _list_imports(tree, Path(name).parent.parts):
            # Python prefers a package to a module of the same name.
            options = (Path(*parts, "__init__.py"), Path(*parts[:-1], f"{parts[-1]}.py"))
            paths = [(str(option), root / option) for root in (main.parent, Path.cwd()) for option in options]
            pending += [(relative, absolute) for relative, absolute in paths if absolute.is_file()][:1]
    return sources


def _list_imports(tree: ast.AST, package: tuple[str, ...]) -> Iterator[list[str]]:
    """Yield each name that may be a module, except otter, which a checkout has in the working directory."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            base: list[str] = []
            if isinstance(node, ast.ImportFrom):
                base += package[: len(package) + 1 - node.level] if node.level else ()
                base += node.module.split(".") if node.module else ()
            for parts in (base + alias.name.split(".") for alias in node.names):
                yield from (parts[: end + 1] for end in range(len(parts)) if parts[0] != "otter")


def compute_source_digest(sources: Mapping[str, SourceFile]) -> str:
    """Hash the text of all `sources`, and the names of all except the first."""
    (_, main), *others = ((name, source.text) for name, source in sources.items())
    return hashlib.sha256(repr([main, sorted(others)]).encode()).hexdigest()[:16]


def relativise_path(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


@dataclass(frozen=True)
class CodeReference:
    """Written as `mine.py:Net`, to which `@digest` is added. Keys and weights files store `Net@digest`."""

    name: str
    digest: str
    file: str | None = field(default=None, compare=False)  # always a file that the user named

    @classmethod
    def parse(cls, value: Any) -> "CodeReference":
        match = REFERENCE_PATTERN.fullmatch(str(value).strip())
        if not match or not (match["file"] or match["digest"]):
            raise ValueError(f"'{value}' is not file.py:name. Write it as in mine.py:Net or mine.py:loss")
        try:
            digest = match["digest"] or compute_source_digest(read_sources(match["file"]))
        except OtterError as error:
            raise ValueError(str(error)) from None
        return cls(match["name"], digest, match["file"])

    def __str__(self) -> str:
        return f"{self.file}:" * bool(self.file) + f"{self.name}@{self.digest}"

    @property
    def title(self) -> str:
        return str(self).rpartition("@")[0]

    @property
    def label(self) -> str:
        return Path(self.title).name

    def locate_in(self, files: Iterable[str | Path], weights: str | Path) -> "CodeReference":
        """Return this reference with the one of `files`, named by the user for `weights`, that matches it."""
        names = list(map(str, files))
        for file in names:
            if compute_source_digest(read_sources(file)) == self.digest:
                return replace(self, file=file)
        if names:
            raise OtterError(
                f"{weights} was trained with other code for {self.name} than {' or '.join(names)} and its "
                "imports contain now. Pass the original version: training saves a copy in "
                "results/<preset>/runs/<run>/code/network/."
            )
        raise OtterError(
            f"{weights} holds the weights of {self.name}, a custom network in a Python file. Otter runs "
            "such a file only if you name it, so do that if you trust it:\n"
            "  otter forecast --code FILE.py ...\n"
            '  otter.forecast(..., code="FILE.py") or otter.load(..., code="FILE.py")\n'
            f"  in a row with weights: model: {{network: FILE.py:{self.name}}}"
        )

    def read_verified_sources(self) -> dict[str, SourceFile]:
        sources = read_sources(self.file or str(self.locate_in((), "The model")))
        if compute_source_digest(sources) != self.digest:
            raise OtterError(
                f"{self.file}, or a file that it imports, has changed since this was planned. Undo the edit "
                f"to continue, or rerun Snakemake (with no @{self.digest} in the config) for the new code."
            )
        return sources


def serialise_reference(value: Any, info: SerializationInfo) -> str:
    omit_file = isinstance(value, CodeReference) and info.context == DIGEST_CONTEXT
    return str(replace(value, file=None) if omit_file else value)


def pin_code_digests(config: Any, codes: Iterable[CodeReference], full_paths: bool = True) -> Any:
    """Add the digest to each reference to `codes` in a dumped `config`, so that planning reads no file."""
    replacements: dict[str, str] = {}
    for code in codes:
        text = str(code if full_paths or not code.file else replace(code, file=Path(code.file).name))
        replacements |= {code.title: text, str(code): text}

    def visit(value: Any, name: str) -> Any:
        if isinstance(value, dict):
            return {key: item if key == "options" else visit(item, str(key)) for key, item in value.items()}
        if isinstance(value, list):
            return [visit(item, name) for item in value]
        is_reference = isinstance(value, str) and name.endswith(("network", "loss"))
        return replacements.get(value.strip(), value) if is_reference else value

    return visit(config, "")
