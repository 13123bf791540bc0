"""Digests of the package's modules that ignore comments, docstrings, formatting and import order."""

import ast
import hashlib
from contextlib import suppress
from functools import cache
from typing import Any

from platformdirs import user_cache_path

from otter.runtime.errors import OtterError
from otter.runtime.files import read_record, write_record
from otter.runtime.installation import PACKAGE_DIRECTORY


def scan_module(text: bytes, package: str) -> tuple[str, list[str]]:
    """Return the digest of the module `text` in `package`, and the dotted names that it imports."""
    bindings: set[tuple[str, str]] = set()

    def serialise_node(node: Any) -> Any:
        """Unlike `ast.dump`, this gives the same result in each Python version."""
        if isinstance(node, list):
            return [part for part in map(serialise_node, node) if part]
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = []
            if isinstance(node, ast.ImportFrom):
                prefix = [package.rsplit(".", node.level - 1)[0] if node.level else "", node.module or ""]
            bindings.update((".".join([*filter(None, prefix), a.name]), a.asname or "") for a in node.names)
            return None
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            return None
        if isinstance(node, ast.Constant):
            return repr(node.value)
        if not isinstance(node, ast.AST):
            return repr(node)
        fields = ((name, serialise_node(value)) for name, value in ast.iter_fields(node) if value)
        return type(node).__name__, [(name, value) for name, value in fields if value]

    tree = serialise_node(ast.parse(text))
    digest = hashlib.sha256(repr((tree, sorted(bindings))).encode()).hexdigest()[:16]
    return digest, sorted({name for name, _ in bindings})


@cache
def scan_package() -> dict[str, tuple[str, list[str]]]:
    """Return `scan_module` of each file by its path, such as otter/model/layer.py. It is cached on disk."""
    paths = sorted(PACKAGE_DIRECTORY.rglob("[!.]*.py"))
    texts = {path.relative_to(PACKAGE_DIRECTORY.parent).as_posix(): path.read_bytes() for path in paths}
    content = hashlib.sha256(b"\0".join(name.encode() + text for name, text in texts.items())).hexdigest()
    cache_path = user_cache_path("otter") / "source" / f"{content[:32]}.json"
    with suppress(OtterError, OSError):
        return dict(read_record(cache_path, 1)["modules"])
    modules = {}
    for name, text in texts.items():
        try:
            modules[name] = scan_module(text, name.rpartition("/")[0].replace("/", "."))
        except SyntaxError as error:
            raise OtterError(f"{name}, line {error.lineno}: SyntaxError: {error.msg}") from None
    with suppress(OSError):  # compute nodes may be unable to write to the home directory
        write_record(cache_path, 1, {"modules": modules})
    return modules
