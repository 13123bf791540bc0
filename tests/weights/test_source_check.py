"""Weights must not load under edited network code that computes another function."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from otter.config.run import ModelSettings
from otter.inference.importing import import_model
from otter.model import attention
from otter.model.layer import Layer
from otter.runtime.errors import OtterError
from otter.runtime.source import Source, get_source
from otter.weights import checkpoint as checkpoint_module
from otter.weights.checkpoint import Checkpoint
from otter.weights.source import read_metadata
from otter.weights.tensor_file import read_tensors, write_tensors
from tests import tiny

EDITED = Source(edits={"model/attention.py": "0123456789abcdef"})
SHAPE = (17, 32)


def create_checkpoint(**model):
    """Window 8 has shift 4, and 2 after `edit_window_shift`."""
    settings = tiny.create_settings({"window": 8, "patch": 1} | model)
    forecaster = tiny.create_forecaster(settings, SHAPE)
    static, weights = np.ones((1, *SHAPE), np.float32), forecaster.network.state_dict()
    cost = {"provenance": {"commit": "abc123"}}
    return Checkpoint(settings, forecaster.task, forecaster.statistics, static, weights, cost)


def set_source(monkeypatch, source):
    monkeypatch.setattr(checkpoint_module, "get_source", lambda stage: source)


def edit_window_shift(monkeypatch):
    """Shift windows by a third of their size instead of half."""
    token_order = attention.TokenOrder
    monkeypatch.setattr(
        attention, "TokenOrder", lambda grid, window, shift: token_order(grid, window, shift and window // 3)
    )
    set_source(monkeypatch, EDITED)


def remove_fields(path, *names):
    tensors, record = read_tensors(path, 1)
    write_tensors(path, 1, tensors, {name: value for name, value in record.items() if name not in names})


@pytest.fixture
def path(tmp_path, monkeypatch):
    set_source(monkeypatch, Source())
    create_checkpoint().save(tmp_path / "run")
    return tmp_path / "run/weights.safetensors"


def test_the_current_source_is_recorded(tmp_path):
    create_checkpoint().save(tmp_path)
    assert Checkpoint.load(tmp_path).source == get_source("network")


def test_unchanged_source_computes_no_reference_output(path, monkeypatch):
    monkeypatch.setattr(checkpoint_module, "compute_reference_output", None)
    loaded = Checkpoint.load(path)
    loaded.save(path.parent)
    assert len(loaded.reference_output) == 256
    assert Checkpoint.load(path).reference_output == loaded.reference_output


def test_an_edit_that_computes_the_same_function_is_accepted(path, monkeypatch):
    set_source(monkeypatch, EDITED)
    assert Checkpoint.load(path).source == Source()


def test_an_edited_window_shift_is_rejected_even_if_kept(path, monkeypatch):
    edit_window_shift(monkeypatch)
    monkeypatch.setattr(checkpoint_module, "is_kept", lambda *_: True)
    with pytest.raises(OtterError, match=r"commit abc123.*model/attention\.py.*relative RMS difference"):
        Checkpoint.load(path)


def test_edited_shapes_are_rejected(path, monkeypatch):
    set_source(monkeypatch, EDITED)
    monkeypatch.setattr(ModelSettings, "hidden_width", property(lambda model: 7))
    with pytest.raises(OtterError, match=r"model/attention\.py.*other shapes: .*ffn_in"):
        Checkpoint.load(path)


def test_the_reference_output_covers_noise_conditioning_and_not_dropout(tmp_path, monkeypatch):
    set_source(monkeypatch, Source())
    outputs = []
    for rate in (0.0, 0.5):
        create_checkpoint(noise_channels=4, dropout=rate, drop_path=rate).save(tmp_path)
        outputs.append(Checkpoint.load(tmp_path).reference_output)
    assert outputs[0] == outputs[1]
    set_source(monkeypatch, EDITED)
    modulate = Layer.modulate_norms
    monkeypatch.setattr(Layer, "modulate_norms", lambda layer, noise: modulate(layer, 2 * noise))
    with pytest.raises(OtterError, match="relative RMS difference"):
        Checkpoint.load(tmp_path)


@pytest.mark.parametrize("fields", [["reference_output"], ["reference_output", "source"]], ids=str)
def test_without_a_reference_output_an_edit_must_be_kept(path, monkeypatch, fields):
    remove_fields(path, *fields)
    Checkpoint.load(path)
    set_source(monkeypatch, EDITED)
    monkeypatch.setattr(checkpoint_module, "is_kept", lambda *_: False)
    with pytest.raises(OtterError, match=r"Undo the edit, or use it after `otter keep`"):
        Checkpoint.load(path)
    monkeypatch.setattr(checkpoint_module, "is_kept", lambda *args: args == ("network", Source(), EDITED))
    Checkpoint.load(path)


def test_saving_under_edited_source_does_not_bypass_the_check(path, monkeypatch, tmp_path):
    loaded = Checkpoint.load(path)
    edit_window_shift(monkeypatch)
    monkeypatch.setattr(checkpoint_module, "is_kept", lambda *_: False)
    copied_weights = {name: weight.clone() for name, weight in loaded.weights.items()}
    for changes in ({"cost": {}}, {"weights": copied_weights}):
        replace(loaded, **changes).save(tmp_path / "copy")
        with pytest.raises(OtterError, match="source code has changed"):
            Checkpoint.load(tmp_path / "copy")


def test_importing_kept_weights_retains_their_source_and_commit(path, monkeypatch, tmp_path):
    remove_fields(path, "reference_output")
    edit_window_shift(monkeypatch)
    monkeypatch.setattr(checkpoint_module, "is_kept", lambda *_: True)
    import_model(str(path), tmp_path / "copy")
    monkeypatch.setattr(checkpoint_module, "is_kept", lambda *_: False)
    with pytest.raises(OtterError, match=r"commit abc123.*otter keep"):
        Checkpoint.load(tmp_path / "copy")


def test_changed_weights_get_a_new_reference_output(path, monkeypatch):
    loaded = Checkpoint.load(path)
    replace(loaded, weights=loaded.weights | {"head.bias": loaded.weights["head.bias"] + 1}).save(path.parent)
    set_source(monkeypatch, EDITED)
    np.testing.assert_allclose(
        Checkpoint.load(path).reference_output, np.add(loaded.reference_output, 1), 1e-4, 1e-4
    )


def test_saving_changes_no_random_state_flag_or_weight(tmp_path):
    def get_state():
        generators = torch.get_rng_state().tolist(), str(np.random.get_state()[1:3]), random.getstate()
        return generators, torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32

    checkpoint = create_checkpoint()
    expected_weights = {name: weight.clone() for name, weight in checkpoint.weights.items()}
    expected_state = get_state()
    checkpoint.save(tmp_path)
    assert get_state() == expected_state
    assert np.std(read_metadata(tmp_path / "weights.safetensors", 1)["reference_output"]) > 0
    for weights in (checkpoint.weights, Checkpoint.load(tmp_path).weights):
        torch.testing.assert_close(weights, expected_weights, rtol=0, atol=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_reference_output_from_a_gpu_is_reproduced_on_the_cpu(tmp_path, monkeypatch):
    set_source(monkeypatch, Source())
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    checkpoint = create_checkpoint(width=128)
    replace(checkpoint, weights={name: x.cuda() for name, x in checkpoint.weights.items()}).save(tmp_path)
    set_source(monkeypatch, EDITED)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    Checkpoint.load(tmp_path)


@pytest.mark.parametrize(("max_flops", "is_stored"), [(1e6, False), (1e9, True)])
def test_importing_on_a_cpu_omits_a_costly_reference_output(max_flops, is_stored, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr("otter.inference.importing.MAX_REFERENCE_FLOPS", max_flops)
    create_checkpoint().save(tmp_path)
    remove_fields(tmp_path / "weights.safetensors", "reference_output")
    import_model(str(tmp_path), tmp_path / "imported")
    assert bool(Checkpoint.load(tmp_path / "imported").reference_output) == is_stored
