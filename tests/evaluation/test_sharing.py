"""Systems that share a scoring job get the parts that their own jobs write, from fewer forward passes."""

import json
import shutil
from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest
import torch
import xarray as xr
from pydantic import TypeAdapter

from otter.cli.scoring_jobs import _open_forecasts
from otter.config.record import Period
from otter.config.report import Export
from otter.core.jobs import SharedPart
from otter.core.training_period import describe_period
from otter.evaluation import driver, systems, weatherbench
from otter.evaluation.export import export_forecasts
from otter.evaluation.metrics import merge_parts
from otter.evaluation.weatherbench import WeatherForecasts
from otter.inference.ensemble import Ensemble
from otter.model.forecaster import Forecaster
from otter.runtime.checksums import verify_checksums
from otter.runtime.errors import Interrupted, OtterError
from otter.runtime.stopping import StopSignal
from otter.training.selection import copy_best_run
from tests.evaluation.runs import write_weather_run
from tests.evaluation.scoring import CPU

START_COUNT, BATCH_SIZE = 4, 2
# The steps of one start: trial 0 has 3 members with 4 leads. Trial 1 has 5, 2 more with 3 leads, 5 with 2.
SHARED_STEPS = 3 * 4 + 5 * 4 + 2 * 3 + 5 * 2


@pytest.fixture(scope="module")
def jobs(tmp_path_factory, create_job):
    """A sweep's selection, its deep ensemble, and its winning trial with more members and fewer leads."""
    job = create_job("crps", most_starts=START_COUNT, lead_hours=24, detail_hours=[6, 24])
    directory = tmp_path_factory.mktemp("runs")
    trials = [write_weather_run(job, directory / str(seed), seed, validation_loss=-seed) for seed in (0, 1)]
    copy_best_run(trials, directory / "best")
    selection = {"runs": (directory / "best",), "trial_streams": {trials[0]: 0, trials[1]: 1}}
    winner = {"runs": (trials[1],), "streams": (1,), "quantiles": (), "deviation": None}
    changes = {
        "medium": winner | {"members": 7, "max_lead_hours": 20},
        "single": selection,
        "pooled": {"runs": tuple(trials), "members": 3, "quantiles": (0.5,)},
        "large": winner | {"members": 12, "max_lead_hours": 12},
    }
    return {name: job.model_copy(update={"system": name} | update) for name, update in changes.items()}


@pytest.fixture(scope="module")
def separate_parts(tmp_path_factory, jobs):
    directory = tmp_path_factory.mktemp("separate")
    for name in jobs:
        score_systems(jobs, [name], directory)
    return directory


@pytest.fixture
def passes(monkeypatch):
    """The sample count of each forward pass."""
    sample_counts, step = [], Forecaster._step

    def count_step(self, static, *arguments):
        sample_counts.append(len(static))
        return step(self, static, *arguments)

    monkeypatch.setattr(Forecaster, "_step", count_step)
    return sample_counts


def score_systems(jobs, names, directory, stop=None):
    first, *others = names
    shared = [SharedPart(job=jobs[name], directory=directory / name) for name in others]
    WeatherForecasts(jobs[first], CPU, shared).write_part(0, 1, BATCH_SIZE, directory / first, stop)


def assert_equal_parts(actual, expected):
    verify_checksums(actual)
    assert sorted(path.name for path in actual.iterdir()) == sorted(path.name for path in expected.iterdir())
    assert (actual / "part.json").read_text() == (expected / "part.json").read_text()
    records = [json.loads((path / "about.json").read_text()) for path in (actual, expected)]
    assert all(records[0][key] == records[1][key] for key in records[1].keys() - {"seconds", "provenance"})
    for name, values in merge_parts([expected]).metrics.items():
        np.testing.assert_allclose(merge_parts([actual]).metrics[name], values, 1e-4, 1e-3, err_msg=name)
    for file, name, tolerance in (("maps", "fields", 0), ("sums", "spectra", 1), ("sums", "ranks", 0.02)):
        with np.load(actual / f"{file}.npz") as left, np.load(expected / f"{file}.npz") as right:
            np.testing.assert_allclose(
                left[name], right[name], 1e-3 if name == "spectra" else 1e-6, tolerance
            )


def test_each_member_model_and_frame_is_processed_once(tmp_path, monkeypatch, jobs, separate_parts, passes):
    calls = Counter()

    def count_calls(owner, name):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: calls.update([name]) or function(*args))

    count_calls(systems, "load_forecaster")
    count_calls(WeatherForecasts, "_read_frame")
    parts = [SharedPart(job=job, directory=tmp_path / name) for name, job in jobs.items()]
    (tmp_path / "shared.json").write_bytes(TypeAdapter(list[SharedPart]).dump_json(parts[1:]))
    forecasts = _open_forecasts(
        parts[0].job.model_dump_json(), torch.get_num_threads(), tmp_path / "shared.json"
    )
    passes.clear()
    forecasts.write_part(0, 1, BATCH_SIZE, parts[0].directory)
    assert sum(passes) == START_COUNT * SHARED_STEPS
    assert calls == {"load_forecaster": 2, "_read_frame": START_COUNT * 4}
    for name in jobs:
        assert_equal_parts(tmp_path / name, separate_parts / name)


def test_max_lead_hours_keeps_the_starts(separate_parts):
    totals = {name: merge_parts([separate_parts / name]) for name in ("single", "medium", "large")}
    assert [total.layout.lead_hours[-1] for total in totals.values()] == [24, 18, 12]
    assert totals["large"].layout.spectrum_hours == (6, 12)
    assert totals["single"].starts == totals["large"].starts


