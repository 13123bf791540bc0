"""Coordinates, time roles, members and statistics, in files that a wrong reading would still accept."""

import shutil

import numpy as np
import pytest
import xarray as xr

import otter
from otter.data.io.reader import Reader
from otter.runtime.errors import OtterError
from tests.data.io.test_producers import (
    FORECAST,
    LEADS,
    PLANE,
    START,
    TRUTH,
    compute_pressure,
    create_aurora_batch,
    create_axis,
    extract_rmse,
    save_datasets,
)
from tests.data.samples import MSL, STEP, T2M, create_weather, run_regrid, save_dataset, write_grib

HOUR = np.timedelta64(1, "h")
ONES = xr.ones_like(TRUTH["msl"][:1])


def assert_error_is_100(forecast, hours=(6, 12, 18), starts=1, **options):
    scores = otter.score(forecast, TRUTH, **options)
    assert extract_rmse(scores) == pytest.approx(dict.fromkeys(hours, 100), abs=0.01)
    assert scores.attrs["starts"] == starts


def create_field(value, coordinates=None, **attributes):
    field = (value * ONES).assign_attrs(attributes)
    field.encoding = {"coordinates": coordinates} if coordinates else {}
    return field


LEVELS = {
    "pressure": ((), 500.0, {"units": "hPa"}),
    "pressure_0": ((), 850.0, {"units": "hPa"}),
    "height": ((), 2.0, {"units": "m"}),
}


@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
def test_a_level_belongs_to_the_fields_that_name_it(tmp_path, suffix):
    name = {"standard_name": "air_temperature"}
    fields = {
        "air_temperature": create_field(275, "pressure_0", **name),
        "air_temperature_0": create_field(250, "pressure", **name),
        "air_temperature_1": create_field(288, "height", **name),
    }
    data = xr.Dataset(coords=LEVELS).assign(fields)
    out = run_regrid(tmp_path, save_dataset(data, tmp_path / f"in{suffix}")).mean(["time", *PLANE])
    assert out["temperature"].to_series().to_dict() == {500: 250, 850: 275} and out[T2M] == 288


@pytest.mark.parametrize(("other", "cause"), [("pressure_0", "different pressure"), ("height", "a height")])
def test_a_field_with_two_levels_is_skipped(tmp_path, other, cause):
    data = xr.Dataset({"t": 270 * ONES}, {name: LEVELS[name] for name in ("pressure", other)})
    with pytest.raises(OtterError, match=cause):
        run_regrid(tmp_path, data)


def test_a_height_of_another_field_is_ignored(tmp_path):
    data = xr.Dataset({"t": 250 * ONES, "tas": 288 * ONES}, {n: LEVELS[n] for n in ("pressure", "height")})
    assert run_regrid(tmp_path, data)["temperature"].sel(level=500).mean() == 250


def test_a_time_belongs_to_the_fields_that_name_it(tmp_path):
    fields = {"t2m": (280, "time"), "msl": (1e5, "time_0")}
    data = xr.Dataset(coords=PLANE | {"time": START, "time_0": START + STEP}).assign(
        {n: xr.Variable(PLANE, np.full((7, 12), x), {}, {"coordinates": c}) for n, (x, c) in fields.items()}
    )
    out = run_regrid(tmp_path, data).isel(latitude=0, longitude=0)
    np.testing.assert_array_equal([out[T2M], out[MSL]], [[280, np.nan], [np.nan, 1e5]])


def split_leads(lead_name, is_valid):
    return [
        FORECAST.isel(lead=n, drop=True)
        .expand_dims(time=[START + lead * is_valid])
        .assign_coords({lead_name: lead})
        for n, lead in enumerate(LEADS)
    ]


@pytest.mark.parametrize("is_valid", [True, False])
@pytest.mark.parametrize("lead_name", ["step", "lead_time", "forecast_hour"])
def test_the_files_decide_the_role_of_time_beside_a_scalar_lead(lead_name, is_valid):
    files = split_leads(lead_name, is_valid)
    assert_error_is_100(files)
    assert_error_is_100(files[1], [12], start="2020-01-01")
    with pytest.raises(OtterError, match="could be the start or the valid time"):
        otter.score(files[1], TRUTH)


def test_a_start_is_selected_beside_a_lead_axis_of_one():
    runs = xr.concat([RUN.isel(step=[0], drop=True) + 60 * n for n in range(2)], "time").drop_vars(
        "init_time"
    )
    assert_error_is_100(runs.assign_coords(time=START + STEP * np.arange(2)), [6], start="2020-01-01")


