import os
import sys

import pytest
import torch

from otter.bench.cases import SIZES
from otter.config.load import PRESETS, load_config
from otter.data.synthetic.noise import create_synthetic_task
from otter.experiment.resolve import resolve_experiment
from otter.experiment.specs import Variant
from otter.model.forecaster import Forecaster
from otter.reporting.paper_items import ACOUSTIC_ABLATIONS, WEATHER_ABLATIONS
from otter.runtime.errors import OtterError
from tests.experiment.presets import resolve_preset

COMPARED_ROWS = {*WEATHER_ABLATIONS, "crps_adaln", "crps_scratch", "plus", "plus_half", "plus_quarter"}


@pytest.mark.parametrize("variant", Variant)
def test_resolution_opens_no_file(variant, tmp_path, monkeypatch):
    """Custom code is the exception: validating a `CodeReference` computes the digest of its files."""
    runs = {
        "imported": {"weights": "weights"},
        "tuned": {"parent": "imported", "stage": "crps"},
        "swept": {"sweep": {"model.width": [768, 1536]}},
    }
    config = load_config("paper", {"data": "a.nc", "runs": runs, "forecasts": {"mine": "b.nc"}})
    accesses, is_recording = [], True

    def record_access(event, arguments):
        if is_recording and event in ("open", "os.listdir", "os.scandir", "os.mkdir"):
            accesses.append(arguments[0])

    sys.addaudithook(record_access)  # a hook cannot be removed
    try:
        with monkeypatch.context() as patch:  # these raise no audit event
            for module, name in ((os, "stat"), (os.path, "exists"), (os.path, "isdir"), (os.path, "isfile")):
                patch.setattr(module, name, lambda path, **_: accesses.append(path))
            experiment = resolve_experiment(config, variant)
        (tmp_path / "control").write_text("")
    finally:
        is_recording = False
    assert experiment.runs and [*map(str, accesses)] == [str(tmp_path / "control")]


@pytest.mark.slow
@pytest.mark.parametrize("preset", PRESETS)
def test_every_ablation_builds_or_trains_a_distinct_network(preset):
    experiment = resolve_preset(preset, tasks={"acoustics": {"enabled": True}})
    assert experiment.comparisons.keys() == COMPARED_ROWS | {*ACOUSTIC_ABLATIONS}
    assert len({experiment.runs[name].config.model_dump_json() for name in ACOUSTIC_ABLATIONS}) == 16
    task, networks, descriptions = create_synthetic_task(*SIZES[preset]), {}, set()
    for name in ("base", "crps", *COMPARED_ROWS):
        model, training = experiment.runs[name].config.model, experiment.runs[name].config.training
        if model not in networks:
            with torch.device("meta"):
                networks[model] = Forecaster(model, *task).network
        network = networks[model]
        attentions = (layer.attention for layer in network.select_layers())
        masks = [(attention.rope is None, attention.attention_mask is None) for attention in attentions]
        shapes = [parameter.shape for parameter in network.parameters()]
        descriptions.add(repr((shapes, masks, network.tiling, model.dropout, model.drop_path, training)))
    assert len(descriptions) == len(COMPARED_ROWS) + 2
    assert max(r.config.model.width for r in experiment.runs.values()) <= 2 * experiment.config.model.width


def test_the_xl_ensemble_has_the_papers_lineage_and_learning_rates():
    experiment = resolve_preset("paper")
    lineage = experiment.runs["otter_xl_crps"].lineage
    assert [run.name for run in lineage] == ["patch_1", "xl_crps", "otter_xl_crps"]
    members = experiment.systems["otter_xl_ensemble"].runs
    assert [run.config.training.learning_rate for run in members] == [1e-6, 2e-6, 5e-6]
    assert {(run.config.model.patch, run.config.model.drop_path) for run in members} == {(1, 0)}


def test_an_ablation_is_paired_with_its_control_for_each_seed():
    experiment = resolve_preset("paper", ablations={"heads_8": {"model": {"heads": 8}, "seeds": 2}})
    assert experiment.comparisons["heads_8"].pairs == (("heads_8", "base"), ("heads_8_seed1", "base_seed1"))
    assert experiment.runs["heads_8_seed1"].config.training.seed == 1