def test_a_stream_is_the_index_of_a_run_in_a_pool(tmp_path, jobs):
    """The selection's exported members are those of the second run of an ensemble without `streams`."""
    forecasts = WeatherForecasts(jobs["single"], CPU)
    export_forecasts(forecasts, Export(starts=1, channels="all"), 1, tmp_path / "forecast.zarr")
    store = xr.open_zarr(tmp_path / "forecast.zarr", chunks=None, decode_timedelta=True)
    (batch,) = forecasts.load_batches([forecasts.starts[:1]], 0)
    (pooled,) = Ensemble.load(jobs["pooled"].runs, CPU).rollout(batch, 1, 5)
    channel = forecasts.headline["MSLP"]
    np.testing.assert_array_equal(store["mean_sea_level_pressure"][0, 0], pooled[0, 5:, channel].mT)
    first_stream = jobs["single"].model_copy(update={"trial_streams": {}})
    (other,) = WeatherForecasts(first_stream, CPU).iterate_states(batch, 1)
    assert not torch.equal(other, pooled[:, 5:])


def test_the_winning_trial_is_found_without_its_weights(tmp_path, jobs):
    trials = [shutil.copytree(run, tmp_path / run.name) for run in jobs["pooled"].runs]
    (trials[1] / "weights.safetensors").unlink()
    job = jobs["single"].model_copy(update={"trial_streams": {trials[0]: 4, trials[1]: 7}})
    assert systems.resolve_streams(job) == (7,)
    with pytest.raises(OtterError, match="a copy of none of its trials"):
        systems.resolve_streams(
            job.model_copy(update={"trial_streams": {trials[0]: 4, tmp_path / "gone": 1}})
        )


def test_many_members_are_forecast_for_fewer_starts(tmp_path, monkeypatch, jobs, separate_parts, passes):
    monkeypatch.setattr(weatherbench, "MAX_STATE_VALUES", 20 * 5 * 10 * 16)
    score_systems(jobs, ["large", "single"], tmp_path)
    assert max(passes) == 5  # the members of one start
    for name in ("large", "single"):
        assert_equal_parts(tmp_path / name, separate_parts / name)


def test_a_job_resumes_with_other_systems(tmp_path, jobs, separate_parts, passes):
    stop = StopSignal()
    stop.set()
    for names in (["single", "large"], ["pooled", "single"]):  # each call adds one batch, the first one
        with pytest.raises(Interrupted):
            score_systems(jobs, names, tmp_path, stop)
    assert not any((tmp_path / name).exists() for name in jobs)
    passes.clear()
    score_systems(jobs, ["large", "medium", "pooled", "single"], tmp_path)
    assert sum(passes) == BATCH_SIZE * (7 * 3 + SHARED_STEPS)  # only "medium" lacks the first batch
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(jobs)
    for name in jobs:
        assert_equal_parts(tmp_path / name, separate_parts / name)


def test_the_jobs_part_is_absent_if_a_shared_part_fails(tmp_path, monkeypatch, jobs):
    write_artifact = driver.write_artifact

    @contextmanager
    def fail_on_shared_part(path):
        with write_artifact(path) as directory:
            yield directory
            if path.name == "large":
                raise OSError("No space left on device")

    monkeypatch.setattr(driver, "write_artifact", fail_on_shared_part)
    with pytest.raises(OSError, match="No space"):
        score_systems(jobs, ["medium", "large"], tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_list_of_shared_parts_is_checked(tmp_path, jobs):
    path, job = tmp_path / "shared.json", jobs["single"]
    assert systems.read_shared_parts(path, job) == []
    for update, message in (({"history": 9}, "their history differs"), ({"runs": ()}, "not a weather model")):
        part = SharedPart(job=jobs["large"].model_copy(update=update), directory=tmp_path)
        path.write_text(f"[{part.model_dump_json()}]")
        with pytest.raises(OtterError, match=message):
            systems.read_shared_parts(path, job)
    path.write_text("[{")
    with pytest.raises(OtterError, match="not a list of shared parts"):
        systems.read_shared_parts(path, job)


def test_a_diverged_trial_scores_nan_beside_the_others(tmp_path, jobs, separate_parts):
    run = write_weather_run(jobs["single"], tmp_path / "run", diverged="The loss is nan.")
    diverged = jobs["pooled"].model_copy(update={"runs": (run, jobs["pooled"].runs[1])})
    score_systems(jobs | {"diverged": diverged}, ["diverged", "large"], tmp_path)
    totals = merge_parts([tmp_path / "diverged"])
    assert totals.layout.members == 6 and np.isnan(totals.metrics["crps"]).all()
    assert_equal_parts(tmp_path / "large", separate_parts / "large")
    with pytest.raises(OtterError, match=r"no forecasts to export\. 'run' diverged"):
        export_forecasts(WeatherForecasts(diverged, CPU), Export(starts=1, channels="all"), 1, tmp_path / "f")


def test_a_shared_system_must_not_have_trained_on_the_test_period(tmp_path, jobs):
    period = describe_period(Period.model_validate("2021-02"), False)
    run = write_weather_run(jobs["single"], tmp_path / "run", training_periods=[period])
    leaking = jobs["large"].model_copy(update={"runs": (run,)})
    with pytest.raises(OtterError, match="'run' were trained on"):
        WeatherForecasts(jobs["single"], CPU, [SharedPart(job=leaking, directory=tmp_path / "part")])
