"""The acoustic table, ablations and figures, from score directories whose values are known."""

import numpy as np
import pytest

from otter.core.jobs import Comparison
from otter.reporting import draw
from otter.reporting.figures.rollout import draw_trajectory
from otter.reporting.tables.vrmse import TaskScores, build_task_ablation_rows
from tests.reporting.inspection import get_footnote, read_table
from tests.reporting.synthetic import copy_scores

PROTOCOL_COLUMNS = [f"protocol_vrmse_{name}" for name in ("one_step", "steps_1_20", "steps_21_60", "rollout")]


def create_system(job, directory, one_step=None, rollout=None, **changes):
    """Return `acoustics` with the paper's VRMSEs `one_step` (trajectory, window) and `rollout`, if given."""
    entry = job.task_systems["acoustics"]
    copy_scores(entry.directory, directory, **changes)
    with np.load(directory / "vrmse.npz") as stored:
        arrays = {name: stored[name] for name in ("one_step", "rollout", "owners")}
    channels = np.array([0.5, 1, 1.5])
    if one_step is not None:
        arrays["owners"] = 7 + 2 * np.arange(len(one_step)).repeat(one_step.shape[1])
        arrays["paper_one_step"] = one_step.reshape(-1, 1) * channels
    if rollout is not None:
        arrays["paper_rollout"] = rollout[..., None] * channels
    (directory / "vrmse.npz").unlink()  # a hard link
    np.savez(directory / "vrmse.npz", **arrays)
    return entry.model_copy(update={"directory": directory})


@pytest.fixture
def job(plan_report):
    return plan_report().jobs["acoustics"]


def replace_system(job, *arguments, **changes):
    return job.model_copy(update={"task_systems": {"acoustics": create_system(job, *arguments, **changes)}})


def test_the_table_has_both_protocols_and_separates_reported_values(job, tmp_path):
    one_step, rollout = np.array([[1.0, 1, 1, 5]] * 3), np.outer([1, 1, 4], np.arange(1.0, 86))
    table = read_table(replace_system(job, tmp_path / "scores", one_step, rollout))
    row = table.loc["acoustics"]
    assert row[PROTOCOL_COLUMNS].tolist() == pytest.approx([2, 21, 81, 86])
    assert row[[f"{name}_median" for name in PROTOCOL_COLUMNS]].tolist() == pytest.approx([1, 10.5, 40.5, 43])
    # The synthetic rollout's VRMSE by The Well's protocol is 0.003 times the step.
    well = row[["vrmse_mean", "vrmse_median", "vrmse_6_12", "vrmse_13_30"]]
    assert well.tolist() == pytest.approx([0.0036, 0.003, 0.027, 0.0645])
    reported = table[table["source"] == "reported"].dropna(axis=1).select_dtypes("number")
    assert reported.columns.tolist() == ["paper_vrmse", "paper_vrmse_1_20", "paper_vrmse_21_60"]
    assert reported.values.tolist() == [[0.003, 0.02, 0.113], [0.0089, 0.043, 0.1427]]


@pytest.mark.parametrize(
    ("rollout", "expected", "note"),
    [
        (np.ones((3, 59)), [True, True, False, True], "have 59 steps"),
        (None, [True, False, False, False], "No rollout starts at frame 17"),
    ],
)
def test_steps_beyond_the_trajectories_are_empty(job, tmp_path, rollout, expected, note):
    job = replace_system(job, tmp_path / "scores", np.ones((3, 4)), rollout)
    assert read_table(job).loc["acoustics", PROTOCOL_COLUMNS].notna().tolist() == expected
    assert note in " ".join(draw.draw(job).notes)