def test_a_valid_time_beside_a_lead_axis_is_not_taken_for_the_start():
    with pytest.raises(OtterError, match="could be the start or the valid time"):
        otter.score([file.expand_dims("step") for file in split_leads("step", True)], TRUTH)


LATER = (compute_pressure(START + 2 * STEP + create_axis("step", LEADS)) + 100).to_dataset(name="msl")


@pytest.mark.parametrize(
    "labels",
    [
        {"date": [START], "time": [2 * STEP]},
        {"date": [20200101], "time": [1200]},
        {"date": ["2020-01-01"], "time": ["12:00"]},
        {"dataDate": [20200101], "dataTime": [1200]},
        {"init_date": [START], "init_hour": [12]},
        {"time": [START], "cycle": [12]},
        {"init_time": [2020010112]},
        {"year": [2020], "month": [1], "day": [1], "hour": [12]},
        {"date": [START + 1461 * 4 * STEP], "hdate": [START], "time": [2 * STEP]},
    ],
)
def test_a_start_is_joined_from_several_coordinates(tmp_path, labels):
    assert_error_is_100(save_datasets(tmp_path, LATER.expand_dims(labels)))
    assert_error_is_100(LATER.assign_coords({name: values[0] for name, values in labels.items()}))


def test_analyses_by_date_and_time_are_a_truth():
    truth = TRUTH.coarsen(time=4).construct(time=("date", "hours")).drop_vars("time").rename(hours="time")
    truth = truth.assign_coords(date=TRUTH["time"].values[::4], time=STEP * np.arange(4))
    scores = otter.score(LATER.assign_coords(init_time=START + 2 * STEP), truth)
    assert extract_rmse(scores) == pytest.approx({6: 100, 12: 100, 18: 100}, abs=0.01)


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ({"init_time": START, "offset": 2 * STEP}, "'offset' has no known role"),
        ({"init_time": START, "reftime": START + 2 * STEP}, "have the same role"),
    ],
)
def test_an_unexplained_time_is_rejected(labels, cause):
    with pytest.raises(OtterError, match=cause):
        otter.score(LATER.assign_coords(labels), TRUTH)


def test_starts_may_lie_along_sample():
    runs = [FORECAST.rename(lead="step"), LATER]
    data = xr.concat(runs, "sample").assign_coords(
        sample=[0, 1], init_time=("sample", START + STEP * np.array([0, 2]))
    )
    assert_error_is_100(data, starts=2)
    assert_error_is_100([data.isel(sample=[n]) for n in range(2)], starts=2)
    members = xr.concat([LATER - 50, LATER + 50], "sample")
    members.coords["init_time"] = "sample", [START + 2 * STEP] * 2
    assert_error_is_100(members)


def create_aurora_step(hours, count):
    batch = create_aurora_batch(1).assign_coords(time=[START + hours * HOUR], rollout_step=count)
    return batch.assign(surf_msl=batch["surf_msl"] + 10 * (hours - 6))


