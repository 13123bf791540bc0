import runpy
import subprocess
import sys
import time
import tracemalloc
from datetime import UTC, datetime, timedelta, timezone

import netCDF4
import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr

import otter
from otter.bench import command
from otter.cli import app
from otter.config.variables import VARIABLES
from otter.data.io.times import parse_start_time
from otter.inference.output import STANDARD_NAMES
from otter.inference.request import count_lead_steps
from otter.weights.checkpoint import Checkpoint
from tests.data.samples import STEP, save_dataset, write_grib
from tests.inference.models import (
    LEAD,
    MEAN,
    MSL,
    STD,
    T2M,
    Q,
    Z,
    compute_max_difference,
    make_grib_messages,
    make_weather,
    stack_channels,
    write_model,
)


def test_forecast_equals_a_manual_rollout_with_humidity_clamped_only_in_the_output(run, loaded):
    data, checkpoint = make_weather(), Checkpoint.load(run)
    forecaster = checkpoint.build_forecaster(torch.device("cpu"))
    mean, std = MEAN[:, None, None], STD[:, None, None]
    frames = list(torch.tensor((stack_channels(data) - mean) / std).float())
    for step in range(6):
        hours = (datetime(2020, 1, 1, 18) - datetime(1979, 1, 1)) / timedelta(hours=1) + 6 * step
        clock = forecaster.clock(torch.tensor([hours]).double())[0]
        x = torch.cat([*frames[-4:], torch.tensor(checkpoint.static), clock.expand(-1, 7, 12)])
        frames.append(frames[-1] + forecaster.network(x[None])[0].detach())
    expected = torch.stack(frames[4:]).numpy() * std + mean
    assert (expected[:, 2] < 0).any()
    expected[:, 2] = expected[:, 2].clip(0)

    result = otter.forecast(loaded, data, "36h")
    assert np.abs((stack_channels(result)[0] - expected) / std).max() < 1e-4
    assert result[Q].min() == 0
    assert result[Q].sel(level=500).isnull().all()  # not a channel of the model
    assert (result["valid_time"].values[0] == data["time"].values[-1] + STEP * np.arange(1, 7)).all()


def convert_to_cds(data):
    data = data.rename({Z: "z", Q: "q", T2M: "t2m", MSL: "msl"})
    return data.isel(latitude=slice(None, None, -1))


def write_new_cds(data, directory):
    data = convert_to_cds(data).rename(time="valid_time", level="pressure_level").isel(pressure_level=[1, 0])
    data = data.assign_coords(number=0, expver=("valid_time", ["0001", "0001", "0005", "0005"]))
    data["pressure_level"] = data["pressure_level"].astype(float).assign_attrs(units="hPa")
    data["valid_time"].encoding["units"] = "seconds since 1970-01-01"
    return [
        save_dataset(data[["z", "q"]], directory / "levels.nc"),
        save_dataset(data[["t2m", "msl"]], directory / "single.nc"),
    ]


def write_legacy_cds(data, directory):
    data = convert_to_cds(data)
    data["level"].attrs["units"] = "millibars"
    packing = {
        name: {
            "dtype": "int16",
            "_FillValue": -32767,
            "scale_factor": float(field.max() - field.min()) / 65000,
            "add_offset": float(field.max() + field.min()) / 2,
        }
        for name, field in data.items()
    }
    packing["time"] = {"units": "hours since 1900-01-01", "dtype": "int32"}
    data.to_netcdf(directory / "legacy.nc", format="NETCDF3_64BIT", encoding=packing)
    return directory / "legacy.nc"


def write_as_grib(data, directory):
    return write_grib(
        directory / "all.grib",
        *(m for n in range(4) for m in make_grib_messages(data.isel(time=n))),
        edition=1,
    )


def write_as_zarr(data, directory):
    return save_dataset(data.transpose(..., "longitude", "latitude"), directory / "wb2.zarr")


