from types import SimpleNamespace

import pytest
import torch

from otter.core.batch import Batch
from otter.data.synthetic.noise import create_random_batch
from otter.model.layer import run_eager
from otter.model.randomness import RandomState, derive_member_keys, hash_int32
from otter.runtime.errors import OtterError
from otter.training.distributed import DistributedContext
from otter.training.memory import MemoryBudget
from otter.training.optimiser import Optimiser
from otter.training.trainer import Trainer
from tests import tiny

CPU = torch.device("cpu")
NOISY = {"dropout": 0.5, "drop_path": 0.5, "drop_path_group": 2}


def run_one_step(run, leads=1, micro_batch=None, memory=None):
    trainer = Trainer(tiny.create_forecaster(run), run.training, micro_batch=micro_batch)
    trainer.memory = memory or trainer.memory
    batch = create_random_batch(trainer.forecaster.task, run.training.batch, 2, leads, CPU)
    micro_batches = (
        Batch(*(x[list(indices)] for x in vars(batch).values()))
        for indices in trainer.split_micro_batches(leads)
    )
    return trainer, trainer.step(0, leads, 1e-2, micro_batches)


def get_first_moments(trainer):
    """Return the momenta, which after one step are a fixed multiple of the gradients."""
    return torch.cat(
        [x.flatten() for name, x in trainer.optimiser.state.items() if name.endswith("momentum")]
    )


@pytest.mark.parametrize("training", [{}, {"loss": "crps", "members": 2}], ids=str)
def test_recomputation_changes_no_gradient(training):
    run = tiny.create_settings(NOISY, **training)
    stored, _ = run_one_step(run, leads=3, micro_batch=2)
    recomputed, _ = run_one_step(
        run, leads=3, micro_batch=2, memory=MemoryBudget(available_bytes=0, step_bytes=1, lead_bytes=0)
    )
    assert (stored.memory.count_recomputed_steps(2, 3), recomputed.memory.count_recomputed_steps(2, 3)) == (
        0,
        2,
    )
    assert torch.equal(get_first_moments(recomputed), get_first_moments(stored))


@pytest.mark.parametrize(
    ("overrides", "shared_overrides"),
    [
        ({"variable_weights": {"field": 7}}, {}),
        ({"loss": "crps", "members": 4}, {"loss": "crps", "members": 2}),
    ],
)
def test_validated_as_overrides_the_validation_settings(overrides, shared_overrides):
    def compute_validation_loss(run):
        trainer = Trainer(tiny.create_forecaster(run), run.training, eager=True)
        return trainer.validate([create_random_batch(trainer.forecaster.task, 2, 2, 1, CPU)])

    control = tiny.create_settings(**shared_overrides)
    assert compute_validation_loss(tiny.create_settings(**overrides)) != pytest.approx(
        compute_validation_loss(control)
    )
    assert compute_validation_loss(
        tiny.create_settings(**overrides, validated_as=control.validation_measure)
    ) == compute_validation_loss(control)


def test_gradients_propagate_through_the_whole_rollout():
    forecaster = tiny.create_forecaster(tiny.create_settings())
    batch = create_random_batch(forecaster.task, 1, 2, 0, CPU)
    oldest = batch.history.requires_grad_()
    list(forecaster.rollout(batch, 4, recompute=2))[-1].sum().backward()
    assert oldest.grad[:, 0].abs().sum() > 0  # that frame is input to the first step only


@pytest.mark.parametrize("micro_batch", [1, 2])
def test_micro_batches_do_not_change_the_step(micro_batch):
    run = tiny.create_settings(NOISY | {"drop_path_group": 3}, batch=5)
    (unsplit, expected), (split, result) = run_one_step(run, 2), run_one_step(run, 2, micro_batch)
    assert unsplit.split_micro_batches(2) == [range(3), range(3, 5)]
    assert tiny.compute_relative_error(get_first_moments(split), get_first_moments(unsplit)) < 1e-5
    assert result.values.tolist() == pytest.approx(expected.values.tolist(), rel=1e-5)