def test_auroras_sub_steps_belong_to_their_start():
    truth = compute_pressure(create_axis("time", START + HOUR * np.arange(20))).to_dataset(name="msl")
    files = [create_aurora_step(hours, -(-hours // 6)) for hours in (1, 3, 6, 7, 9, 12)]
    scores = otter.score(files, truth)
    assert extract_rmse(scores) == pytest.approx(dict.fromkeys((1, 3, 6, 7, 9, 12), 100), abs=0.01)
    assert scores.attrs["starts"] == 1
    with pytest.raises(OtterError, match="or a sub-step"):
        otter.score(files[:2], truth)


def test_auroras_step_of_12_hours_is_recognised():
    assert_error_is_100([create_aurora_step(12 * count, count) for count in (1, 2, 3)], (12, 24, 36))


RUN = FORECAST.rename(lead="step").assign_coords(init_time=START)
OFFSETS = [-130, 10, 20, 100]


def create_ensemble(labels, offsets=OFFSETS, axis="member"):
    ensemble = xr.concat([RUN + offset for offset in offsets], axis)
    return ensemble if labels is None else ensemble.assign_coords({axis: labels})


def assert_is_the_ensemble(files):
    scores = otter.score(files, TRUTH)
    assert scores.attrs["members"] == 4
    assert extract_rmse(scores) == pytest.approx({6: 100, 12: 100, 18: 100}, abs=0.01)
    np.testing.assert_allclose(scores.query("metric == 'spread'")["value"], np.std(OFFSETS, ddof=1), 1e-3)


@pytest.mark.parametrize(
    ("labels", "other_labels"),
    [
        (["control", "p1", "p2", "p3"], None),
        (["r10i1", "r2i1", "r1i1", "r1i2"], None),
        ([b"a", b"b", b"c", b"d"], ["a", "b", "c", "d"]),
        (["00", "01", "02", "10"], [0.0, 1.0, 2.0, 10.0]),
        (["control", "0", "1", "2"], None),
        ([0.5, 1.5, 2.5, 3.5], None),
    ],
)
def test_members_are_matched_by_label(tmp_path, labels, other_labels):
    first = create_ensemble(labels).isel(step=[0]).assign_coords(number=0)
    others = create_ensemble(other_labels or labels).isel(step=[1, 2], member=[2, 0, 3, 1])
    files = save_datasets(tmp_path, [first, others.isel(member=0), others.isel(member=slice(1, None))])
    assert_is_the_ensemble(files)
    errors = extract_rmse(otter.score(files, TRUTH, member=1))
    assert errors == pytest.approx(dict.fromkeys((6, 12, 18), errors[6]), abs=0.01)


@pytest.mark.parametrize("labels", [[1, 2, 3], ["m1", "m2", "m3"], None])
def test_a_control_without_a_number_is_a_member(labels):
    assert_is_the_ensemble([create_ensemble(labels, OFFSETS[1:]), RUN + OFFSETS[0]])


def test_one_member_is_selected_beside_a_control(tmp_path):
    files = RUN + OFFSETS[0], create_ensemble([1, 2, 3], OFFSETS[1:])
    for member in (0, 2):
        np.testing.assert_allclose(
            run_regrid(tmp_path, *files, member=member)[MSL], RUN["msl"] + OFFSETS[member]
        )


def test_fields_of_different_members_are_not_mixed(tmp_path):
    data = create_weather(2)
    with pytest.raises(OtterError, match="2 ensemble members"):
        run_regrid(tmp_path, data[[T2M]].assign_coords(number=1), data[[MSL]].assign_coords(number=2))


def mark(data, **attributes):
    return data.assign(msl=data["msl"].assign_attrs(attributes))


@pytest.mark.parametrize(
    "statistic",
    [
        RUN,
        create_ensemble(None).std("member"),
        mark(RUN + 1, cell_methods="realization: mean").assign_coords(number=0),
        mark(RUN + 1, cell_methods="realization: maximum"),
        mark(RUN + 1, GRIB_dataType="em").assign_coords(number=0),
        mark(RUN + 1, GRIB_dataType="es").assign_coords(number=0),
        create_ensemble(["mean", "spread"], [1, 2]),
        (RUN + 1).assign_coords(quantile=0.9),
    ],
)
def test_a_mean_or_spread_is_no_member(statistic):
    assert_is_the_ensemble([create_ensemble([1, 2, 3, 4]), statistic])


def test_a_mean_alone_is_a_forecast():
    assert_error_is_100(mark(RUN, cell_methods="realization: mean"))
    assert_error_is_100(create_ensemble(["spread", "mean"], [50, 0]))


def write_run(path, offset, edition=2, **keys):
    fields = enumerate(FORECAST["msl"].values + offset)
    messages = ((field[::-1], keys | {"shortName": "msl", "step": 6 + 6 * n}) for n, field in fields)
    return write_grib(path, *messages, edition=edition)


@pytest.mark.parametrize(
    ("edition", "keys"),
    [
        *((2, {"productDefinitionTemplateNumber": 2, "derivedForecast": code}) for code in (0, 2, 4, 9)),
        (2, {"productDefinitionTemplateNumber": 6}),
        (1, {"marsType": "em"}),
        (1, {"marsType": "es"}),
    ],
)
def test_a_grib_statistic_is_no_member(tmp_path, edition, keys):
    template = {"productDefinitionTemplateNumber": 1} if edition == 2 else {}
    files = [write_run(tmp_path / f"{n}.grib", OFFSETS[n], edition, **template, number=n) for n in (1, 2, 3)]
    files += [
        write_run(tmp_path / "0.grib", OFFSETS[0], edition),
        write_run(tmp_path / "x.grib", 7, edition, **keys),
    ]
    assert_is_the_ensemble(files)


def add_bounds(data):
    data = data.assign(time_bnds=(("time", "nv"), data["time"].values[:, None] + STEP * np.arange(2)))
    data["time"] = data["time"].assign_attrs(bounds="time_bnds")
    data["time"].encoding["units"] = "hours since 2020-01-01"
    return data


@pytest.mark.parametrize(
    "truth",
    [
        mark(TRUTH, cell_methods="time: mean"),
        mark(TRUTH, cell_methods="area: time: mean (interval: 1 hour)"),
        mark(TRUTH, cell_methods="lat: mean valid_time: maximum"),
        mark(TRUTH, GRIB_stepType="avgua"),
        mark(TRUTH, GRIB_stepType="instant", GRIB_dataType="fcmean"),
        mark(TRUTH, long_name="mean Daily Sea Level Pressure"),
        add_bounds(TRUTH),
    ],
)
def test_a_statistic_over_time_is_no_instant(tmp_path, truth):
    with pytest.raises(OtterError, match="over time"):
        otter.score(RUN, save_dataset(truth, tmp_path / "truth.nc"))


@pytest.mark.parametrize(
    "truth",
    [
        mark(add_bounds(TRUTH), cell_methods="area: mean time: point"),
        mark(
            TRUTH, long_name="6-hourly mean sea level pressure", cell_methods="area: mean (comment: time: x)"
        ),
    ],
)
def test_an_instant_is_not_taken_for_a_mean(tmp_path, truth):
    scores = otter.score(RUN, save_dataset(truth, tmp_path / "truth.nc"))
    assert extract_rmse(scores)[6] == pytest.approx(100, abs=0.01)


def test_a_climatology_may_be_marked_as_a_mean():
    climatology = mark(TRUTH.mean("time"), cell_methods="time: mean")
    assert "acc" in set(otter.score(RUN, TRUTH, climatology)["metric"])


@pytest.mark.parametrize("keys", [{"marsType": "fcmean"}, {"marsType": "fcmax"}, {"marsStream": "edmm"}])
def test_a_grib_mean_that_eccodes_calls_instant_is_skipped(tmp_path, keys):
    with pytest.raises(OtterError, match="over time"):
        run_regrid(tmp_path, write_run(tmp_path / "mean.grib", 0, 1, **keys))


def test_relative_humidity_without_a_unit_is_told_by_its_values(tmp_path):
    percent = xr.concat([0.5 * ONES, 60 * ONES], create_axis("level", [10, 850]).rename("level"))
    percent["level"].attrs["units"] = "hPa"
    for stored in (percent, percent / 100):
        out = run_regrid(tmp_path, stored.to_dataset(name="r"), levels=[10])
        np.testing.assert_allclose(out["relative_humidity"], 0.5, 1e-6)
    with pytest.raises(OtterError, match="Set its units"):
        run_regrid(tmp_path, percent.sel(level=[10]).to_dataset(name="r"))


@pytest.mark.parametrize("side", [0, 1])
def test_a_fraction_that_is_labelled_as_percent_is_rejected(side):
    pair = [(0 * data + 60).rename(msl="r").assign_coords(level=850) for data in (RUN, TRUTH)]
    pair[side]["r"] = (pair[side]["r"] / 100).assign_attrs(units="%")
    with pytest.raises(OtterError, match="as if it were a fraction"):
        otter.score(*pair)


def test_channels_along_level_keep_their_own_units(tmp_path):
    names = create_axis("level", ["Z500", "GH850", "R850", "T2M"]).rename("level")
    data = xr.concat([value * ONES for value in (55000, 1400, 0.6, 280)], names)
    out = run_regrid(tmp_path, data.to_dataset(name="state")).isel(time=0, latitude=0, longitude=0)
    np.testing.assert_allclose(out["geopotential"], [55000, 13729.31], 1e-6)
    assert out["relative_humidity"].sel(level=850) == pytest.approx(60) and out[T2M] == 280


def test_a_file_that_was_replaced_while_open_gives_its_new_content(tmp_path):
    old, new = (save_dataset(create_weather(n, seed=n), tmp_path / f"{n}.nc") for n in (2, 3))
    earlier = Reader({"old": str(old)})
    earlier.scan()
    shutil.copyfile(new, old)
    xr.testing.assert_equal(run_regrid(tmp_path, old), create_weather(3, seed=3))
