"""The digests of the source, and the versions that the package ships."""

import json

import pytest

from otter.runtime import source
from otter.runtime.source import STAGES, Source, get_source, list_stage_files, write_lock
from otter.runtime.syntax import scan_module, scan_package

MODULE = '''"""A docstring."""
import math
from otter.model import layer


def scale(x, factor=0.5):
    return math.cos(x * factor) + f(x, "a")  # a comment
'''


def test_the_shipped_digests_are_those_of_the_source():
    """After an edit, run `otter job lock-source`, and name the stages that still compute the same."""
    assert {stage: [*edits] for stage in STAGES if (edits := get_source(stage).edits)} == {}


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        ("A docstring.", "Another.", True),
        ("a comment", "another", True),
        ("):\n", '):\n    """A new docstring."""\n', True),
        ('f(x, "a")', "(f(\n        x,\n        'a',\n    ))", True),
        ("import math\nfrom otter.model import layer", "from otter.model import layer\nimport math", True),
        ("\n", "\r\n", True),
        ("0.5", "0.25", False),
        ("0.5", "0", False),
        ("=0.5", "=None", False),
        (" * ", " / ", False),
        ('"a"', '""', False),
        ("x * factor", "factor * x", False),
        ("import math", "import cmath as math", False),
    ],
)
def test_a_digest_follows_the_syntax_tree(old, new, is_same):
    digests = {scan_module(text.encode(), "otter")[0] for text in (MODULE, MODULE.replace(old, new))}
    assert (len(digests) == 1) == is_same


def test_relative_and_nested_imports_are_detected():
    text = b"from . import a\nfrom ..b import c\ndef f():\n    import otter.d.e"
    assert scan_module(text, "otter.model")[1] == ["otter.b.c", "otter.d.e", "otter.model.a"]


def test_every_numerical_module_belongs_to_a_stage():
    packages = tuple(f"otter/{n}/" for n in ("data", "model", "kernels", "training", "evaluation", "weights"))
    covered = {name for stage in STAGES for name in list_stage_files(stage)}
    uncovered = {name for name in scan_package() if name.startswith(packages)} - covered
    # Commands and benchmarks, whose outputs are not in the store, and a download, which only copies.
    assert {name.removeprefix("otter/") for name in uncovered} == {
        "data/prepare/export.py",
        "data/well/download.py",
        "evaluation/command.py",
        "training/smoke_check.py",
        "weights/example.py",
    }


def test_a_release_keeps_a_version_only_where_it_is_told_to(tmp_path, monkeypatch):
    lock = json.loads(source.LOCK_PATH.read_text())
    lock["files"]["otter/model/layer.py"] = "an earlier digest"
    (path := tmp_path / "stages.json").write_text(json.dumps(lock))
    monkeypatch.setattr(source, "LOCK_PATH", path)
    monkeypatch.setattr(source, "get_source", get_source.__wrapped__)
    edited = source.get_source("training")
    assert [*edited.edits] == ["otter/model/layer.py"]
    write_lock(["scoring"])
    assert source.get_source("scoring") == Source(lock["versions"]["scoring"])
    # What was made from the edited source stays current, and what was made before does not.
    assert source.get_source("training").identity == edited.identity != lock["versions"]["training"]
