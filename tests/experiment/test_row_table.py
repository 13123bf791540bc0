"""Rows that the base model rules out are skipped."""

import pytest

from otter.runtime.errors import OtterError
from tests import custom_code
from tests.experiment.presets import resolve_preset

NETWORK = "my code/mine.py:Net"


@pytest.fixture(autouse=True)
def source_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    custom_code.write_sources(tmp_path)


@pytest.mark.parametrize(
    ("model", "skipped"),
    [
        ({"patch": 1}, {"patch_1", "otter_xl", "xl_crps", "otter_xl_crps", "otter_xl_ensemble", "plus_xl",
                        "plus_xl_rft", "plus_xl_crps"}),
        ({"history": 2, "ffn": "gelu", "window": 2}, {"history_2", "gelu", "window_5"}),
        ({"depths": [1]}, {"wide"}),
        ({"dropout": 0}, {"no_dropout", "crps", "otter_crps", "otter_ensemble", "crps_adaln", "crps_scratch",
                          "xl_crps", "otter_xl_crps", "otter_xl_ensemble"}),
    ],
)  # fmt: skip
def test_infeasible_rows_are_skipped_with_their_dependants(model, skipped):
    experiment = resolve_preset(model=model)
    preset = resolve_preset().config
    removed = {*preset.runs, *preset.ablations, *preset.ensembles} - experiment.systems.keys()
    assert skipped <= experiment.skip_reasons.keys() == removed
    assert {"base", "otter", "adamw_23", "acoustics"}.isdisjoint(removed)


def test_a_custom_ablation_is_skipped_only_if_it_is_valid_with_the_presets_model():
    rows = {"heads_8": {"model": {"heads": 8}}, "narrow": {"model": {"width": 48}}}
    assert rows.keys() <= resolve_preset(model={"heads": 8}, ablations=rows).skip_reasons.keys()
    with pytest.raises(OtterError, match=r"ablations\.odd\.model: width 50"):
        resolve_preset(model={"heads": 8}, ablations={"odd": {"model": {"width": 50}}})


@pytest.mark.parametrize(
    "overrides", [{"model": {"network": NETWORK}}, {"runs": {"base": {"model": {"network": NETWORK}}}}]
)
def test_ablations_of_the_unet_are_skipped_if_base_has_a_custom_network(overrides):
    experiment = resolve_preset(**overrides)
    unet = {"wide", "deep", "gelu", "window_5", "patch_1", "no_dropout", "no_rope", "crps_adaln", "otter_xl"}
    assert unet <= experiment.skip_reasons.keys() - experiment.runs.keys()
    remaining = (
        experiment.comparisons.keys() & {*experiment.list_systems("weather")} - experiment.optional_runs
    )
    assert all(experiment.runs[name].config.model.network for name in (*remaining, "otter", "crps"))
    assert ("adamw_23" in experiment.comparisons) == ("model" in overrides)


def test_a_row_that_sets_a_network_inherits_no_options():
    model = {"network": NETWORK, "options": {"width": 4}}
    experiment = resolve_preset(model=model, ablations={"unet": {"model": {"network": None}}})
    assert experiment.runs["unet"].config == resolve_preset().runs["base"].config
    assert experiment.comparisons["unet"].changes == (
        "network mine.py:Net -> null",
        "options {width: 4} -> {}",
    )


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"model": {"network": NETWORK, "width": 32}}, "model.options.width"),
        ({"model": {"network": NETWORK}, "sweep": {"model.width": [16, 32]}}, "model.options.width"),
        ({"model": {"options": {"width": 4}}}, "for a custom network"),
        ({"model": {"network": "absent.py:Net"}}, "Cannot read .*absent.py"),
        ({"model": {"network": "my code/mine.py"}}, "as in mine.py:Net"),
        ({"training": {"loss": "huber"}}, "as in mine.py:loss"),
    ],
)
def test_invalid_custom_code_is_rejected(row, message):
    with pytest.raises(OtterError, match=message):
        resolve_preset(runs={"mine": row})