def test_a_comparison_lists_its_changes_and_whether_they_match_the_paper():
    demo, paper = resolve_preset().comparisons, resolve_preset("paper").comparisons
    assert (demo["window_5"].changes, demo["window_5"].matches_paper) == (("window 4 -> 2",), False)
    assert (demo["gelu"].changes, demo["gelu"].matches_paper) == (("ffn swiglu -> gelu",), True)
    assert "parent base -> none" in demo["crps_scratch"].changes
    assert {n for n, row in paper.items() if not row.matches_paper} == {"plus", "plus_half", "plus_quarter"}
    edited = resolve_preset("paper", ablations={"gelu": {"model": {"rope": False}}})
    assert not edited.comparisons["gelu"].matches_paper


def test_any_row_can_be_a_control():
    runs = {
        "first": {"model": {"heads": 8}, "against": "second"},
        "second": {"model": {"heads": 1}, "against": "base"},
    }
    experiment = resolve_preset(runs=runs, ablations={"third": {"model": {"heads": 8}, "against": "plus"}})
    assert experiment.comparisons["first"].pairs == (("first", "second"),)
    assert experiment.comparisons["third"].pairs == (("third", "plus"),)
    assert (
        "plus" not in resolve_preset(runs={"plus": {"against": "gelu"}}, ablations={"gelu": None}).comparisons
    )
    with pytest.raises(OtterError, match=r"runs\.plus\.against: there is no row 'bass'"):
        resolve_preset(runs={"plus": {"against": "bass"}})


def test_short_variable_names_are_expanded():
    training, scoring = {"variable_weights": {"msl": 5, "T2M": 3}}, {"headline": {"Z500": "z_300"}}
    experiment = resolve_preset("paper", training=training, scoring=scoring)
    weights = {"mean_sea_level_pressure": 5, "2m_temperature": 3}
    expected = resolve_preset("paper", training={"variable_weights": weights}).runs["base"].config
    assert experiment.runs["base"].config == expected and expected.training.variable_weights == weights
    assert experiment.config.scoring.headline["Z500"] == "geopotential_300"


def test_acoustics_takes_the_shape_of_a_base_that_is_no_wider():
    def get_shape(**model):
        shape = resolve_preset("paper", model=model).runs["acoustics"].config.model
        return shape.width, shape.depths, shape.history

    assert get_shape(width=768) == (384, (2, 8, 4, 8, 2), 6)
    assert get_shape(width=128, depths=[1, 2, 1]) == (128, (1, 2, 1), 6)


def test_a_chosen_trial_takes_the_rows_name():
    paper, demo = resolve_preset("paper").runs, resolve_preset().runs
    assert paper["otter"].config == paper["otter_lr2e-06"].config and len(paper["otter"].alternatives) == 3
    assert len(demo["otter"].trials) == 3 and demo["otter_adaln"].config.training.rollout == (2, 4)
    assert demo["otter_crps_seeds"].config == demo["otter_crps_lr0.0001"].config
    with pytest.raises(OtterError, match="choose must match"):
        resolve_preset("paper", runs={"otter_adaln": {"choose": {"training.rollout": [4, 9]}}})
    rates = resolve_preset("paper", stages={"crps_rft": {"learning_rates": [1e-6, 5e-6, 1e-5]}}).runs
    assert rates["otter_crps_seeds"].config == rates["otter_crps"].config
    row = {"sweep": {"model.width": [32, 48]}, "choose": {"model.width": 32}}
    assert resolve_preset(runs={"mine": row}).runs["mine"].config.model.width == 32
    with pytest.raises(OtterError, match=r"runs\.mine\.choose must match one trial"):
        resolve_preset(runs={"mine": row | {"choose": {"model.width": 64}}})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"stages": {"rft": {"training": {"learning_rate": 1e-4}}}}, "stages.rft.learning_rates"),
        (
            {"runs": {"mine": {"model": {"width": 32}, "sweep": {"model.width": [48]}}}},
            "mine.sweep.model.width",
        ),
    ],
)
def test_a_value_that_a_sweep_would_override_is_refused(overrides, message):
    with pytest.raises(OtterError, match=message):
        resolve_preset(**overrides)


