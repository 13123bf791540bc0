"""Downloads, against a loopback server only."""

import subprocess
import sys
import threading
import zlib
from pathlib import Path

import numpy as np
import pytest

import otter
from otter.config.variables import VARIABLES
from otter.data.io import reader, remote
from otter.reporting.rivals import collect_rivals
from otter.runtime.errors import OtterError
from tests.data.samples import (
    T2M,
    create_weather,
    plan_dataset,
    prepare_dataset,
    run_regrid,
    save_dataset,
    stack_channels,
)
from tests.data.server import compute_field_value, serve_directory, write_weatherbench2_store
from tests.inference import models

LEVELS, FRACTIONS = [500, 850], [0.5, 0.25, 0.25]


@pytest.fixture(autouse=True)
def shorten_backoff_and_disable_proxy(monkeypatch):
    monkeypatch.setattr(remote, "FIRST_WAIT_SECONDS", 0.001)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def assert_matches_source(dataset, first_frame, shape, tolerance, is_native=False):
    """Assert that `dataset` has `shape` (frames, channels), and the values of the server's store."""
    assert (len(dataset.times), len(dataset.task.channels), len(dataset.static)) == (*shape, 5)
    assert dataset.timeline.valid_frames.all()
    latitude, longitude = np.array(dataset.task.latitude)[:, None], np.array(dataset.task.longitude)
    for frame in range(shape[0]):
        for channel, field in zip(dataset.task.channels, dataset.read(frame, 1)[0]):
            east = 0 if is_native and channel.variable != T2M else longitude
            variable = VARIABLES[channel.variable]
            expected = compute_field_value(variable, channel.level, first_frame + frame, latitude, east)
            assert np.abs(field - expected).max() < tolerance * np.ptp(expected), channel


def fail_intermittently(path, attempt):
    """Fail the first request for about one path in three, with a fault that depends on `path`."""
    faults = [503, "truncate", "disconnect", *[None] * 6]
    return faults[zlib.crc32(path.encode()) % len(faults)] if attempt == 1 else None


def test_small_survives_network_faults_and_a_new_split_reuses_the_frames(shared, tmp_path, caplog):
    caplog.set_level("INFO", "otter")
    write_weatherbench2_store(shared, tmp_path / "era5.zarr", "64x32", 30, 20)
    with serve_directory(tmp_path, fail_intermittently) as server:
        sources = {"ready": f"{server.url}/era5.zarr"}
        settings = {"sources": sources, "period": ["2019-12-30", 2020], "split": None}
        dataset, _ = prepare_dataset(tmp_path, None, "small", **settings)
    assert "Attempt 1 of 8 failed" in caplog.text
    assert_matches_source(dataset, 4, (26, 82), 1e-5)
    _, first = plan_dataset(tmp_path, None, "small", **settings)
    _, second = plan_dataset(tmp_path, None, "small", **settings, fractions=FRACTIONS, slices=3)
    assert second.frames == first.frames and second.key != first.key


@pytest.mark.slow
def test_a_download_resumes_after_sigkill(shared, tmp_path, monkeypatch):
    write_weatherbench2_store(shared, tmp_path / "era5.zarr", "64x32", 32, 8, LEVELS)
    has_block, killed = threading.Event(), threading.Event()

    def stall_after_first_block(path, attempt):
        if not killed.is_set() and list(tmp_path.glob("store/*/frames/*/blocks/[!.]*.npz")):
            has_block.set()
            killed.wait(120)
            return "disconnect"
        return fail_intermittently(path, attempt) if killed.is_set() else None

    with serve_directory(tmp_path, stall_after_first_block) as server:
        settings = {"sources": {"ready": f"{server.url}/era5.zarr"}, "levels": LEVELS, "split": None}
        settings |= {"period": ["2019-12-29T12:00", "2020-01-04"], "fractions": FRACTIONS}
        script = (
            "import pathlib; from otter.data.io import reader; from tests.data import samples\n"
            "reader.BLOCK_BYTES = 1\n"  # one chunk per block
            f"samples.prepare_dataset(pathlib.Path({str(tmp_path)!r}), None, 'small', slices=1, **{settings})"
        )
        with subprocess.Popen([sys.executable, "-c", script], cwd=Path(__file__).parents[3]) as process:
            try:
                while not has_block.wait(0.05):
                    assert process.poll() is None
            finally:
                process.kill()
                killed.set()
        assert not list(tmp_path.glob("store/*/data/*/dataset.json"))
        server.requests.clear()
        monkeypatch.setattr(reader, "BLOCK_BYTES", 1)
        dataset, _ = prepare_dataset(tmp_path, None, "small", slices=2, **settings)
    chunks = {path.rpartition("/")[2] for path in server.requests if "/temperature/" in path}
    assert chunks == {"1.0.0.0", "2.0.0.0", "3.0.0.0"}
    assert_matches_source(dataset, 2, (26, 16), 1e-5)


