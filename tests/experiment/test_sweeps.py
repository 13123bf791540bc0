import pytest
import yaml

from otter.runtime.errors import OtterError
from tests.experiment.presets import resolve_preset

GRID = "{sweep: {training.learning_rate: [1e-3, 2e-3], model.width: [32, 64]}}"


def resolve_yaml(text):
    return resolve_preset(**yaml.safe_load(text))


def resolve_row(text):
    return resolve_yaml(f"runs: {{x: {text}}}").runs["x"]


def list_trial_names(run):
    return [trial.name for trial in run.trials]


def list_trial_configs(run):
    return [trial.config for trial in run.trials]


def test_every_trial_is_a_system_and_the_table_has_its_values():
    experiment = resolve_yaml(f"runs: {{x: {GRID}}}")
    expected = {
        f"x_width{width}_lr{rate}": {"model.width": width, "training.learning_rate": rate}
        for width in (32, 64)
        for rate in (0.001, 0.002)
    }
    assert experiment.tables["learning_rates"].sweeps["x"] == expected
    for name, values in expected.items():
        (run,) = experiment.systems[name].runs
        assert [run.config.model.width, run.config.training.learning_rate] == [*values.values()]
    assert experiment.systems["x_width32_lr0.001"].label == "x, width 32, rate 0.001"


@pytest.mark.parametrize(
    "text",
    [
        "{sweep: {model: {width: [32, 64]}, training: {learning_rate: [0.001, 0.002]}}}",
        "{model: {width: [32, 64]}, training: {learning_rate: [1e-3, 2e-3]}}",
        "{model: {width: [64, '32', 64.0]}, sweep: {training.learning_rate: [.002, 1E-3], model.ffn: null}}",
    ],
)
def test_equivalent_notations_give_the_same_trials(text):
    actual, expected = resolve_row(text), resolve_row(GRID)
    assert list_trial_names(actual) == list_trial_names(expected)
    assert list_trial_configs(actual) == list_trial_configs(expected)


@pytest.mark.parametrize(
    ("text", "suffixes"),
    [
        ("{sweep: {model.depths: [[1, 2, 1], [1]]}}", ["depths1-2-1", "depths1"]),
        ("{model: {depths: [[1], [1, 2, 1]]}}", ["depths1-2-1", "depths1"]),
        ("{model: {depths: [1, 2, 1]}, training: {period: [2000, 2001], rollout: [1, 2]}}", []),
        ("{model: {window: [null, 4], rope: [false]}}", ["rope_false_window_null", "rope_false_window4"]),
        ("{training: {length: [100 steps, 20 steps]}}", ["length20_steps", "length100_steps"]),
        ("{factors: {length: [0.5, 1]}}", ["length_x0.5", "length_x1"]),
        ("{model: {heads: 6, width: [48, 96]}}", ["width48", "width96"]),
        ("{training: {learning_rate: [1.0000001e-3, 1.0000002e-3]}}", ["candidate1", "candidate2"]),
        ("{stage: rft, parent: base, training: {learning_rate: [1e-3]}}", ["lr0.001"]),
    ],
)
def test_trials_are_named_after_their_values(text, suffixes):
    assert list_trial_names(resolve_row(text)) == [f"x_{suffix}" for suffix in suffixes]


def test_factors_multiply_the_learning_rates_of_a_stage():
    run = resolve_row(
        "{stage: rft, parent: base, factors: {learning_rate: 2}, sweep: {factors.length: [1, 2]}}"
    )
    actual = [(c.training.length.count, c.training.learning_rate) for c in list_trial_configs(run)]
    assert actual == [(steps, rate) for steps in (36, 72) for rate in (4e-5, 8e-5, 2e-4)]


def test_the_learning_rates_of_a_stage_are_an_ordinary_sweep():
    explicit = resolve_row("{stage: rft, parent: base, sweep: {training.learning_rate: [1e-4, 2e-5, 4e-5]}}")
    assert list_trial_configs(explicit) == list_trial_configs(resolve_preset().runs["otter"])
    experiment = resolve_yaml("stages: {rft: {training: {learning_rate: [1e-3, 2e-3]}}}")
    assert list_trial_names(experiment.runs["otter_xl"]) == ["otter_xl_lr0.001", "otter_xl_lr0.002"]


def test_children_inherit_the_model_of_the_selected_trial():
    experiment = resolve_yaml("runs: {base: {sweep: {model.width: [32, 64], model.dropout: [0.1, 0.2]}}}")
    runs = experiment.runs
    assert runs["crps"].model_changes == runs["otter_crps"].trials[0].model_changes == {"drop_path": 0}
    assert runs["xl_crps"].model_changes is None
    assert "width best of 32 or 64 -> 64" in experiment.comparisons["gelu"].changes
    # The value that a child's sweep selects is not overwritten by its stage's.
    runs = resolve_yaml(
        "runs: {base: {model: {width: [32, 64]}}, crps: {model: {drop_path: [0.2, 0.3]}}}"
    ).runs
    assert runs["otter_crps"].trials[0].model_changes == {}


