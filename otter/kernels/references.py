"""Detect edits of the eager code that a fast path replaces.

A comparison of outputs misses an edit whose effect is small, or absent at the size that is compared. Each
replaced definition is therefore identified by the digest of its syntax tree. After changing one together
with its kernels, update its digest here: tests/kernels/test_references.py prints the new value.
"""

import ast
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from otter.runtime.installation import PACKAGE_DIRECTORY
from otter.runtime.syntax import scan_module

References = dict[str, dict[str, str]]  # the digest of each definition in each file

NETWORK_REFERENCES: References = {
    "model/layer.py": {"Layer.forward": "a5560b5a", "Layer._apply_norm": "660a131c", "run_eager": "b593793b"},
    "model/attention.py": {
        "build_rope_table": "7f90d6fa",
        "WindowAttention": "f9629486",
        "_apply_rope": "8a7d66f2",
    },
    "model/order.py": {"TokenOrder": "cc9c54c6", "_select_tokens": "0c26f608", "_Permute": "bcf11812"},
    "model/randomness.py": {"mix_bits": "06aba7fe", "derive_odd_keys": "ef68726b", "Dropout": "0b419cf0"},
    "model/unet.py": {"tokenise": "56dc3612", "untokenise": "bd72e30b"},
}
MUON_REFERENCES: References = {
    "training/muon.py": {
        "MIN_NORM": "a91a5879",
        "compute_directions": "de2a44ee",
        "multiply_symmetric": "3555d18d",
        "apply_updates": "a77c7199",
    },
}


def _list_definitions(body: list[ast.stmt], prefix: str = "") -> Iterator[tuple[str, ast.stmt]]:
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield prefix + node.name, node
        if isinstance(node, ast.ClassDef):
            yield from _list_definitions(node.body, f"{node.name}.")
        elif isinstance(node, ast.Assign):
            yield from ((prefix + ast.unparse(target), node) for target in node.targets)


@cache
def compute_digests(path: Path, names: tuple[str, ...]) -> dict[str, str]:
    """Return the digest of the last definition of each of `names` that the file `path` has."""
    nodes = {
        name: node for name, node in _list_definitions(ast.parse(path.read_bytes()).body) if name in names
    }
    return {name: scan_module(ast.unparse(node).encode(), "otter")[0][:8] for name, node in nodes.items()}


def find_edit(references: References) -> str | None:
    """Return the defect of the fast path if one of `references` has been edited."""
    for file, expected_digests in references.items():
        digests = compute_digests(PACKAGE_DIRECTORY / file, tuple(expected_digests))
        for name, expected in expected_digests.items():
            if digests.get(name) != expected:
                return f"lack the edit of {name} in otter/{file}"
    return None