@pytest.mark.slow
def test_paper_is_regridded_from_the_native_grid(shared, tmp_path):
    write_weatherbench2_store(shared, tmp_path / "era5.zarr", "1440x721", 6, 1, LEVELS)
    split = {"train": ["2019-12-29T00:00", "2019-12-29T06:00"], "test": "2019-12-30"}
    split["validation"] = ["2019-12-29T12:00", "2019-12-29"]
    with serve_directory(tmp_path, fail_intermittently) as server:
        settings = {"sources": {"native": f"{server.url}/era5.zarr"}, "source": "native", "levels": LEVELS}
        dataset, _ = prepare_dataset(tmp_path, None, "paper", period=2019, split=split, slices=2, **settings)
    assert_matches_source(dataset, 0, (6, 16), 1e-4, is_native=True)
    stored_bytes = sum(file.stat().st_size for file in tmp_path.glob("store/*/frames/**/*") if file.is_file())
    # The static fields are stored in the index too.
    assert stored_bytes < 1.05 * (dataset.read(0, 6).nbytes + 2 * dataset.static.nbytes)


@pytest.mark.parametrize("fault", [503, "truncate", "disconnect", "error page"])
@pytest.mark.parametrize("name", ["a.zarr", "a.nc"])
def test_reads_are_retried_up_to_the_limit(tmp_path, name, fault):
    save_dataset(create_weather(), tmp_path / "site" / name)
    target = "/a.nc" if name == "a.nc" else f"/a.zarr/{T2M}/0.0.0"
    with serve_directory(tmp_path / "site", lambda path, _: fault if path == target else None) as server:
        with pytest.raises(OtterError, match=r"Cannot read http.*attempts: 3"):
            prepare_dataset(tmp_path, f"{server.url}/{name}", read_attempts=3)
        assert not list(tmp_path.glob("store/*/frames/**/[!.]*.n[cp]*"))
        server.requests.clear()
        server.fault = lambda path, attempt: fault if path == target and attempt < 3 else None
        dataset, _ = prepare_dataset(tmp_path, f"{server.url}/{name}", read_attempts=3)
    assert np.array_equal(dataset.read(0, 60), stack_channels(create_weather()))
    assert not list(tmp_path.glob("store/*/frames/*/downloads"))


def test_every_request_may_fail_twice(tmp_path):
    create_weather().to_zarr(tmp_path / "a.zarr", zarr_format=2, encoding={T2M: {"chunks": (2, 7, 12)}})
    with serve_directory(tmp_path, lambda _, attempt: [None, 503, "error page"][attempt % 3]) as server:
        dataset, _ = prepare_dataset(tmp_path, f"{server.url}/a.zarr", read_attempts=3)
    assert np.array_equal(dataset.read(0, 60), stack_channels(create_weather()))


@pytest.mark.parametrize("pattern", ["files", "files/", "files/*.nc"])
def test_a_directory_or_glob_is_expanded(tmp_path, pattern):
    for n in range(2):
        save_dataset(create_weather(2).isel(time=[n]), tmp_path / "files" / f"{n}.nc")
    with serve_directory(tmp_path) as server:
        assert np.array_equal(
            stack_channels(run_regrid(tmp_path, f"{server.url}/{pattern}")), stack_channels(create_weather(2))
        )


@pytest.mark.parametrize(("fault", "cause"), [(404, "There is no data at"), (403, r"attempts: 1\): 403")])
@pytest.mark.parametrize("name", ["a.zarr", "a.nc"])
def test_a_client_error_is_not_retried(tmp_path, name, fault, cause):
    with serve_directory(tmp_path, lambda *_: fault) as server, pytest.raises(OtterError, match=cause):
        prepare_dataset(tmp_path, f"{server.url}/{name}")


