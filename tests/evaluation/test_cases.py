"""The cases of the paper's maps."""

import json

import numpy as np
import pytest
import torch

from otter.cli.scoring_jobs import forecast_cases
from otter.config.record import Period
from otter.core.cases import MAP_CASES
from otter.core.task import Channel
from otter.data.windows import Timeline
from otter.evaluation.cases import select_cases
from otter.evaluation.weatherbench import WeatherForecasts
from otter.inference.ensemble import Ensemble
from otter.runtime.checksums import verify_checksums
from tests.evaluation.runs import write_weather_run
from tests.evaluation.scoring import CPU


@pytest.mark.parametrize("year", [2020, 2023])
def test_a_year_of_data_gives_the_papers_dates_and_leads(create_job, year):
    forecasts = WeatherForecasts(create_job("persistence", most_starts=2), CPU)
    times = np.arange(f"{year - 1}-12", f"{year + 1}-02", 6, "M8[h]").astype("M8[s]")
    periods = {"test": Period.model_validate(str(year)), "train": Period.model_validate("2019")}
    forecasts.dataset.timeline = Timeline(times, np.ones(len(times), bool), 6, periods)
    forecasts.lead_count = 40
    for actual, expected in zip(select_cases(forecasts), MAP_CASES, strict=True):
        offset = times[actual.start] - np.datetime64(expected.start.replace("2020", str(year)))
        assert abs(offset) <= np.timedelta64(0 if year == 2020 else 2, "D")
        assert 6 * actual.lead_count == expected.lead_hours


@pytest.mark.parametrize("members", [1, 3])
def test_cases_hold_the_truth_and_the_forecast_that_they_name(tmp_path, create_job, weather, members):
    job = create_job("base", lead_hours=48)
    run = write_weather_run(job, tmp_path / "run", crps=members > 1)
    job = job.model_copy(update={"runs": (run,), "members": members, "streams": (1,), "max_lead_hours": 6})
    forecast_cases(job.model_dump_json(), tmp_path / "cases", 2, torch.get_num_threads())
    verify_checksums(tmp_path / "cases")
    record, arrays = (
        json.loads((tmp_path / "cases/cases.json").read_text()),
        np.load(tmp_path / "cases/cases.npz"),
    )
    cases = record["cases"]
    assert (record["format"], record["members"], arrays["land"].shape) == (1, members, (0, 10, 16))
    assert [case["lead_hours"] for case in cases] == [12, 48, 48] * 3
    assert [cases[index]["variable"] for index in (1, 3, 8)] == ["MSLP", "T850", "Z500"]
    assert len({case["variable"] for case in cases}) == 5 and len({case["start"] for case in cases}) > 5
    assert [case["start"][-5:] for case in cases] == [case.start[-5:] for case in MAP_CASES]
    forecasts, pool = WeatherForecasts(job, CPU), Ensemble.load([run, run], CPU)
    for case, fields in zip(cases, arrays["fields"], strict=True):
        channel, start, hours = Channel(**case["channel"]), np.datetime64(case["start"]), case["lead_hours"]
        truth = weather[channel.variable].sel(time=start + np.timedelta64(hours, "h"))
        np.testing.assert_allclose(
            fields[0], (truth.sel(level=channel.level) if channel.level else truth).T, 1e-4
        )
        (batch,) = forecasts.load_batches([np.flatnonzero(forecasts.dataset.times == start)], 0)
        *_, state = pool.rollout(batch, hours // 6, members)
        expected = state[0, members:, pool.task.channels.index(channel)].numpy()
        np.testing.assert_allclose(fields[1:], [expected.mean(0), *expected[: 2 * (members > 1)]], 1e-5)
