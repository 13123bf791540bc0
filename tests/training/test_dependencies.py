"""A custom network whose function depends on more than its source text and its weights."""

import shutil
import sys
from collections import defaultdict

import numpy as np
import pytest
import torch

from otter.config.load import load_config
from otter.core.dependencies import describe_changed_dependencies
from otter.core.jobs import TrainJob
from otter.data.synthetic.noise import create_random_batch, create_synthetic_task
from otter.inference.ensemble import Ensemble
from otter.runtime.errors import Interrupted, OtterError
from otter.runtime.stopping import StopSignal
from otter.training.job import run_job
from otter.training.selection import copy_best_run
from otter.training.smoke_check import check_custom_code
from tests import tiny
from tests.training.jobs import CPU, run_job_in_process

NETWORK = """
import os
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

sys.path.insert(0, "library")
from shared_layers.factors import FACTOR


class Net(nn.Module):
    def __init__(self, inputs, outputs, shape):
        super().__init__()
        self.first, self.last = nn.Conv2d(inputs, 4, 1), nn.Conv2d(4, outputs, 1)
        nn.init.zeros_(self.last.weight)
        self.offset = float(np.load(Path(__file__).with_name("offset.npy")))
        self.offset += float(os.environ.get("NETWORK_OFFSET", Path(".settings").read_text()))
        self.register_buffer("pattern", torch.randn(shape), persistent=False)

    def forward(self, x):
        return self.last(self.first(x) * FACTOR + self.offset + self.pattern)
"""
MACHINE = load_config("demo").machine


def unload_modules():
    """Imitate a new process."""
    for name in [name for name in sys.modules if name.startswith(("shared_layers", "otter_user"))]:
        del sys.modules[name]
    sys.path_importer_cache.clear()


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("otter.model.file_reads._accesses", defaultdict(set))
    (tmp_path / "library/shared_layers").mkdir(parents=True)
    (tmp_path / "library/shared_layers/__init__.py").touch()
    (tmp_path / "library/shared_layers/factors.py").write_text("FACTOR = 1\n")
    (tmp_path / "net.py").write_text(NETWORK)
    (tmp_path / ".settings").write_text("0")
    np.save("offset.npy", 0.5)
    unload_modules()


def create_job(run_directory, parent=None, **training):
    short = {"length": "2 steps", "validations": 1, "validation_starts": 1}
    settings = tiny.create_settings({"network": "net.py:Net"}, **short | training)
    return TrainJob(
        name="run", settings=settings, machine=MACHINE, run_directory=run_directory, parent=parent
    )


def load_network(run_directory, code="net.py"):
    unload_modules()
    return Ensemble.load([run_directory], CPU, code=[code]).runs[0][0].network.module


@pytest.mark.parametrize("changed", ["offset.npy", "library/shared_layers/factors.py", "NETWORK_OFFSET"])
def test_a_changed_input_makes_the_run_stale_or_refused(changed, dataset_path, tmp_path, monkeypatch):
    run_job_in_process(create_job(run_directory := tmp_path / "run"), dataset_path)
    np.save("offset.npy", 0.5)  # the same content
    assert not describe_changed_dependencies(run_directory) and load_network(run_directory)
    if changed == "offset.npy":
        np.save(changed, 3.0)
    elif changed == "NETWORK_OFFSET":
        monkeypatch.setenv(changed, "3")
    else:
        (tmp_path / changed).write_text("FACTOR = 2.5\n")
    assert changed == "NETWORK_OFFSET" or f"({changed})" in describe_changed_dependencies(run_directory)
    with pytest.raises(OtterError, match="does not compute what it did in training"):
        load_network(run_directory)
    with pytest.raises(OtterError, match="does not compute what it did in training"):
        run_job_in_process(create_job(tmp_path / "child", run_directory), dataset_path)


def test_a_run_does_not_resume_with_a_changed_file(dataset_path, tmp_path):
    with pytest.raises(Interrupted):
        run_job_in_process(create_job(tmp_path / "run"), dataset_path, interrupt=True)
    np.save("offset.npy", 3.0)
    with pytest.raises(OtterError, match=r"Cannot resume .* \(offset.npy\)"):
        run_job_in_process(create_job(tmp_path / "run"), dataset_path)


def test_the_copied_code_suffices_and_has_no_hidden_file(dataset_path, tmp_path):
    run_job_in_process(create_job(tmp_path / "run"), dataset_path)
    copy_best_run([tmp_path / "run"], best := tmp_path / "best")
    shutil.rmtree("library")
    np.save("offset.npy", 3.0)
    assert load_network(best, best / "code/network/net.py").offset == 0.5
    assert {str(path.relative_to(best / "code/network")) for path in best.glob("code/**/*.*")} == {
        *("net.py", "offset.npy"),
        *("external-modules/shared_layers/__init__.py", "external-modules/shared_layers/factors.py"),
    }


def test_descendants_with_other_seeds_keep_an_unsaved_buffer(dataset_path, tmp_path):
    directories = [tmp_path / name for name in ("parent", "child", "grandchild")]
    for seed, (parent, directory) in enumerate(zip([None, *directories], directories), 1):
        run_job_in_process(create_job(directory, parent, seed=seed), dataset_path)
    patterns = [load_network(directory).pattern for directory in directories]
    assert all(torch.equal(pattern, patterns[0]) for pattern in patterns)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("torch.randn(shape)", "torch.tensor(np.random.default_rng().normal(size=shape)).float()"),
        ("        return self.last", "        self.pattern += self.training\n        return self.last"),
    ],
)
def test_unsaved_state_that_no_seed_restores_is_refused_before_training(old, new, dataset_path, tmp_path):
    (tmp_path / "net.py").write_text(NETWORK.replace(old, new))
    job = create_job(tmp_path / "run")
    with pytest.raises(OtterError, match="outside its state_dict"):
        check_custom_code(job.settings, None, *create_synthetic_task((5, 8), 3, 1))
    with pytest.raises(OtterError, match="outside its state_dict"):
        run_job_in_process(job, dataset_path)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_network_that_caches_a_tensor_trains_and_loads_on_a_gpu(dataset_path, tmp_path):
    caching = "        self.one = getattr(self, 'one', x.new_ones(1))\n        return self.one * self.last"
    (tmp_path / "net.py").write_text(NETWORK.replace("        return self.last", caching))
    run_job(create_job(tmp_path / "run", precision="bf16"), dataset_path, StopSignal())
    for device in (torch.device("cuda"), CPU):
        ensemble = Ensemble.load([tmp_path / "run"], device, code=["net.py"])
        assert next(ensemble.rollout(create_random_batch(ensemble.task, 1, 2, 0, device), 1)).isfinite().all()
