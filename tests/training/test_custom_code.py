"""A custom network and loss in the training loop."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from otter.config.load import load_config
from otter.config.record import compute_digest
from otter.core.jobs import TrainJob
from otter.data.synthetic.noise import create_random_batch, create_synthetic_task
from otter.inference.ensemble import Ensemble
from otter.model.forecaster import Forecaster
from otter.runtime.errors import Interrupted, OtterError
from otter.training.loss import Loss
from otter.training.memory import MemoryBudget
from otter.training.smoke_check import check_custom_code
from otter.training.trainer import Trainer
from otter.weights.checkpoint import Checkpoint
from otter.weights.tensor_file import read_tensors, write_tensors
from tests import custom_code, tiny
from tests.commands import ROOT
from tests.training.jobs import CPU, run_on_ranks, train_in_process

MACHINE = load_config("demo", {"machine": {"micro_batch": 2}}).machine
SHORT_TRAINING = {"length": "4 steps", "rollout": [1, 2], "validations": 2, "validation_starts": 2}
TASK = create_synthetic_task((5, 8), 3, 1)


@pytest.fixture
def code(tmp_path):
    return custom_code.write_sources(tmp_path)


def create_settings(code, options=None, **training):
    return tiny.create_settings(
        {"network": f"{code}/mine.py:Net", "options": options}, **SHORT_TRAINING | training
    )


def create_job(run_directory, settings, parent=None):
    return TrainJob(
        name="run", settings=settings, machine=MACHINE, run_directory=run_directory, parent=parent
    )


@pytest.mark.slow
def test_resuming_is_bit_identical_and_members_are_reproducible(dataset_path, code, tmp_path):
    parent = tmp_path / "parent"
    train_in_process(create_job(parent, create_settings(code, {"dropout": 0})), dataset_path).save(parent)
    run = create_settings(code, loss=f"{code}/losses.py:crps", members=2)
    uninterrupted = train_in_process(create_job(tmp_path / "a", run, parent), dataset_path)
    job = create_job(tmp_path / "b", run, parent)
    for _ in range(3):
        with pytest.raises(Interrupted):
            train_in_process(job, dataset_path, interrupt=True)
    train_in_process(job, dataset_path, interrupt=True).save(job.run_directory)
    torch.testing.assert_close(Checkpoint.load(tmp_path / "b").weights, uninterrupted.weights, rtol=0, atol=0)
    # Two runs, of two micro-batches and 1 + 1 + 2 + 2 leads, through a block that is used twice.
    assert uninterrupted.weights["module.block.1.num_batches_tracked"] == 2 * 2 * 6 * 2
    assert uninterrupted.weights["module.frozen"] == 1

    ensemble = Ensemble.load([tmp_path / "b"], CPU, code=[code / "losses.py", code / "mine.py"])
    batch = create_random_batch(ensemble.task, 2, 2, 0, CPU)
    *_, batched = ensemble.rollout(batch, 2, 3)
    *_, single = ensemble.rollout(replace(batch, **{k: v[1:] for k, v in vars(batch).items()}), 2, 2)
    *_, reseeded = ensemble.rollout(batch, 2, 3, seed=1)
    assert torch.equal(batched[1:, :2], single)
    assert not torch.equal(batched[:, 0], batched[:, 1]) and not torch.equal(batched, reseeded)
    torch.testing.assert_close(
        ensemble.runs[0][0].network.state_dict(), uninterrupted.weights, rtol=0, atol=0
    )


@pytest.mark.slow
def test_two_ranks_match_one(dataset_path, code, tmp_path):
    run = create_settings(code)
    run_on_ranks(create_job(tmp_path / "two", run), dataset_path, world_size=2)
    two = Checkpoint.load(tmp_path / "two")
    one = train_in_process(create_job(tmp_path / "one", run), dataset_path)
    for name in ("first.weight", "block.0.weight", "last.weight"):
        assert (
            tiny.compute_relative_error(two.weights[f"module.{name}"], one.weights[f"module.{name}"]) < 1e-3
        )
    assert two.cost["flops"] == one.cost["flops"]
    assert (tmp_path / "two/code/network/blocks.py").read_text() == custom_code.BLOCKS


def test_a_weights_file_runs_no_code_unless_the_user_names_it(dataset_path, code, tmp_path):
    checkpoint = train_in_process(create_job(tmp_path, create_settings(code, length="1 step")), dataset_path)
    checkpoint.save(tmp_path)
    tensors, record = read_tensors(path := tmp_path / "weights.safetensors", 1)
    assert "mine.py" not in str(record)
    record["settings"]["model"]["network"] = f"{code}/mine.py:Net"
    write_tensors(path, 1, tensors, record)
    for load in (lambda: Ensemble.load([path], CPU), lambda: Checkpoint.load(path).build_forecaster(CPU)):
        with pytest.raises(OtterError, match=r"--code FILE\.py"):
            load()
    with pytest.raises(OtterError, match="other code for Net"):
        Ensemble.load([path], CPU, code=[code / "blocks.py"])
    ensemble = Ensemble.load([path], CPU, code=[code / "mine.py"])
    batch = create_random_batch(checkpoint.task, 1, 2, 0, CPU)
    assert torch.equal(next(ensemble.rollout(batch, 1)), next(ensemble.rollout(batch, 1)))


def test_recomputation_changes_neither_weights_nor_statistics(code):
    states = []
    for available_bytes in (0, 10**12):
        run = create_settings(code)
        torch.manual_seed(0)
        trainer = Trainer(Forecaster(run.model, *TASK), run.training, micro_batch=4)
        trainer.memory = MemoryBudget(available_bytes, 1, 1)
        result = trainer.step(0, 3, 1e-2, iter([create_random_batch(TASK[0], 4, 2, 3, CPU)]))
        states.append(trainer.forecaster.network.state_dict())
    torch.testing.assert_close(*states)
    assert list(trainer.optimiser.muon) == ["module.block.0.weight", "module.unused.weight"]
    inputs = 2 * 3 + 1 + 2 * run.model.time_periods
    assert result.flops == 3 * 4 * 3 * 2 * 40 * (inputs * 6 + 2 * 9 * 6 * 6 + 6 * 3)


def test_a_loss_gets_the_area_and_channel_weights(code):
    forecast, truth = torch.randn(2, 3, 3, 5, 8), torch.randn(2, 3, 5, 8)
    custom, builtin = (
        Loss(TASK[0], tiny.create_settings(loss=loss, members=3).training, CPU)(forecast, truth)
        for loss in (f"{code}/losses.py:crps", "crps")
    )
    torch.testing.assert_close(custom, builtin)
    before = forecast.clone()
    Loss(TASK[0], tiny.create_settings(loss=f"{code}/losses.py:mae").training, CPU)(forecast, truth)
    assert torch.equal(forecast, before)


def test_the_key_depends_on_the_content_and_not_the_path(code, tmp_path):
    run = create_settings(code, {"dropout": 0.1})
    moved = code.rename(tmp_path / "elsewhere")
    assert compute_digest(create_settings(moved, {"dropout": "1e-1"})) == compute_digest(run)
    wider = tiny.create_settings(
        {"network": f"{moved}/mine.py:Net", "options": {"dropout": 0.1}, "width": 64}, **SHORT_TRAINING
    )
    assert compute_digest(wider) == compute_digest(run)
    planned = create_settings(moved)
    (moved / "losses.py").write_text("")
    assert compute_digest(create_settings(moved)) == compute_digest(planned)
    (moved / "blocks.py").write_text(custom_code.BLOCKS.replace("3, padding=1", "5, padding=2"))
    assert compute_digest(create_settings(moved)) != compute_digest(planned)
    with pytest.raises(OtterError, match="has changed since this was planned"):
        Forecaster(planned.model, *TASK)
    assert Forecaster(create_settings(moved).model, *TASK).network.module.block[0].kernel_size == (5, 5)


RETURN_LINE = "return self.last(F.dropout(x, self.sizes.dropout, self.training)) / 10"


@pytest.mark.parametrize(
    ("file", "old", "new", "expected_text", "line"),
    [
        ("blocks.py", "def block(", "def block((", "SyntaxError", "def block"),
        (
            "blocks.py",
            "from torch import nn",
            "import nowhere",
            "No module named 'nowhere'",
            "import nowhere",
        ),
        ("mine.py", "import random", "raise SystemExit(2)", "SystemExit", "raise"),
        ("mine.py", "class Net", "class Nett", "Did you mean 'Nett'", None),
        ("mine.py", "shape, **options", "shape", "argument 'width'", "def __init__"),
        ("mine.py", "self.first(x)", "self.last(x)", "RuntimeError", "self.tied(self"),
        ("mine.py", RETURN_LINE, "return x", "returned the shape (4, 6, 5, 8)", "def forward"),
        ("mine.py", RETURN_LINE, "return x, x", "returned a tuple", "def forward"),
        ("mine.py", "* self.frozen", ".log()", "gives nan", ".log()"),
        ("mine.py", RETURN_LINE, RETURN_LINE.replace(" / 10", ".detach()"), "no gradient", "def forward"),
        ("mine.py", RETURN_LINE, "return self.last(x).exp().add_(1)", "backward pass", ".exp()"),
        ("mine.py", "dropout: float = 0.25", "dropout: float = 0", "has no dropout", "def forward"),
        ("losses.py", "- spread", "- sprad", "NameError", "sprad"),
        ("losses.py", "- spread", ".mean()", "must return floats of (B, C, H, W)", "def crps"),
        ("losses.py", "- spread", "+ (0 * spread).sqrt()", "not finite", "sqrt"),
    ],
)
def test_an_error_is_reported_with_its_line(code, file, old, new, expected_text, line):
    (code / file).write_text(text := (code / file).read_text().replace(old, new))
    with pytest.raises((OtterError, ValueError)) as error:
        check_custom_code(
            create_settings(code, {"width": 6}, loss=f"{code}/losses.py:crps", members=2), None, *TASK
        )
    message = str(error.value)
    assert expected_text in message and "otter_user" not in message and "otter/" not in message
    if line:
        number = next(number for number, source in enumerate(text.splitlines(), 1) if line in source)
        assert f"{file}, line {number}:" in message


def test_options_incompatible_with_the_parent_are_rejected(code):
    check_custom_code(create_settings(code, {"dropout": 0.5}), create_settings(code), *TASK)
    with pytest.raises(OtterError, match="differ in the tensor"):
        check_custom_code(create_settings(code, {"width": 4}), create_settings(code), *TASK)


@pytest.mark.slow
def test_a_compiled_network_has_the_same_weights_and_resumes_exactly(dataset_path, tmp_path, monkeypatch):
    def create_example_job(name, compiled=True):
        options = {"width": 4, "blocks": 1}
        model = {"network": f"{ROOT}/examples/convnet.py:ConvNet", "options": options, "time_periods": 1}
        training = SHORT_TRAINING | {"length": "3 steps", "rollout": [1, 1], "compile": compiled}
        return create_job(tmp_path / name, tiny.create_settings(model, **training))

    graphs = []

    def record_graph(graph, inputs, **_):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)  # Inductor takes a minute

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=record_graph))
    expected = train_in_process(create_example_job("eager", compiled=False), dataset_path)
    assert not graphs
    with pytest.raises(Interrupted):
        train_in_process(job := create_example_job("compiled"), dataset_path, interrupt=True)
    torch.testing.assert_close(train_in_process(job, dataset_path).weights, expected.weights)
    assert graphs


def test_compile_does_not_change_the_key_of_the_unet():
    assert compute_digest(tiny.create_settings(compile=True)) == compute_digest(tiny.create_settings())