@pytest.mark.parametrize(
    ("write_input", "tolerance"),
    [(write_new_cds, 1e-4), (write_as_zarr, 1e-4), (write_legacy_cds, 2e-3), (write_as_grib, 2e-3)],
)
def test_every_input_format_gives_the_same_forecast(loaded, tmp_path, write_input, tolerance):
    data = make_weather(grid="36x19")
    result = otter.forecast(loaded, write_input(data, tmp_path), "2d")
    assert compute_max_difference(result, otter.forecast(loaded, data, "2d")) <= tolerance


def test_a_finer_input_is_averaged_and_not_sampled(loaded):
    coarse = make_weather()
    # Three columns to a cell, with a ripple whose mean over each cell is zero.
    fine = coarse.isel(longitude=(np.arange(36) + 1) // 3 % 12).assign_coords(longitude=np.arange(36) * 10.0)
    fine[T2M] += np.tile([6, -3, -3], 12).astype(np.float32)
    assert (
        compute_max_difference(otter.forecast(loaded, fine, "1d"), otter.forecast(loaded, coarse, "1d"))
        < 1e-4
    )


def test_files_and_xarray_objects_mix(loaded, tmp_path):
    data = make_weather()
    mixed = [save_dataset(data[[Z, Q]], tmp_path / "upper.nc"), data[T2M], data[[MSL]]]
    assert (
        compute_max_difference(otter.forecast(loaded, mixed, "6h"), otter.forecast(loaded, data, "6h")) == 0
    )


def get_start(result):
    return str(result["time"].values[0].astype("M8[h]"))


def test_the_start_is_the_latest_complete_history_by_default(loaded, caplog):
    data = make_weather(12)
    assert get_start(otter.forecast(loaded, data, "6h")) == "2020-01-03T18"
    assert not caplog.records
    explicit = otter.forecast(loaded, data, "6h", start="2020-01-02 06:00")
    assert compute_max_difference(explicit, otter.forecast(loaded, data.isel(time=slice(2, 6)), "6h")) == 0
    assert get_start(otter.forecast(loaded, data.drop_isel(time=9), "6h")) == "2020-01-03T00"
    assert "runs to 2020-01-03 18:00, and its latest complete history ends at" in caplog.text
    data[MSL][10] = np.nan
    assert get_start(otter.forecast(loaded, data, "6h")) == "2020-01-03T06"


@pytest.mark.parametrize("written", [4, 5, 37, 299])
def test_the_unwritten_end_of_a_store_is_skipped(loaded, written):
    data = make_weather(300)
    data = data.where(data["time"] < data["time"][written])
    assert otter.forecast(loaded, data, "6h")["time"].values[0] == data["time"].values[written - 1]


def test_hourly_input_starts_on_the_models_step(loaded, caplog):
    data = make_weather(48, step=np.timedelta64(1, "h"))
    assert get_start(otter.forecast(loaded, data, "6h")) == "2020-01-02T18"
    assert not caplog.records
    otter.forecast(loaded, data, "6h", start="2020-01-02T23")
    assert "off the 6-hourly steps" in caplog.text


def test_analyses_take_precedence_and_a_forecast_can_be_continued(loaded, caplog):
    data = make_weather().assign({Q: lambda data: data[Q] + 0.003})  # clear of the bound on humidity
    complete = otter.forecast(loaded, data, "2d")
    first = complete.isel({LEAD: slice(4)})
    assert get_start(otter.forecast(loaded, [data, first], "6h")) == "2020-01-01T18"
    assert (
        compute_max_difference(otter.forecast(loaded, first, "1d"), complete.isel({LEAD: slice(4, 8)})) < 1e-3
    )
    assert "is itself a forecast" in caplog.text


def test_members_depend_on_the_seed_and_not_on_the_member_count(loaded_crps):
    def forecast_members(count, seed=0):
        return otter.forecast(loaded_crps, make_weather(), "1d", members=count, seed=seed)

    seven = forecast_members(7)
    assert seven[Z].dims == ("time", LEAD, "realization", "level", "latitude", "longitude")
    assert len(np.unique(seven[T2M].values[0, -1].reshape(7, -1), axis=0)) == 7
    assert compute_max_difference(forecast_members(2), seven.isel(realization=[0, 1])) < 1e-4
    assert compute_max_difference(forecast_members(7, seed=1), seven) > 1e-3


def test_a_deep_ensemble_pools_its_runs(run, crps, loaded_crps, tmp_path):
    other = write_model(tmp_path / "other", seed=1)
    both = otter.forecast(otter.load(run, other), make_weather(), "1d")
    for number, directory in enumerate((run, other)):
        assert (
            compute_max_difference(
                both.isel(realization=number), otter.forecast(directory, make_weather(), "1d")
            )
            == 0
        )
    pooled = otter.forecast(
        [crps, write_model(tmp_path / "crps", 1, crps=True)], make_weather(), "6h", members=6
    )
    assert (
        compute_max_difference(
            pooled.isel(realization=[0, 1, 2]), otter.forecast(loaded_crps, make_weather(), "6h", members=3)
        )
        == 0
    )


def test_variables_and_levels_can_be_selected(loaded):
    complete = otter.forecast(loaded, make_weather(), "12h")
    part = otter.forecast(loaded, make_weather(), "12h", variables=["z", "2t"], levels=850)
    xr.testing.assert_equal(part, complete[[Z, T2M]].sel(level=[850]))
    assert "level" not in otter.forecast(loaded, make_weather(), "6h", variables="msl,t2m").coords


@pytest.mark.parametrize("name", ["out.nc", "out.zarr"])
@pytest.mark.parametrize("members", [1, 3])
def test_file_output_equals_in_memory_output(loaded_crps, tmp_path, name, members):
    expected = otter.forecast(loaded_crps, make_weather(), "1d", members=members)
    otter.forecast(loaded_crps, make_weather(), "1d", members=members, out=tmp_path / name).close()
    written = xr.load_dataset(tmp_path / name)
    xr.testing.assert_identical(written.assign_attrs(history=""), expected.assign_attrs(history=""))
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_the_file_has_cf_attributes(tmp_path, caplog):
    source = save_dataset(make_weather(), tmp_path / "private" / "in.nc")
    run = write_model(tmp_path / "demo", crps=True, simulated=True)
    otter.forecast(run, source, "12h", members=2, seed=7, out=tmp_path / "out.nc").close()
    with netCDF4.Dataset(tmp_path / "out.nc") as file:
        assert (file.Conventions, file.inputs, file.seed, file.simulated) == ("CF-1.9", "in.nc", 7, "true")
        assert file.runs.startswith("demo (") and file.title.startswith("SIMULATED")
        assert all({"standard_name", "units"} <= set(v.ncattrs()) for v in file.variables.values())
        assert not any("_FillValue" in file[axis].ncattrs() for axis in file.dimensions)
        assert (file[LEAD][:].tolist(), file[LEAD].units, file["level"].units) == ([6, 12], "hours", "hPa")
        valid = netCDF4.num2date(file["valid_time"][0, -1], file["valid_time"].units)
        assert valid.isoformat() == "2020-01-02T06:00:00"
    assert "SIMULATED DATA" in caplog.text
    assert set(STANDARD_NAMES) <= set(VARIABLES)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_lead(tmp_path):
    loaded, data = (
        otter.load(write_model(tmp_path / "run", grid="64x33", head_scale=0.01)),
        make_weather(grid="64x33"),
    )

    def measure_peak(lead):
        tracemalloc.start()
        otter.forecast(loaded, data, lead, out=tmp_path / f"{lead}.nc").close()
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    measure_peak("6h")
    assert measure_peak("15d") < measure_peak("1d") + 0.15 * (tmp_path / "15d.nc").stat().st_size


def test_the_command_takes_lists_and_otter_score_reads_its_output(crps, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    data, other = make_weather(8), write_model(tmp_path / "other", 1, crps=True)
    files = [save_dataset(data.isel(time=[n]), tmp_path / f"frame {n}.nc") for n in range(4)]
    options = ["--lead", "1d", "--members", 4, "--variable", "z", "msl", "--level=500", "--out", "f.zarr"]
    app([*map(str, ["forecast", "--model", crps, other, "--input", *files, *options])], standalone_mode=False)
    stdout = capsys.readouterr().out
    assert "from 2020-01-01 18:00 to 2020-01-02 18:00 UTC. Steps: 4, variables: 2, members: 4" in stdout

    truth = save_dataset(data, tmp_path / "truth.nc")
    app(["score", "--forecast", "f.zarr", "--truth", str(truth), "--out", "m.csv"], standalone_mode=False)
    scores = pd.read_csv(tmp_path / "m.csv").query("region == 'global' and level == 500 and lead_hours == 24")
    mean = xr.load_dataset(tmp_path / "f.zarr")[Z][0, -1, :, 0].mean("realization").values
    areas = np.diff(np.sin(np.deg2rad([-90, *range(-75, 76, 30), 90])))
    rmse = np.sqrt(np.average(((mean - data[Z].values[7, 0]) ** 2).mean(1), weights=areas))
    assert scores.set_index("metric")["value"]["rmse"] == pytest.approx(rmse, rel=1e-4)


@pytest.mark.slow
def test_a_terminated_command_leaves_no_output(tmp_path):
    source = save_dataset(make_weather(), tmp_path / "in.nc")
    run = write_model(tmp_path / "run", head_scale=0)
    arguments = ["forecast", "--model", run, "--input", source, "--lead", "3000d", "--out", "new/f.zarr"]
    process = subprocess.Popen([sys.executable, "-m", "otter", *arguments], cwd=tmp_path)
    try:
        while process.poll() is None and not any(tmp_path.glob("new/.*/f.zarr")):
            time.sleep(0.05)
        process.terminate()
        assert process.wait(60) == 143
    finally:
        process.kill()
    assert not any((tmp_path / "new").iterdir())


@pytest.mark.parametrize("lead", ["36h", "1.5d", "1d12h", " 36 Hours", "1 day 12 h", timedelta(hours=36)])
def test_lead_formats_are_parsed(lead):
    assert count_lead_steps(lead, 6) == count_lead_steps(np.timedelta64(36, "h"), 6) == 6


@pytest.mark.parametrize(
    "start",
    [
        "2020-01-02T06",
        "2020-01-02 06:00 UTC",
        "2020-01-02T06:00:00Z",
        "2020-01-02T08:00+02:00",
        "2020010206",
        np.datetime64("2020-01-02T06", "ns"),
        pd.Timestamp("2020-01-02 06:00"),
        make_weather(6)["time"][-1],
        datetime(2020, 1, 2, 6, tzinfo=UTC).astimezone(timezone(timedelta(hours=-8))),
    ],
)
def test_start_formats_are_parsed(start):
    assert parse_start_time(start) == np.datetime64("2020-01-02T06")


@pytest.mark.slow
def test_the_forecast_benchmark_matches_its_eager_baseline(monkeypatch):
    def time_in_process(module, *arguments, environment):
        start_time, arguments = time.perf_counter(), list(map(str, arguments))
        if module == "otter":
            app(arguments, standalone_mode=False)
        else:
            monkeypatch.setattr(sys, "argv", [module, *arguments])
            runpy.run_path(command.__file__, run_name="__main__")
        return time.perf_counter() - start_time, 1.0

    seconds, memory_gib = command.time_module("platform")
    assert seconds > 0 and 0.001 < memory_gib < 0.1
    monkeypatch.setattr(command, "time_module", time_in_process)
    record = command.measure_command(torch.device("cpu"), "demo", ("64x33", "32x17"))
    assert min(record["seconds"], record["plain_seconds"], record["parameters"]) > 0
    assert record["largest_difference_in_std"] < 1e-2
    assert record["host_memory_gib"] == 1.0
    assert record["one_step_seconds"] + 2 * record["step_seconds"] == pytest.approx(record["seconds"])
