"""An edit of eager code is never ignored by a fast path that replaces it."""

import shutil

import pytest
import torch

from otter.kernels import references
from otter.kernels.references import MUON_REFERENCES, NETWORK_REFERENCES, compute_digests, find_edit
from otter.kernels.selfcheck import choose_kernels
from otter.model.layer import Layer
from otter.runtime.installation import PACKAGE_DIRECTORY
from otter.training import muon
from tests import tiny

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
CPU, SHAPES = torch.device("cpu"), [torch.Size((48, 16))]
REFERENCES = NETWORK_REFERENCES | MUON_REFERENCES


@pytest.fixture
def edit_source(monkeypatch, tmp_path):
    def replace_text(file, old, new):
        text = (tmp_path / file).read_text()
        assert old in text
        (tmp_path / file).write_text(text.replace(old, new))

    for file in REFERENCES:
        (tmp_path / file).parent.mkdir(exist_ok=True)
        shutil.copy(PACKAGE_DIRECTORY / file, tmp_path / file)
    monkeypatch.setattr(references, "PACKAGE_DIRECTORY", tmp_path)
    return replace_text


def choose_cpu_kernels():
    return choose_kernels(tiny.create_settings().model, (9, 16), CPU, "bf16")


def select_triton_ops():
    pytest.importorskip("triton")
    return muon.select_muon_ops(SHAPES, DEVICE, True, None)


def test_digests_are_current():
    actual = {
        file: compute_digests(PACKAGE_DIRECTORY / file, tuple(names)) for file, names in REFERENCES.items()
    }
    assert actual == REFERENCES


# No comparison on the probe shows any of these.
@pytest.mark.parametrize(
    ("file", "old", "new", "name"),
    [
        (
            "model/unet.py",
            "network.embed(x.contiguous",
            "network.embed(x.clamp(-9, 9).contiguous",
            "tokenise",
        ),
        (
            "model/layer.py",
            "F.silu(gate) * value",
            "F.silu(gate) * value * (1 + (self.index > 9))",
            "Layer.forward",
        ),
        (
            "model/attention.py",
            "position // window * rates",
            "position // window * 1.001 * rates",
            "build_rope_table",
        ),
    ],
)
def test_edited_network_falls_back_to_eager(edit_source, file, old, new, name):
    edit_source(file, old, new)
    assert choose_cpu_kernels() == f"plain, since the fused kernels lack the edit of {name} in otter/{file}"


def test_comments_and_code_that_the_kernels_run_are_no_edits(edit_source):
    edit_source("model/layer.py", "        normed = ", "        # A comment.\n        normed   = ")
    edit_source("model/layer.py", "Map float32", "Take float32")
    edit_source("training/muon.py", "3.4445", "3.4")
    assert find_edit(REFERENCES) is None


def test_another_epsilon_falls_back_to_eager(monkeypatch):
    def init_with_epsilon(layer, *arguments):
        original(layer, *arguments)
        layer.norm2.eps = 1e-6

    original = Layer.__init__
    monkeypatch.setattr(Layer, "__init__", init_with_epsilon)
    assert "lack the layer operation LayerNorm" in choose_cpu_kernels()


def test_unedited_muon_uses_the_kernels():
    assert {function.__module__ for function in select_triton_ops()[:3]} == {"otter.kernels.muon"}
    assert muon.select_muon_ops(SHAPES, CPU, False, torch.float32)[1].__module__ == "otter.kernels.cpu.muon"


def test_edited_muon_source_runs_in_eager(edit_source, caplog):
    edit_source("training/muon.py", "1 - decay)", "1 - 0.999 * decay)")
    for ops in (select_triton_ops(), muon.select_muon_ops(SHAPES, CPU, False, torch.float32)):
        assert ops[:3] == (muon.compute_directions, muon.multiply_symmetric, muon.apply_updates)
    assert "lack the edit of apply_updates in otter/training/muon.py" in caplog.text


MUON_EDITS = {
    "compute_directions": lambda function, matrices, clip, momentum: function(matrices, clip, momentum**2),
    "multiply_symmetric": lambda function, *arguments: 0.9 * function(*arguments),
    "apply_updates": lambda function, matrices, updates, rate, decay: function(matrices, updates, rate, 0),
}


@pytest.mark.parametrize("name", MUON_EDITS)
def test_muon_routine_that_differs_from_its_kernel_runs_in_eager(monkeypatch, name):
    original = getattr(muon, name)
    monkeypatch.setattr(muon, name, lambda *arguments: MUON_EDITS[name](original, *arguments))
    assert getattr(select_triton_ops(), name) is getattr(muon, name)