def test_a_child_must_be_valid_for_every_trial_of_its_parent():
    reasons = resolve_yaml("runs: {base: {model: {dropout: [0.1, 0]}}}").skip_reasons
    assert "members would be identical" in reasons["crps"]
    with pytest.raises(OtterError, match=r"runs\.y\.model\.width: .* weights of 'x'"):
        resolve_yaml("runs: {x: {model: {width: [32, 64]}}, y: {parent: x, model: {width: 64}}}")


@pytest.mark.parametrize(
    "text",
    [
        "{training: {variable_weights: {msl: [0.1, 5]}}}",
        "{training: {surface_weight: [0.1, 1]}}",
        "{model: {history: [1, 4]}}",
        "{stage: crps, parent: base, training: {members: [2, 4]}}",
        "{training: {loss: [rmse, 'mine.py:loss']}}",
    ],
)
def test_trials_share_one_validation_measure(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text("def loss(forecast, truth): ...")
    runs = resolve_yaml(f"runs: {{x: {text}}}").runs
    first, second = list_trial_configs(runs["x"])
    expected = runs["crps" if "crps" in text else "base"].config.validation_measure
    assert first != second and first.validation_measure == second.validation_measure == expected


def test_a_list_in_the_options_of_a_custom_network_is_not_a_sweep(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text("class Net: ...")
    model = "model: {network: 'mine.py:Net', options: {sizes: [1, 2]}}"
    run = resolve_row(f"{{{model}, sweep: {{model.options.rate: [1e-3, 0.5]}}}}")
    options = [config.model.options for config in list_trial_configs(run)]
    assert options == [{"sizes": [1, 2], "rate": rate} for rate in (0.001, 0.5)]
    with pytest.raises(OtterError, match=r"model\.width"):
        resolve_row(f"{{{model}, sweep: {{model.width: [32, 64]}}}}")


def test_each_seed_of_an_ablation_has_its_own_selection():
    experiment = resolve_yaml("ablations: {x: {seeds: 2, training: {seed: [0, 1], batch: 2}}}")
    assert experiment.comparisons["x"].pairs == (("x", "base"), ("x_seed1", "base_seed1"))
    trials = (*experiment.runs["x"].trials, *experiment.runs["x_seed1"].trials)
    assert [trial.config.training.seed for trial in trials] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{sweep: [1, 2]}", "write sweep with a list for each setting"),
        ("{sweep: {width: [32, 64]}}", r"Write model\.width"),
        ("{sweep: {machine.gpus: [1, 2]}}", "Name a setting under model, training, factors"),
        ("{sweep: {model.widht: [32, 64]}}", "Did you mean 'width'"),
        ("{sweep: {model.width: 32}}", "needs a list of values"),
        ("{sweep: {model.width: []}}", "needs a list of values"),
        ("{sweep: {model.depths: [1, 1, 1]}}", r"write \[\[1, 1, 1\], \.\.\.\]"),
        ("{sweep: {training.length.count: [1, 2]}}", r"whole values of training\.length"),
        ("{sweep: {model.width: [32, 50]}}", r"(?s)try width 48.*at model\.width 50"),
        ("{model: {width: [32]}, sweep: {model.width: [64]}}", "two lists"),
        ("{training: {length: 5 steps}, factors: {length: [1, 2]}}", "would change nothing"),
        ("{training: {validation_leads: [1, 2]}}", "changes the validation"),
        (f"{{training: {{batch: {[*range(1, 14)]}, seed: {[*range(5)]}}}}}", "65 combinations"),
        ("{stage: rft, parent: base, model: {width: [32, 64]}}", "cannot differ in width"),
        ("{weights: 'hf://a/b', training: {batch: [1, 2]}}", "nothing to sweep"),
        ("{model: {width: [32, 64]}}, x_width32: {}", "x_width32"),
    ],
)
def test_invalid_sweeps_are_named(text, message):
    with pytest.raises(OtterError, match=message):
        resolve_row(text)


def test_a_top_level_list_is_rejected_with_a_valid_alternative():
    with pytest.raises(OtterError, match="one value") as error:
        resolve_yaml("training: {learning_rate: [1e-3, 2e-3]}")
    suggestion = str(error.value).rpartition("as in ")[2]
    assert list_trial_names(resolve_yaml(suggestion).runs["base"]) == ["base_lr0.001", "base_lr0.002"]
