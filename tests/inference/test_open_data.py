"""Open data from a loopback server with ECMWF's paths, index lines and GRIB 2 packing."""

import json
import re
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import eccodes
import numpy as np
import pandas as pd
import pytest

import otter
from otter.data.io import remote
from otter.inference.open_data import MIRRORS, build_run_url, parse_index
from tests.data.samples import STEP, write_grib
from tests.inference.models import (
    MSL,
    T2M,
    Z,
    compute_max_difference,
    make_grib_messages,
    make_weather,
    write_model,
)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, byte_range = self.server, self.headers.get("Range")
        server.requests[self.path, byte_range] += 1
        fault, body = (
            server.fault(self.path, server.requests[self.path, byte_range]),
            server.files.get(self.path),
        )
        if body is None or isinstance(fault, int):
            return self.send_error(fault if body else 404)
        if byte_range and fault != "no ranges":
            first, last = map(int, re.fullmatch(r"bytes=(\d+)-(\d+)", byte_range).groups())
            body = body[first : last + 1]
        body = {"page": b"<html>Sorry.</html>", "short": body[:-9]}.get(fault, body)
        self.send_response(206 if byte_range and fault != "no ranges" else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    def publish(self, stem, path):
        """Serve the GRIB file `path`, and an index built from its messages' keys."""
        lines = []
        with path.open("rb") as file:
            while handle := eccodes.codes_grib_new_from_file(file):
                keys = ("dataDate", "dataTime", "shortName", "typeOfLevel", "level", "offset", "totalLength")
                date, time, name, kind, level, offset, length = (eccodes.codes_get(handle, k) for k in keys)
                eccodes.codes_release(handle)
                line = {"domain": "g", "date": str(date), "time": f"{time:04d}", "expver": "0001"}
                line |= {"class": "od", "type": "fc", "stream": stem.split("-")[-2], "step": "0"}
                line |= (
                    {"levelist": str(level), "levtype": "pl"} if "isobaric" in kind else {"levtype": "sfc"}
                )
                lines.append(json.dumps(line | {"param": name, "_offset": int(offset), "_length": length}))
        self.files[f"{stem}.grib2"] = path.read_bytes()
        self.files[f"{stem}.index"] = "\n".join([*lines, ""]).encode()


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(remote, "FIRST_WAIT_SECONDS", 0.001)
    with Server(("127.0.0.1", 0), Handler) as server:
        server.files, server.requests, server.fault = {}, Counter(), lambda path, attempt: None
        server.url = f"http://127.0.0.1:{server.server_port}/forecasts"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def get_stem(time, stream="oper"):
    time = pd.Timestamp(time)
    return f"/forecasts/{time:%Y%m%d}/{time:%H}z/ifs/0p25/{stream}/{time:%Y%m%d%H%M%S}-0h-{stream}-fc"


def publish_runs(server, directory, data, streams=None):
    for index, time in enumerate(data["time"].values):
        fields = make_grib_messages(data.isel(time=index), height=True, packingType="grid_ccsds")
        values, surface = fields[-1]
        unused = [(values / 20, surface | {"shortName": name}) for name in ("z", "sp", "tcwv")]
        path = write_grib(directory / "run.grib2", *unused[:2], *fields, unused[2])
        server.publish(get_stem(time, streams[index] if streams else "oper"), path)
    return data


def make_recent_weather(frames):
    """Return `frames` frames up to the run of 6 to 12 h ago, since the next is never published yet."""
    now = pd.Timestamp.now("UTC").tz_localize(None).floor("6h").to_datetime64()
    return make_weather(frames, now - frames * STEP, "36x19")


@pytest.fixture
def forecast_live(loaded, server, tmp_path):
    def run_forecast(**options):
        locations = {"mirror": server.url, "cache": tmp_path / "cache"}
        return otter.forecast(loaded, "ecmwf-open-data", "1d", **locations | options)

    return run_forecast


def test_only_required_fields_are_fetched_and_then_cached(loaded, server, forecast_live, tmp_path):
    data = publish_runs(server, tmp_path, make_recent_weather(6))
    result = forecast_live()
    assert result["time"].values[0] == data["time"].values[-1]
    assert compute_max_difference(result, otter.forecast(loaded, data, "1d")) < 2e-3
    assert "CC BY 4.0" in result.attrs["acknowledgement"]
    ranges = [byte_range for path, byte_range in server.requests.elements() if path.endswith(".grib2")]
    assert len(ranges) == 4 * 5 and all(ranges)

    server.requests.clear()
    assert compute_max_difference(forecast_live(start=data["time"].values[-1]), result) == 0
    assert not server.requests
    forecast_live(start=data["time"].values[-2])
    assert {path.rpartition(".")[0] for path, _ in server.requests} == {get_stem(data["time"].values[1])}


@pytest.mark.parametrize(("frame", "suffix"), [(-1, "index"), (-1, "grib2"), (-3, "index")])
@pytest.mark.slow
def test_an_unpublished_run_is_skipped(server, forecast_live, tmp_path, frame, suffix):
    times = publish_runs(server, tmp_path, make_recent_weather(7))["time"].values
    del server.files[f"{get_stem(times[frame])}.{suffix}"]
    assert forecast_live()["time"].values[0] == times[frame - 1]
    with pytest.raises(
        otter.OtterError, match=f"run of {pd.Timestamp(times[frame]):%F %R} UTC is not published"
    ):
        forecast_live(start=times[-1])


def test_the_stream_is_selected_for_each_frame(loaded, server, forecast_live, tmp_path):
    data = publish_runs(server, tmp_path, make_weather(4, "2026-05-11T12"), ["oper", "scda", "oper", "oper"])
    assert (
        compute_max_difference(forecast_live(start="2026-05-12T06"), otter.forecast(loaded, data, "1d"))
        < 2e-3
    )


def test_run_urls_follow_ecmwfs_layout():
    assert build_run_url(MIRRORS["ecmwf"], np.datetime64("2025-03-01T06")) == (
        "https://data.ecmwf.int/forecasts/20250301/06z/ifs/0p25/scda/20250301060000-0h-scda-fc"
    )


@pytest.mark.parametrize("names", [("z", "gh"), ("gh", "z")])
def test_geopotential_takes_precedence_over_height_and_surface_geopotential_is_ignored(names):
    lines = [{"levtype": "pl", "levelist": "500", "param": name, "_length": len(name)} for name in names]
    lines += [
        {"levtype": "sfc", "param": "z", "_length": 3},
        {"levtype": "sol", "param": "sot", "_length": 4},
    ]
    assert parse_index("\n".join(json.dumps(line | {"_offset": 0}) for line in lines).encode()) == {
        (Z, 500): (0, 1)
    }


def test_real_ecmwf_messages_are_decoded(shared, server, tmp_path):
    """The real file's two analyses, under the dates of four runs."""
    real, fields = shared / "data/files/open_data_2t_msl.grib2", {}
    times = np.datetime64("2026-06-01T00") + STEP * np.arange(4)
    for time in map(pd.Timestamp, times):
        with real.open("rb") as file, (tmp_path / "run.grib2").open("wb") as out:
            for name in (T2M, MSL):
                handle = eccodes.codes_grib_new_from_file(file)
                eccodes.codes_set_key_vals(handle, f"dataDate={time:%Y%m%d},dataTime={100 * time.hour}")
                eccodes.codes_write(handle, out)
                fields[name] = np.roll(eccodes.codes_get_values(handle).reshape(451, 900)[::-1], 450, 1)
                eccodes.codes_release(handle)
        server.publish(get_stem(time), tmp_path / "run.grib2")
    persistence = write_model(tmp_path / "run", grid="180x91", channels=[(MSL, None)], head_scale=0)
    locations = {"mirror": server.url, "cache": tmp_path / "cache"}
    result = otter.forecast(persistence, "ecmwf-open-data", "6h", start=times[-1], **locations)
    # Means over 2 degrees lie near the points at their centres. A flip or a roll would miss by 1000 Pa.
    assert np.abs(result[MSL].values[0, 0] - fields[MSL][::5, ::5]).mean() < 30


@pytest.mark.parametrize("fault", [429, 503, "page", "short"])
@pytest.mark.slow
def test_a_transient_fault_is_retried_and_a_persistent_one_caches_nothing(
    loaded, server, forecast_live, tmp_path, fault
):
    data = publish_runs(server, tmp_path, make_recent_weather(4))
    server.fault = lambda path, attempt: fault if path.endswith(".grib2") else None
    with pytest.raises(otter.OtterError, match=r"Cannot read .*attempts: 6"):
        forecast_live()
    assert not any(tmp_path.glob("cache/*"))
    server.requests.clear()
    server.fault = lambda path, attempt: fault if attempt == 1 else None
    assert compute_max_difference(forecast_live(), otter.forecast(loaded, data, "1d")) < 2e-3


def test_invalid_requests_and_unsuitable_servers_are_rejected(loaded, server, forecast_live, tmp_path):
    with pytest.raises(otter.OtterError, match="no 4 consecutive runs"):
        forecast_live()
    with pytest.raises(otter.OtterError, match="aws and google keep older runs"):
        forecast_live(start="2024-06-01")
    with pytest.raises(otter.OtterError, match="none at 2024-06-01 03:00"):
        forecast_live(start="2024-06-01T03")
    with pytest.raises(otter.OtterError, match="no mirror 'azure'"):
        forecast_live(mirror="azure")
    with pytest.raises(otter.OtterError, match="cannot be mixed"):
        otter.forecast(loaded, ["ecmwf-open-data", make_weather()], mirror=server.url, cache=tmp_path)

    data = publish_runs(server, tmp_path, make_recent_weather(4))
    publish_runs(server, tmp_path, data.isel(time=[0]).sel(level=[850]))
    with pytest.raises(otter.OtterError, match=f"is missing {Z} at 500 hPa"):
        forecast_live()
    assert not any(path.endswith(".grib2") for path, _ in server.requests)

    publish_runs(server, tmp_path, data)
    server.fault = lambda path, attempt: "no ranges"
    with pytest.raises(otter.OtterError, match="support range requests"):
        forecast_live()
