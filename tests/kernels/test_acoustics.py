"""The fused kernels with the acoustic rows' window, whose 256 tokens fill a tile without padding."""

import pytest
import torch

from otter.config.load import load_config
from otter.config.tasks import AcousticSimulation
from otter.data.loader import iterate_batches
from otter.data.opening import open_dataset
from otter.data.synthetic.acoustics import write_acoustics
from otter.data.well.trajectories import index_trajectories
from otter.experiment.resolve import resolve_experiment
from otter.model.forecaster import Forecaster
from otter.training.trainer import Trainer
from tests.kernels.test_stage import GPU, SMALL, TOLERANCE, compute_errors

pytestmark = pytest.mark.skipif(not GPU, reason="the paper's sizes take hours in the interpreter")


@pytest.mark.parametrize(
    ("width", "seams"), [(384, "none"), (384, "all"), (320, "none"), (576, "none"), (640, "none")]
)
def test_stage_matches_eager(width, seams):
    model = {
        "width": width,
        "heads": 16,
        "window": 16,
        "masked_seams": seams,
        "noise_channels": 4 * (width == 320),
    }
    errors = compute_errors(SMALL | model, (128, 128))
    assert all(value < TOLERANCE for value in errors.values()), errors


def test_paper_size_step_from_files_uses_fused_kernels(tmp_path):
    directory, dataset_path = tmp_path / "acoustic_scattering_maze", tmp_path / "index" / "trajectories.json"
    write_acoustics(
        directory.name, AcousticSimulation(cells=256, trajectories=(2, 1, 1), frames=24), directory
    )
    index_trajectories(directory, ["density"], dataset_path)
    dataset, device = open_dataset(dataset_path), torch.device("cuda")
    run = resolve_experiment(load_config("paper")).runs["acoustics"].config
    with device:
        trainer = Trainer(Forecaster(run.model, dataset.task, dataset.statistics), run.training)
    starts = dataset.find_starts("train", run.model.history, 1)
    requests = [(starts[indices].tolist(), 1) for indices in trainer.split_micro_batches(1)]
    batches = iterate_batches(dataset, requests, run.model.history, device)
    loss, norm = trainer.step(0, 1, 1e-6, batches).values.tolist()
    assert trainer.engine.fused and 0 < loss < 100 and 0 < norm < float("inf")