def test_disabling_a_row_disables_the_presets_rows_that_need_it():
    experiment = resolve_preset(runs={"crps": None})
    assert (
        not {"otter_crps", "otter_seed_ensemble", "otter_adaln", "crps_10_members"}
        & experiment.systems.keys()
    )
    assert not {"figure_4", "figure_12", "figure_13"} & experiment.reports.keys()
    with pytest.raises(OtterError, match="there is no row 'crps'"):
        resolve_preset(runs={"crps": None, "mine": {"parent": "crps"}})


def test_a_disabled_task_has_no_runs():
    assert not (disabled := resolve_preset("small")).tasks and "acoustics" not in disabled.runs
    assert "acoustics" in resolve_preset("small", tasks={"acoustics": {"enabled": True}}).runs


def test_default_reports_follow_the_switches_xl_and_plus():
    def list_default_systems(**overrides):
        experiment = resolve_preset("paper", **overrides)
        reports = (experiment.reports[name] for name in experiment.default_reports)
        return {name for report in reports for name in (*report.systems, *report.task_systems)}

    default = list_default_systems()
    assert default - list_default_systems(xl=False) == {name for name in default if "xl" in name} | {
        "patch_1"
    }
    assert "acoustics" in default and "acoustics_masked" in list_default_systems(plus=True) - default
    assert not resolve_preset().figures["pareto"].task_systems


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model": {"widht": 64}}, r"model.widht: unknown key. Did you mean 'width'"),
        ({"training": {"widht": 64}}, r"training.widht: unknown key. Remove it"),
        ({"model": {"batch": 2}}, r"model.batch: unknown key. Remove it"),
        ({"runs": {"base": {"lable": "x"}}}, r"runs.base.lable: unknown key. Did you mean 'label'"),
        ({"model": {"width": 100}}, r"model: width 100 .* try width 128"),
        ({"model": {"depths": [2, 2]}}, r"depths has 2 stages"),
        ({"model": {"width": 10**6}}, r"model.width: .* 8192"),
        ({"training": {"length": 20}}, r"training.length: .*'20 epochs'"),
        ({"training": {"learning_rate": "nan"}}, r"training.learning_rate"),
        ({"ablations": {"gelu": {"model": {"fnn": "gelu"}}}}, r"ablations.gelu.model.fnn: unknown key"),
        ({"ablations": {"same": {"model": {"rope": True}}}}, r"ablations.same has the same settings"),
        ({"ablations": {"../up": {"model": {"heads": 8}}}}, r"ablations.\.\./up"),
        ({"runs": {"base": {"parent": "otter"}}}, r"would start from itself"),
        ({"runs": {"otter": {"parent": "bass"}}}, r"runs.otter.parent: there is no row 'bass'"),
        ({"runs": {"otter": {"model": {"width": 64}}}}, r"runs.otter.model.width: .* weights of 'base'"),
        ({"runs": {"crps": {"model": {"dropout": 0}}}}, r"members would be identical"),
        ({"cluster": {"scratch": "$NOT_SET/otter"}}, r"cluster.scratch: .* unset variable"),
        ({"training": {"variable_weights": {"geopotental": 5}}}, r"variable_weights: .* mean 'geopotential'"),
        ({"training": {"variable_weights": {"z_500": 5}}}, r"no predicted variable 'z_500'"),
        ({"scoring": {"headline": {"Z500": "zz_500"}}}, r"scoring.headline.Z500: there is no channel"),
        ({"scoring": {"headline": {"Z500": "z"}}}, r"needs a level"),
        ({"ensembles": {"two": {"of": "otter", "members": 2}}}, r"deterministic"),
    ],
    ids=str,
)
def test_invalid_settings_are_named(overrides, message):
    with pytest.raises(OtterError, match=message):
        resolve_preset("paper", **overrides)


def test_invalid_names_of_stored_forecasts_are_named():
    with pytest.raises(OtterError, match=r"forecasts\.base: one of our own systems"):
        resolve_preset(forecasts={"base": "a.nc"})
    with pytest.raises(OtterError, match="Did you mean 'mine'"):
        resolve_preset(forecasts={"mine": "a.nc"}, report={"reference": "mien"})
