"""The periods that weights have seen, through training, importing and fine-tuning."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from otter.config.load import load_config
from otter.config.record import Period
from otter.core.jobs import TrainJob
from otter.core.training_period import find_overlap, require_no_training_overlap
from otter.data.opening import open_dataset
from otter.inference.importing import import_model
from otter.runtime.errors import OtterError
from otter.weights.source import RELEASED, ModelFiles
from tests import tiny
from tests.training.jobs import run_job_in_process


def test_imported_and_fine_tuned_weights_are_refused_on_an_ancestors_frames(dataset_path, tmp_path):
    times, machine = open_dataset(dataset_path).times, load_config("demo").machine

    def train_run(name, first, last, parent=None):
        period = Period.model_validate(np.datetime_as_string(times[[first, last]], "m").tolist())
        settings = tiny.create_settings(length="1 step", validations=1, validation_starts=1, period=period)
        job = TrainJob(name=name, settings=settings, machine=machine, run_directory=tmp_path / name)
        run_job_in_process(job.model_copy(update={"parent": parent}), dataset_path)

    train_run("parent", 2, 8)
    import_model(str(tmp_path / "parent"), tmp_path / "imported")
    train_run("child", 12, 20, tmp_path / "imported")
    for name, seen in {"imported": [*range(2, 9)], "child": [*range(2, 9), *range(12, 21)]}.items():
        require_no_training_overlap([tmp_path / name], np.delete(times, seen), True)
        require_no_training_overlap([tmp_path / name], times, False)  # real data with the same dates
        for index in seen:
            with pytest.raises(OtterError, match=f"'{name}' were trained on"):
                require_no_training_overlap([tmp_path / name], times[[0, index]], True)


def test_the_authors_weights_have_seen_1979_to_2019(tmp_path):
    repository = next(iter(RELEASED))
    save_file({"backbone_network.weight": torch.zeros(1)}, tmp_path / "weights")
    cost = {"credit": ModelFiles(tmp_path / "weights", f"hf://{repository}", repository).credit}
    times = np.array(["1978-12-31T18", "1979-01-01T00", "2019-12-31T18", "2020-01-01T00"], "datetime64[h]")
    assert [bool(find_overlap(cost, time, False)) for time in times] == [False, True, True, False]
    assert not find_overlap({"credit": ModelFiles(tmp_path / "weights", "mine").credit}, times, False)
