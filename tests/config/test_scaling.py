"""The sizes and lengths of rows scale with `model` and `training`."""

import math

import pytest
import torch

from otter.config.load import load_config
from otter.data.synthetic.noise import create_synthetic_task
from otter.model.forecaster import Forecaster
from tests.experiment.presets import resolve_preset


def list_lengths(experiment, *names):
    lengths = (experiment.runs[name].config.training.length for name in names)
    return [(length.count, length.unit) for length in lengths]


@pytest.mark.parametrize(
    ("preset", "wide", "deep", "window", "counts"),
    [
        ("demo", (80, (1,)), (48, (2, 2, 2)), 2, [36, 75, 345, 525, 225, 200]),
        ("local", (64, (1, 1, 1)), (40, (1, 2, 2, 2, 1)), 3, [200, 500, 2300, 3500, 1500, 4]),
        ("small", (576, (1, 2, 1)), (288, (3, 8, 3)), 4, [1, 2.5, 11.5, 17.5, 7.5, 10]),
        ("paper", (2304, (1, 4, 1, 4, 1)), (1280, (3, 12, 8, 12, 3)), 5, [1, 5, 23, 35, 15, 10]),
    ],
)
def test_the_presets_keep_their_released_sizes(preset, wide, deep, window, counts):
    experiment = resolve_preset(preset, tasks={"acoustics": {"enabled": True}})
    models = {name: run.config.model for name, run in experiment.runs.items()}
    assert [(models[name].width, models[name].depths) for name in ("wide", "deep")] == [wide, deep]
    assert models["window_5"].window == window and not experiment.skip_reasons
    rows = ("otter", "crps", "adamw_23", "adamw_35", "crps_scratch", "acoustics")
    assert [count for count, _ in list_lengths(experiment, *rows)] == counts
    rates = [experiment.runs[name].config.training.learning_rate for name in ("base", "crps_scratch")]
    assert rates[0] == rates[1]


@pytest.mark.parametrize(
    ("preset", "model"),
    [
        ("local", {"width": 384, "heads": 6}),
        ("paper", {"width": 64, "depths": [1, 1, 1], "heads": 4, "window": 6}),
        ("paper", {"width": 768}),
        ("small", {"depths": [3, 3, 3, 3, 3], "ffn": "gelu"}),
    ],
    ids=str,
)
def test_wide_and_deep_have_about_the_parameters_and_flops_of_base(preset, model):
    """They are counted on the networks, on a grid that needs no padding."""
    runs, sizes = resolve_preset(preset, model=model).runs, []
    base, wide, deep = (runs[name].config.model for name in ("base", "wide", "deep"))
    assert deep.width < base.width < wide.width and deep.layer_count > base.layer_count > wide.layer_count
    for settings in (base, wide, deep):
        window = settings.window or 8
        settings = settings.model_copy(update={"window": window, "harmonics_degree": None})
        with torch.device("meta"):
            network = Forecaster(settings, *create_synthetic_task((8 * window + 1, 8 * window), 2, 0)).network
        parameter_count = sum(p.numel() for p in network.parameters())
        sizes.append((parameter_count, network.count_flops(network.select_layers())))
    for size in sizes[1:]:
        assert max(abs(math.log(value / expected)) for value, expected in zip(size, sizes[0])) < math.log(
            1.35
        )


def test_derived_sizes_are_pinned():
    """They are part of users' keys, so another choice would have those runs trained again."""
    expected = {
        ("local", 384, 6): [(456, (1, 1, 1)), (288, (2, 2, 2, 2, 2))],
        ("paper", 768, 16): [(1088, (1, 4, 2, 4, 1)), (640, (3, 12, 6, 12, 3))],
    }
    for (preset, width, heads), sizes in expected.items():
        rows = load_config(preset, {"model": {"width": width, "heads": heads}}).ablations
        assert [(rows[n].model["width"], tuple(rows[n].model["depths"])) for n in ("wide", "deep")] == sizes


def test_window_patch_and_dropout_keep_the_papers_ratios():
    runs = resolve_preset(model={"window": 12, "patch": 4, "dropout": 0.15}).runs
    assert runs["window_5"].config.model.window == 4
    assert runs["otter_xl"].config.model.patch == runs["plus_xl"].config.model.patch == 2
    assert runs["more_dropout"].config.model.dropout == 0.3
    assert resolve_preset(model={"window": None}).runs["window_5"].config.model.window == 3


def test_lengths_scale_in_epochs_and_in_steps():
    rows = ("otter", "crps", "adamw_23", "crps_scratch", "plus_half")
    doubled = resolve_preset("paper", training={"length": "40 epochs"})
    assert list_lengths(doubled, *rows) == [(count, "epoch") for count in (2, 10, 46, 30, 12.8)]
    # RFT reads 13 of the 41 years once with a batch of 1. Base reads them all 20 times with a batch of 16.
    steps, rft = resolve_preset("paper", training={"length": "2000 steps"}), round(2000 * 16 / 20 * 13 / 41)
    assert list_lengths(steps, *rows) == [(count, "step") for count in (rft, 500, 2300, 1500, 640)]
    epochs = resolve_preset("local", training={"length": "20 epochs"})
    assert list_lengths(epochs, *rows) == [(count, "epoch") for count in (1, 5, 23, 15, 6.4)]


def test_explicit_values_are_not_scaled():
    experiment = resolve_preset(
        model={"width": 128},
        training={"length": "600 steps"},
        stages={"crps": {"training": {"length": "7 steps"}}},
        ablations={"wide": {"model": {"width": 144}}, "mine": {"training": {"length": "9 steps"}}},
    )
    assert list_lengths(experiment, "crps", "mine", "adamw_23") == [(7, "step"), (9, "step"), (690, "step")]
    assert experiment.runs["wide"].config.model.width == 144


@pytest.mark.parametrize("preset", ["demo", "small", "paper"])
@pytest.mark.parametrize("steps", [750, 2000, 5000])
def test_no_run_ends_in_its_warm_up(preset, steps):
    for run in resolve_preset(preset, training={"length": f"{steps} steps"}).runs.values():
        training = run.config.training
        warmups = [group.warmup_steps for group in (training, training.noise_branch) if group]
        assert training.length.unit == "epoch" or max(warmups) <= 2 / 3 * round(training.length.count)


def test_the_studies_rates_keep_their_ratios_to_the_base():
    paper, scaled = (resolve_preset("paper", training={"learning_rate": r}).runs for r in (2e-4, 6e-4))
    for name in ("crps", "crps_muon_low", "crps_adamw_medium", "crps_adaln", "adaln_1", "adaln_5"):
        old, new = paper[name].config.training, scaled[name].config.training
        assert new.learning_rate == pytest.approx(3 * old.learning_rate)
        assert (new.noise_branch or new).learning_rate == pytest.approx(
            3 * (old.noise_branch or old).learning_rate
        )


@pytest.mark.parametrize("preset", ["demo", "local", "paper"])
@pytest.mark.parametrize("training", [{"learning_rate": 1e-4}, {"final_learning_rate": 1.5e-4}])
def test_any_valid_rates_of_the_base_leave_every_row_valid(preset, training):
    assert not resolve_preset(preset, training=training).skip_reasons