def test_memory_decides_micro_batch_and_recomputation():
    memory = MemoryBudget(available_bytes=100, step_bytes=10, lead_bytes=1)
    assert [memory.fit_micro_batch(leads) for leads in (1, 4, 12)] == [9, 2, 1]
    assert [memory.count_recomputed_steps(1, leads) for leads in (4, 9, 12)] == [0, 0, 4]


def test_a_layer_that_no_sample_used_gets_no_update():
    run = tiny.create_settings(NOISY | {"drop_path_group": 4})
    before, (trainer, _) = tiny.create_forecaster(run).network, run_one_step(run)
    used = before.select_layers(RandomState(hash_int32("train", 0, 0), torch.zeros(0), group=0))
    assert 0 < len(used) < 6
    for old, new in zip(before.select_layers(), trainer.forecaster.network.select_layers()):
        assert {not torch.equal(a, b) for a, b in zip(old.parameters(), new.parameters())} == {old in used}


def test_a_kept_layer_is_scaled_and_dropout_is_unbiased():
    stage = tiny.create_forecaster(tiny.create_settings({"dropout": 0.5, "drop_path": 0.25})).network.stages[
        0
    ]
    layer, x = stage.layers[0], torch.randn(1, 32, 16)
    repeated = x.expand(2000, -1, -1)
    state = RandomState(0, derive_member_keys(torch.arange(2000), range(1)), group=0)
    noisy, exact = stage.create_call(layer, x, state, None), stage.create_call(layer, x, None, None)
    assert noisy.scale == 1 / 0.75
    for field in ("attention_dropout", "ffn_dropout"):
        mean = layer(repeated, exact._replace(**{field: getattr(noisy, field)})).mean(0)
        assert tiny.compute_relative_error(mean - x, layer(x, exact) - x) < 0.05


@pytest.mark.parametrize("kind", ["muon", "adamw"])
def test_each_parameter_is_in_exactly_one_optimiser(kind):
    run = tiny.create_settings({"noise_channels": 4}, optimiser=kind)
    network = tiny.create_forecaster(run).network
    optimiser, parameters = (
        Optimiser(network, run.training, DistributedContext()),
        dict(network.named_parameters()),
    )
    assert sorted([*optimiser.muon, *optimiser.adam]) == sorted(parameters)
    assert set(optimiser.muon) == {name for name, p in parameters.items() if p.ndim == 2 and kind == "muon"}
    assert all(len(parts) == (3 if "qkv" in name else 1) for name, parts in optimiser.muon.items())


def test_adamw_and_clipping_match_torch():
    run = tiny.create_settings(optimiser="adamw")
    network, reference_network = (tiny.create_forecaster(run).network for _ in range(2))
    optimiser = Optimiser(network, run.training, DistributedContext())
    reference = torch.optim.AdamW(reference_network.parameters(), 1e-2, betas=(0.9, 0.95), weight_decay=0.15)
    for scale in (1, 1e-3, 5):
        for parameter, other in zip(network.parameters(), reference_network.parameters()):
            other.grad = parameter.grad.normal_(std=scale).clone()
        norm = torch.nn.utils.clip_grad_norm_(reference_network.parameters(), 10)
        reference.step()
        assert optimiser.step(1e-2) == pytest.approx(float(norm), rel=1e-5)
    torch.testing.assert_close(network.state_dict(), reference_network.state_dict())


def test_fp8_is_rejected_without_a_hopper_gpu():
    run = tiny.create_settings(precision="fp8")
    with pytest.raises(OtterError, match=r"fp8 needs .*Hopper"):
        Trainer(tiny.create_forecaster(run), run.training)


def test_an_edited_layer_disables_the_fused_kernels(monkeypatch, caplog):
    run = tiny.create_settings({"ffn": "gelu"})
    assert Trainer(tiny.create_forecaster(run), run.training).kernels == "fused"
    edited = SimpleNamespace(**vars(torch.nn.functional))
    edited.gelu = lambda x: torch.nn.functional.gelu(x, approximate="tanh")
    monkeypatch.setattr("otter.model.layer.F", edited)
    trainer = Trainer(tiny.create_forecaster(run), run.training)
    assert trainer.kernels.startswith("plain, since the fused kernels differ from eager torch")
    assert trainer.forecaster.network.stages[0].run is run_eager
    assert "Falling back to eager torch" in caplog.text
