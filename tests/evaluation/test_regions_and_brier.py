"""Boxes and the Brier score, against brute force in float64."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.stats import norm

import otter
from otter.config.load import load_config
from otter.config.record import compute_digest
from otter.data.climatology import find_climatology_frames, write_climatology
from otter.data.store import create_store, open_task_array
from otter.data.synthetic.noise import create_synthetic_task
from otter.pipeline.plan import Plan
from otter.runtime.errors import OtterError
from tests.evaluation.scoring import LEAD, run_score

LATITUDE, LONGITUDE = np.arange(-90, 91, 7.5), np.arange(-180, 180, 2.5)
PLANE = {"latitude": LATITUDE, "longitude": LONGITUDE}
STARTS, LEADS = pd.date_range("2021-03-01", periods=3, freq="12h"), pd.to_timedelta([6, 24], "h")
LAT, LON = np.meshgrid(LATITUDE, LONGITUDE, indexing="ij")
# Each region's command-line spelling, and its mask.
REGIONS = {
    "europe": (LAT >= 35) & (LAT <= 75) & (LON >= -12.5) & (LON <= 42.5),
    "north-pacific": (LAT >= 25) & (LAT <= 60) & ((LON >= 145) | (LON <= -130)),
    "extra-tropics": abs(LAT) >= 20,
    "seam=-30:0,350:10": (LAT >= -30) & (LAT <= 0) & (abs(LON) <= 10),
    "dateline=-90:-60,170:190": (LAT <= -60) & (abs(LON) >= 170),
    "point=15:15,-5:-5": (LAT == 15) & (LON == -5),
    "band=30:60": (LAT >= 30) & (LAT <= 60),
}


def create_field(values, **axes):
    return xr.DataArray(values.astype("f4"), axes | PLANE, attrs={"units": "degC"})


@pytest.fixture(scope="module")
def inputs():
    rng, plane = np.random.default_rng(0), LAT.shape
    times, days = pd.date_range("2021-03-01", periods=9, freq="6h"), [60, 61, 62]
    cycle = {"hour": [0, 6, 12, 18], "dayofyear": days}
    members = {"time": STARTS, LEAD: LEADS, "realization": range(4)}
    return (
        create_field(5 * rng.standard_normal((3, 2, 4, *plane)), **members).to_dataset(name="2m_temperature"),
        create_field(5 * rng.standard_normal((9, *plane)), time=times).to_dataset(name="2m_temperature"),
        xr.Dataset(
            {
                "2m_temperature_std": create_field(rng.uniform(1, 4, (4, 3, *plane)), **cycle),
                "2m_temperature": create_field(rng.standard_normal((4, 3, *plane)), **cycle),
            }
        ),
    )


def average_region(values, mask):
    edges = np.sin(np.deg2rad(np.clip([LAT - 3.75, LAT + 3.75], -90, 90)))
    return np.average(values.mean(0), weights=(edges[1] - edges[0]) * mask)


def test_boxes_and_brier_scores_equal_brute_force(tmp_path, inputs):
    forecast, truth, climatology = inputs
    climatology.to_netcdf(tmp_path / "climatology.nc")
    outputs = ["--ranks", tmp_path / "ranks.csv", "--spectra", tmp_path / "spectra.csv"]
    actual = run_score(
        tmp_path,
        forecast,
        truth,
        "--climatology",
        tmp_path / "climatology.nc",
        "--region",
        *REGIONS,
        *outputs,
    )
    ranks = pd.read_csv(tmp_path / "ranks.csv").set_index(["region", "lead_hours"]).sort_index()["frequency"]
    for lead, hours in zip(LEADS, (6, 24)):
        valid = xr.DataArray(STARTS + lead)
        x = forecast["2m_temperature"].sel({LEAD: lead}).values.astype(float)
        y = truth["2m_temperature"].sel(time=valid).values.astype(float)
        at_valid_time = climatology.sel(hour=valid.dt.hour, dayofyear=valid.dt.dayofyear)
        fields = {
            "bias": x.mean(1) - y,
            "crps": abs(x - y[:, None]).mean(1) - abs(x[:, :, None] - x[:, None]).sum((1, 2)) / 24,
        }
        for q in (0.01, 0.1, 0.9, 0.99):
            threshold = (
                at_valid_time["2m_temperature"] + norm.ppf(q) * at_valid_time["2m_temperature_std"]
            ).values
            errors = 1.0 * (x > threshold[:, None]) - (y > threshold)[:, None]
            fields[f"brier_{q}"] = errors.mean(1) ** 2
            # Without bias: the mean product of the errors of two different members.
            fields[f"debiased_brier_{q}"] = (errors.sum(1) ** 2 - (errors**2).sum(1)) / 12
        for spec, mask in (REGIONS | {"global": True}).items():
            name = spec.partition("=")[0]
            for metric, values in fields.items():
                expected = pytest.approx(average_region(values, mask), rel=1e-4, abs=5e-5)
                assert actual[metric, "2m_temperature", 0, name, hours] == expected, (metric, name)
            frequencies = [average_region((x < y[:, None]).sum(1) == rank, mask) for rank in range(5)]
            assert ranks[name, hours].tolist() == pytest.approx(frequencies, abs=2e-4)
    spectrum_regions = {*pd.read_csv(tmp_path / "spectra.csv")["region"]}
    assert {"extra-tropics", "band"} < spectrum_regions and not spectrum_regions & {"europe", "seam"}


def test_a_threshold_between_two_float32_values(inputs):
    """One float32 step is 0.008 Pa here. The truth is one step above the mean, and the members equal it."""
    name, levels = "mean_sea_level_pressure", (1e5, 1e5 + 2**-7, 1e5)
    forecast, truth, mean = (
        xr.full_like(f["2m_temperature"], v).assign_attrs(units="Pa") for f, v in zip(inputs, levels)
    )
    climatology = xr.Dataset({name: mean, f"{name}_std": xr.full_like(mean, 0.005)})
    table = otter.score(forecast.rename(name), truth.rename(name), climatology, brier_quantiles=0.9)
    assert table.query("metric == 'brier_0.9'")["value"].tolist() == pytest.approx([1] * 8)


def test_the_brier_score_needs_members_and_a_deviation(inputs, caplog):
    forecast, truth, climatology = inputs

    def list_brier_metrics(*arguments, **options):
        return {name for name in otter.score(*arguments, **options)["metric"] if "brier" in name}

    renamed = climatology.rename({"2m_temperature": "2m_temperature_mean"})
    assert list_brier_metrics(forecast, truth, renamed, brier_quantiles=0.5) == {
        "brier_0.5",
        "debiased_brier_0.5",
    }
    assert not list_brier_metrics(forecast, truth, climatology, member=1)
    assert not list_brier_metrics(forecast, truth, climatology[["2m_temperature"]])
    assert "no standard deviation of 2m_temperature" in caplog.text


@pytest.mark.parametrize(
    ("regions", "message"),
    [
        ("gap=1:2", "region 'gap' holds no point of the 144x25 grid, whose 25 latitudes"),
        ("gap=0:30,1:2", "whose 144 longitudes run from 0 to 357.5"),
        ("eruope", "Did you mean 'europe'"),
        ("alps=43,49,5,17", "NAME=SOUTH:NORTH,WEST:EAST"),
        (["a=0:30", "a=0:60"], "Two regions are named 'a'"),
        ({"alps": [49, 5, 43, 17]}, "a box as {latitude"),
        ({"alps": {"lat": [43, 49]}}, "a box as {latitude"),
        ({"alps": {"latitude": ["43N", "49N"]}}, "write latitudes as numbers"),
        ({"wide": {"longitude": [-10, 355]}}, "span more than 360 degrees"),
    ],
)
def test_invalid_region_is_rejected(inputs, regions, message):
    with pytest.raises(OtterError, match=message):
        otter.score(*inputs[:2], regions=regions)


def test_region_digest_is_independent_of_spelling():
    def compute_digests(*spellings):
        return {
            compute_digest(load_config("demo", {"scoring": {"regions": {"r": s}}}).scoring) for s in spellings
        }

    boxes = ({"latitude": [35, 75], "longitude": [west, "42.5"]} for west in (-12.5, 347.5))
    bands = ({"latitude": [60, 90], "longitude": ends} for ends in ([0, 360], [-180, 180], None))
    assert (
        len(compute_digests("europe", "Europe", *boxes))
        == len(compute_digests("arctic", [60, 90], *bands))
        == 1
    )


def test_planning_rejects_an_empty_box():
    config = load_config("demo", {"scoring": {"regions": {"alps": {"longitude": [5, 9]}}}})
    with pytest.raises(OtterError, match="'alps' holds no point of the 32x17 grid"):
        Plan(config)


@pytest.mark.parametrize("days", [80, 800])
def test_the_deviation_is_that_of_the_weighted_window(tmp_path, days):
    """The values are as large as geopotential, with a seasonal cycle far larger than the noise."""
    times = pd.date_range("2003-01-01", periods=days // 4, freq="4D")  # with 800 days, includes 2003-12-31
    task, _ = create_synthetic_task((5, 8), 3, 1)
    season = 5000 * np.sin(times.day_of_year.values / 58)[:, None, None, None]
    noise = np.random.default_rng(0).standard_normal((len(times), len(task.channels), *task.shape))
    values = (2e5 + season + 100 * noise).astype("f4")
    values[:, 0] = 101_325.1
    state = create_store(tmp_path / "fields.zarr", "state", task, "time", {"time": times.values})
    for index, frame in enumerate(values):
        state.write(index, frame)
    used = np.arange(len(times) - 5)
    record = write_climatology(tmp_path / "std.zarr", state, task, times.values, used, 2, deviation=True)
    stored, day = (
        open_task_array(tmp_path / "std.zarr", "climatology_std", task),
        times.day_of_year.values[used],
    )
    # A year without a day 366 counts its last day twice.
    repeated = used[(day == 365) & ~times.is_leap_year[used]]
    samples, day = values[[*used, *repeated]].astype(float), np.array([*day, *[366] * len(repeated)])
    for date in pd.to_datetime(["2010-01-03", "2010-04-02", "2012-12-31"]):
        weights = (30 - abs((day - date.day_of_year + 183) % 366 - 183)).clip(0) if days > 366 else None
        variance = np.average((samples - np.average(samples, 0, weights)) ** 2, 0, weights)
        actual = stored.read(find_climatology_frames(record, np.array([date.to_datetime64()])))[0]
        np.testing.assert_allclose(actual, np.sqrt(variance), rtol=3e-4, atol=1e-6)
