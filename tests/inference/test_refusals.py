import re
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import xarray as xr

import otter
from otter.inference.model import Model
from otter.weights.checkpoint import Checkpoint
from tests import tiny
from tests.data.samples import save_dataset
from tests.inference.models import LEAD, MSL, T2M, Q, Z, make_weather, write_model


def raises_error(text):
    return pytest.raises(otter.OtterError, match=re.escape(text))


def make_corrupt_weather(value, index=(3, 2, 2)):
    data = make_weather(4)
    data[T2M][index] = value
    return data


@pytest.mark.parametrize(
    ("data", "options", "text"),
    [
        (make_weather().drop_vars([T2M, Q]), {}, f"missing {Q} at 850 hPa; {T2M}, which the model needs"),
        (make_weather().sel(level=[500]), {}, f"missing {Z}, {Q} at 850 hPa"),
        (make_weather(3), {}, "2019-12-31 18:00: every field is missing"),
        (make_weather(5).drop_isel(time=2), {}, "2020-01-01 12:00: every field is missing"),
        ([make_weather().drop_vars(MSL), make_weather()[MSL][1:]], {}, f"2020-01-01 00:00: {MSL} is missing"),
        (make_weather(), {"start": "2021-01-01"}, "Its latest complete history ends at 2020-01-01 18:00"),
        (
            make_corrupt_weather(np.nan),
            {},
            f"2020-01-01 18:00: {T2M} has NaN or a fill value at 1 of 84 points",
        ),
        (make_corrupt_weather(9.97e36), {}, "has NaN or a fill value at 1 of 84 points"),
        (make_corrupt_weather(-999), {}, "outside the plausible"),
        (make_corrupt_weather(np.nan, 1), {}, f"2020-01-01 06:00: {T2M} holds only NaN"),
        (make_weather().isel(latitude=slice(2, 5)), {}, "is regional"),
        (make_weather().expand_dims(number=[0, 1]), {}, "holds 2 ensemble members"),
        ([], {}, "Name an input"),
        (np.zeros((1, 2)), {}, "not a ndarray"),
        ("nowhere.nc", {}, "There is no file at 'nowhere.nc'"),
        (make_weather(), {"members": 5}, "is deterministic, so it gives one member"),
        (make_weather(), {"members": 0}, "from 1 to 1000"),
        (make_weather(), {"lead": "10"}, "with its unit"),
        (make_weather(), {"lead": "-6h"}, "with its unit"),
        (make_weather(), {"lead": "0h"}, "between 6h and 3660d"),
        (make_weather(), {"lead": "99999999d"}, "between 6h and 3660d"),
        (make_weather(), {"lead": "20h"}, "Try the lead 24h"),
        (make_weather(), {"start": "yesterday"}, "as in 2026-01-31T18:00"),
        (make_weather(), {"seed": -1}, "seed must be an integer"),
        (make_weather(), {"variables": "tp"}, f"no variable 'tp'. It has {Z}"),
        (make_weather(), {"levels": 700}, "no level '700' for these variables. It has 500, 850 hPa"),
        (make_weather(), {"variables": ["z", "q"], "levels": 500}, f"no {Q} at 500 hPa"),
        (make_weather(), {"out": "forecast.grib"}, "must end in .nc or .zarr"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_invalid_requests_are_rejected_before_the_network_is_built(run, tmp_path, data, options, text):
    opened = Model.open([run])
    with raises_error(text):
        otter.forecast(opened, data, **{"out": tmp_path / "new" / "out.nc"} | options)
    assert "ensemble" not in vars(opened)
    assert not any(tmp_path.iterdir())


def test_an_invalid_value_in_the_latest_frame_is_an_error_and_the_input_is_unchanged(loaded):
    data = make_weather(9)
    data[T2M][8, 0, 0] = 1e36
    with raises_error("Cannot start at 2020-01-03 00:00"):
        otter.forecast(loaded, data, "6h")
    assert data[T2M][8, 0, 0] == np.float32(1e36)


def test_a_forecast_too_large_for_the_disk_or_the_memory_is_rejected(tmp_path):
    large = write_model(tmp_path / "run", crps=True, grid="240x121")
    with raises_error("GB free"):
        otter.forecast(large, [], "3660d", members=100, out=tmp_path / "out.zarr")
    with raises_error("more than the free memory"):
        otter.forecast(large, [], "3660d", members=100)


@pytest.mark.parametrize("name", ["out.nc", "out.zarr"])
def test_an_output_is_replaced_only_with_overwrite_and_only_by_a_complete_one(run, tmp_path, name):
    out = tmp_path / name
    otter.forecast(run, make_weather(), "6h", out=out).close()
    with raises_error("exists. Choose another name"):
        otter.forecast(run, make_weather(), "12h", out=out)
    with raises_error("diverged"):
        otter.forecast(
            write_model(tmp_path / "unstable", head_scale=1e12),
            make_weather(),
            "10d",
            out=out,
            overwrite=True,
        )
    with raises_error("is also an input"):
        otter.forecast(run, out, "12h", out=out, overwrite=True)
    assert xr.load_dataset(out).sizes[LEAD] == 1
    assert {path.name for path in tmp_path.iterdir()} == {name, "unstable"}
    assert otter.forecast(run, make_weather(), "12h", out=out, overwrite=True).sizes[LEAD] == 2


def test_a_directory_that_is_not_a_zarr_store_is_never_replaced(run, tmp_path):
    save_dataset(make_weather(), tmp_path / "mine.zarr" / "thesis.nc")
    with raises_error("is not a .zarr output"):
        otter.forecast(run, make_weather(), "6h", out=tmp_path / "mine.zarr", overwrite=True)


def test_an_implausible_forecast_logs_one_warning(tmp_path, caplog):
    otter.forecast(write_model(tmp_path, head_scale=30), make_weather(), "12h")
    assert caplog.text.count("leaves its plausible range") == 1


def test_corrupt_checkpoints_are_rejected(run, tmp_path):
    checkpoint, weights = Checkpoint.load(run), (run / "weights.safetensors").read_bytes()
    for content in (b"", weights[:-100], b"<html>Not found</html>"):
        (tmp_path / "weights.safetensors").write_bytes(content)
        with raises_error("is corrupt"):
            otter.load(tmp_path)
    for bias, text in ((torch.zeros(2), "do not fit"), (torch.full([5], torch.nan), "holds NaN")):
        replace(checkpoint, weights=checkpoint.weights | {"head.bias": bias}).save(tmp_path)
        with raises_error(text):
            otter.load(tmp_path)
    with raises_error("A model is the directory of a finished run"):
        otter.load(tmp_path / "absent")


def test_incompatible_runs_are_rejected(run, crps, tmp_path):
    with raises_error("differ in channels, grid"):
        otter.load(run, write_model(tmp_path / "finer", grid="16x9"))
    with raises_error("are one run"):
        otter.load(run, shutil.copytree(run, tmp_path / "copy"))
    with raises_error("request a multiple of 2"):
        otter.forecast([crps, write_model(tmp_path / "crps", 1, crps=True)], make_weather(), members=5)
    with raises_error("is deterministic"):
        otter.forecast([crps, run], make_weather(), members=4)
    with raises_error("There is no device 'tpu'"):
        otter.load(run, device="tpu")


def test_a_model_of_non_weather_fields_is_rejected(tmp_path):
    settings = tiny.create_settings()
    other = tiny.create_forecaster(settings)
    static = np.ones((1, *other.task.shape), np.float32)
    Checkpoint(settings, other.task, other.statistics, static, other.network.state_dict(), {}).save(tmp_path)
    with raises_error("forecasting needs a weather model"):
        otter.load(tmp_path)


@pytest.mark.slow
def test_the_command_reports_a_full_quota_without_a_traceback_or_partial_output(run, tmp_path):
    arguments = [
        "forecast",
        "--model",
        run,
        "--input",
        save_dataset(make_weather(), tmp_path / "in.nc"),
        "--out",
        "f.nc",
    ]
    limited = ["bash", "-c", 'ulimit -f 40 && exec "$@"', "-", sys.executable, "-m", "otter", *arguments]
    process = subprocess.run(limited, cwd=tmp_path, capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (1, ""), process.stderr
    assert re.fullmatch(r"Error: .*quota full\?", process.stderr.splitlines()[-1]), process.stderr
    assert "Traceback" not in process.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["in.nc"]
