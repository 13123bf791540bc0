import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from otter.core.batch import Batch
from otter.data.synthetic.noise import create_random_batch
from otter.inference.ensemble import Ensemble
from otter.kernels.device import select_default_device
from otter.runtime.errors import OtterError
from otter.weights.checkpoint import Checkpoint
from tests import tiny

DEVICE = select_default_device()
CRPS = {"loss": "crps", "members": 2}


def write_run(run_directory, run, shape=(9, 16)):
    forecaster = tiny.create_forecaster(run, shape)
    weights, static = forecaster.network.state_dict(), np.ones((1, *shape), np.float32)
    Checkpoint(run, forecaster.task, forecaster.statistics, static, weights, {"seconds": 1}).save(
        run_directory
    )
    return run_directory


def compute_forecasts(ensemble, batch, **options):
    return torch.stack(list(ensemble.rollout(batch, 4, **options)))


@pytest.mark.parametrize("precision", ["float32", "bf16"])
def test_a_checkpoint_alone_gives_the_same_forecast(tmp_path, precision):
    run = tiny.create_settings(precision=precision)
    ensemble = Ensemble.load([write_run(tmp_path, run)], DEVICE)
    for samples in (2, 1, 2):  # a GPU replays a graph, which must follow its input
        batch = create_random_batch(ensemble.task, samples, 4, 0, DEVICE)
        expected = torch.stack(list(tiny.create_forecaster(run, device=DEVICE).rollout(batch, 4)))
        assert tiny.compute_relative_error(compute_forecasts(ensemble, batch), expected) <= (
            0.01 if DEVICE.type == "cuda" else 1e-6
        )


@pytest.mark.parametrize("model", [{}, {"noise_channels": 4, "dropout": 0}], ids=str)
def test_a_member_does_not_depend_on_how_members_and_starts_are_batched(tmp_path, monkeypatch, model):
    ensemble = Ensemble.load([write_run(tmp_path, tiny.create_settings(model, **CRPS))], DEVICE)
    batch = create_random_batch(ensemble.task, 2, 2, 0, DEVICE)
    batched = compute_forecasts(ensemble, batch, members=4)
    monkeypatch.setattr("otter.inference.ensemble.MEMBER_BATCH_SIZE", 2)
    single_start = compute_forecasts(ensemble, Batch(*(x[1:] for x in vars(batch).values())), members=3)
    assert tiny.compute_relative_error(single_start, batched[:, 1:, :3]) < 1e-5
    assert tiny.compute_relative_error(batched[:, :, 0], batched[:, :, 1]) > 0.01
    assert tiny.compute_relative_error(compute_forecasts(ensemble, batch, members=4, seed=1), batched) > 0.01


def test_a_deep_ensemble_pools_members_with_independent_random_states(tmp_path):
    run_directory = write_run(tmp_path, tiny.create_settings(**CRPS))
    single, pooled = (
        Ensemble.load([run_directory], DEVICE),
        Ensemble.load([run_directory, run_directory], DEVICE),
    )
    batch = create_random_batch(single.task, 1, 2, 0, DEVICE)
    members = compute_forecasts(pooled, batch, members=3)
    assert torch.equal(members[:, :, :3], compute_forecasts(single, batch, members=3))
    assert tiny.compute_relative_error(members[:, :, :3], members[:, :, 3:]) > 0.01


def test_invalid_ensembles_and_checkpoints_are_rejected(tmp_path):
    first, other = (
        write_run(tmp_path / "a", tiny.create_settings()),
        write_run(tmp_path / "b", tiny.create_settings(), (9, 8)),
    )
    ensemble = Ensemble.load([first], DEVICE)
    with pytest.raises(OtterError, match="deterministic"):
        compute_forecasts(ensemble, create_random_batch(ensemble.task, 1, 2, 0, DEVICE), members=2)
    with pytest.raises(OtterError, match="channels or grid differ"):
        Ensemble.load([first, other], DEVICE)
    with pytest.raises(OtterError, match="does not exist"):
        Checkpoint.load(tmp_path)
    path = first / "weights.safetensors"
    path.write_bytes(path.read_bytes()[:-8] + bytes(8))
    with pytest.raises(OtterError, match="checksums"):
        Checkpoint.load(first)
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(OtterError, match="corrupt"):
        Checkpoint.load(first)
    save_file({"x": torch.zeros(1)}, path, {"otter": json.dumps({"format": 99})})
    with pytest.raises(OtterError, match="Upgrade otter"):
        Checkpoint.load(first)