def test_a_source_that_changes_its_times_is_not_mixed_with_stored_frames(tmp_path):
    save_dataset(create_weather(), tmp_path / "a.nc")
    with serve_directory(tmp_path) as server:
        prepare_dataset(tmp_path, f"{server.url}/a.nc")
        save_dataset(create_weather(first="2020-01-02"), tmp_path / "a.nc")
        with pytest.raises(OtterError, match=r"dataset\.revision"):
            prepare_dataset(tmp_path, f"{server.url}/a.nc")


@pytest.mark.slow
def test_a_bucket_is_read_without_credentials(tmp_path, monkeypatch):
    save_dataset(create_weather(), tmp_path / "a.zarr")
    with serve_directory(tmp_path) as server:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
        monkeypatch.setenv("GCE_METADATA_HOST", server.url.removeprefix("http://"))
        dataset, _ = prepare_dataset(tmp_path, "gs://bucket/a.zarr", read_attempts=1)
    assert np.array_equal(dataset.read(0, 60), stack_channels(create_weather()))
    assert not server.credentials and all(path.startswith("/a.zarr/") for path in server.requests)


@pytest.mark.parametrize("name", ["a.zarr", "a.nc", "*.nc"])
def test_credentials_are_sent_and_never_stored_or_shown(tmp_path, caplog, capsys, name):
    caplog.set_level("INFO", "otter")
    save_dataset(create_weather(), tmp_path / "site" / name.replace("*", "a"))
    with serve_directory(tmp_path / "site") as server:
        url = f"{server.url.replace('//', '//me:hunter2@')}/{name}?token=hunter3"
        dataset, _ = prepare_dataset(tmp_path, url)
        assert set(server.credentials) == {"Basic bWU6aHVudGVyMg=="} and server.queries == {"token=hunter3"}
        for server.fault in (lambda *_: 403, lambda *_: 404, lambda *_: 503):
            with pytest.raises(OtterError, match=r"127\.0\.0\.1") as error:
                prepare_dataset(tmp_path / "again", url, read_attempts=2)
            assert "hunter" not in str(error.value)
    assert np.array_equal(dataset.read(0, 60), stack_channels(create_weather()))
    stored = b"".join(file.read_bytes() for file in tmp_path.glob("store/**/*") if file.is_file())
    assert b"hunter" not in stored and "hunter" not in "".join(capsys.readouterr()) + caplog.text
    assert "Attempt 1 of 2 failed" in caplog.text


def test_rivals_use_the_proxy_and_redact_credentials(tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "otter")
    rows = "metric,model,truth,variable,lead_hours,value\nrmse,hres,hres_t0,Z500,24,42.5\n"
    (tmp_path / "s.csv").write_text(rows)
    (tmp_path / "bad.csv").write_text(rows.replace("rmse", "rsme"))
    arguments = "240x121", 2020, {"Z500": "geopotential_500"}, tmp_path / "rivals.csv"
    with serve_directory(tmp_path, lambda *_: 500) as origin, serve_directory(tmp_path) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        site = origin.url.replace("//", "//me:hunter2@")
        collect_rivals(f"{site}/s.csv?token=hunter3", *arguments)
        for name in ("bad.csv", "absent.csv", "directory"):
            with pytest.raises(OtterError, match=name) as error:
                collect_rivals(f"{site}/{name}?token=hunter3", *arguments)
            assert "hunter" not in str(error.value)
    assert not origin.requests and "hunter" not in caplog.text
    assert (tmp_path / "rivals.csv").read_text().splitlines()[
        1
    ] == "rmse,hres,hres_t0,Z500,24.0,42.5,240x121,2020"


def test_a_forecast_names_its_input_without_credentials(tmp_path):
    save_dataset(models.make_weather(), tmp_path / "a.nc")
    with serve_directory(tmp_path) as server:
        url = f"{server.url.replace('//', '//me:hunter2@')}/a.nc?token=hunter3"
        assert (
            otter.forecast(models.write_model(tmp_path / "run"), url, "6h").attrs["inputs"]
            == f"{server.url}/a.nc"
        )