def test_scores_without_the_papers_protocol_open(job, tmp_path):
    job = replace_system(job, tmp_path / "scores", rollout_start=None)
    (tmp_path / "scores" / "trajectory.npz").unlink()
    assert not read_table(job).columns.str.startswith("protocol").any()
    assert {(row["variable"], row["rmse"]) for row in draw_trajectory(job).rows} == {("pressure", 2)}


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"simulated": True}, "simulated"),
        ({"dataset": "acoustic_scattering_maze"}, "is not acoustic_scattering_inclusions"),
        ({"trajectories": {"train": 100, "validation": 400, "test": 400}}, "not the whole published set"),
        ({"rollout_start": 6}, "rollout_start is not 17"),
    ],
)
def test_other_data_is_not_the_papers(job, tmp_path, changes, reason):
    assert TaskScores(job, "acoustics").paper_mismatch is None
    assert reason in TaskScores(replace_system(job, tmp_path / "s", **changes), "acoustics").paper_mismatch


def build_row(job, directory, control, variants):
    """Return the ablation row for a seed for each of `variants`. A rollout's VRMSE is a step's squared."""
    arrays = {"control": control} | {f"seed{index}": values for index, values in enumerate(variants)}
    systems = {name: create_system(job, directory / name, v, v**2) for name, v in arrays.items()}
    ablations = {
        "variant": Comparison(label="Variant", pairs=tuple((name, "control") for name in list(arrays)[1:])),
        "gelu": Comparison(label="A weather ablation", pairs=(("gelu", "base"),)),
    }
    (row,) = build_task_ablation_rows(
        job.model_copy(update={"task_systems": systems, "ablations": ablations})
    )
    return row


def test_ablation_intervals_are_paired_and_cover_trajectories_and_seeds(job, tmp_path):
    def get_interval(row):
        return [row["one_step_gain_low"], row["one_step_gain_high"]]

    generator = np.random.default_rng(0)
    control = generator.lognormal(size=(400, 3))
    paired = build_row(job, tmp_path / "paired", control, [0.9 * control])
    assert [paired["one_step_gain"], *get_interval(paired)] == pytest.approx([10] * 3)
    assert [paired["rollout_gain"], paired["relative_cost"]] == pytest.approx([19, 1])
    seeds = build_row(job, tmp_path / "seeds", control, [factor * control for factor in (0.8, 0.9, 1)])
    assert get_interval(seeds) == pytest.approx(10 + np.array([-1, 1]) * 4.303 * 10 / 3**0.5, abs=0.01)
    # A trajectory's windows are equal, so only the 400 trajectories are independent.
    variant = generator.normal(1, 0.2, (400, 1)).repeat(3, 1)
    low, high = get_interval(build_row(job, tmp_path / "noisy", np.ones((400, 3)), [variant]))
    assert high - low == pytest.approx(2 * 1.96 * 100 * variant.std() / 400**0.5, rel=0.2)


def test_figure_28_shows_each_channel_at_each_step(plan_report):
    job = plan_report().jobs["figure_28"]
    chart, directory = draw_trajectory(job), job.task_systems["acoustics"].directory
    forecast, truth = np.load(directory / "trajectory.npz")["fields"].transpose(1, 2, 0, 4, 3)
    images = np.array([axes.images[0].get_array() for axes in chart.figure.axes if axes.images])
    assert np.array_equal(images, np.stack([truth, forecast, forecast - truth], 1).reshape(images.shape))
    assert [row["frame"] for row in chart.rows] == [21, 36, 51, 66, 81] * 3
    rmse = np.sqrt(np.square(forecast - truth).mean((2, 3))).ravel()
    assert [row["rmse"] for row in chart.rows] == pytest.approx(rmse, rel=1e-5)


def test_the_figure_shows_truth_forecast_and_their_difference(plan_report):
    job = plan_report().jobs["acoustics_rollout"]
    figure = draw.draw(job.model_copy(update={"kept_files": ("otter/a.py",)}))
    images = {axes.get_ylabel(): axes.images[0].get_array() for axes in figure.axes if axes.images}
    assert [images[row].mean() for row in ("Truth", "Otter", "Error")] == [1, 3, 2]
    assert "grid 256x256, 400 test trajectories" in get_footnote(figure)
    assert "edits to otter/a.py, kept with" in get_footnote(figure)
