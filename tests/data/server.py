"""A loopback HTTP server with fault injection, and zarr stores in WeatherBench 2's layout."""

import json
import threading
from collections import Counter
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import numpy as np
import zarr

from otter.config.variables import VARIABLES
from otter.data.io.grid import Grid

LEVELS = [50, 100, 150, 200, 250, 300, 400, 500, 600, 700, 850, 925, 1000]
PAPER = [variable for variable in VARIABLES.values() if variable.in_paper]


class Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        self.server.queries.add(urlsplit(self.path).query)
        # Cloud Storage's URL of an object, for gs:// through STORAGE_EMULATOR_HOST.
        self.path = unquote(urlsplit(self.path).path).replace("/download/storage/v1/b/bucket/o/", "/")
        self.server.requests[self.path] += 1
        self.server.credentials += self.headers.get_all("Authorization", [])
        fault = self.server.fault(self.path, self.server.requests[self.path])
        if fault is None:
            super().do_GET()
        elif isinstance(fault, int):
            self.send_error(fault)
        elif fault != "disconnect":
            self.send_response(200)
            self.send_header("Content-Length", "5000" if fault == "truncate" else "20")
            self.end_headers()
            self.wfile.write(b"<html>Sorry.</html>\n")

    def log_message(self, *_):
        pass


@contextmanager
def run_server(server):
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.002,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


def serve_directory(directory, fault=lambda path, attempt: None):
    """Serve `directory`. `fault(path, attempt)` returns the fault to inject, or None.

    It is a status, "disconnect", "truncate" (in mid-body) or "error page" (with status 200).
    """
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=directory))
    server.fault, server.requests, server.credentials = fault, Counter(), []
    server.queries = set()
    server.handle_error = lambda *_: None  # ignore the broken connections of killed clients
    return run_server(server)


def compute_field_value(variable, level, frame, latitude, longitude):
    """Return a plausible value, distinct per channel and frame, and smooth enough to equal its cell mean."""
    low, high = variable.get_bounds(level)
    wave = np.sin(np.deg2rad(latitude)) + 0.5 * np.cos(np.deg2rad(longitude))
    return (low + high) / 2 + (high - low) / 20 * (
        wave + (level or 0) / 1000 + 0.3 * (frame % 2) + frame / 500
    )


def write_weatherbench2_store(shared, path, grid_name, frames, chunk, pressure_levels=LEVELS):
    """Write the real metadata, resized, from 2019-12-29. At 0.25 degrees, latitude is first and descends."""
    metadata = json.loads((shared / "data/files/wb2_64x32.zmetadata.json").read_text())["metadata"]
    grid, native = Grid.from_name(grid_name), grid_name == "1440x721"
    labels = {
        "time": (np.datetime64("2019-12-29T00") - np.datetime64("1959-01-01T00")).astype(int)
        + 6 * np.arange(frames),
        "level": np.array(pressure_levels),
        "latitude": np.array(grid.latitude[:: -1 if native else 1]),
        "longitude": np.array(grid.longitude),
    }
    for name in [key.removesuffix("/.zarray") for key in metadata if key.endswith("/.zarray")]:
        array, dims = metadata[f"{name}/.zarray"], metadata[f"{name}/.zattrs"]["_ARRAY_DIMENSIONS"]
        if native and len(dims) > 1:
            dims[-2:] = ["latitude", "longitude"]
        if native and name in ("latitude", "longitude"):
            array["dtype"] = "<f4"
        array["shape"] = [len(labels[dim]) for dim in dims]
        array["chunks"] = [chunk if dim == "time" and name != "time" else len(labels[dim]) for dim in dims]
    for key, content in {
        **metadata,
        ".zmetadata": {"metadata": metadata, "zarr_consolidated_format": 1},
    }.items():
        (path / key).parent.mkdir(parents=True, exist_ok=True)
        (path / key).write_text(json.dumps(content))
    group = zarr.open_group(path, mode="r+", use_consolidated=False)
    for name, values in labels.items():
        group[name][:] = values
    latitude, longitude = labels["latitude"].astype(np.float32), labels["longitude"].astype(np.float32)
    # At 0.25 degrees only the first variable varies with longitude: the others compress to nothing.
    for variable in PAPER:
        east = longitude[:1] * 0 if native and variable.name != "2m_temperature" else longitude
        plane = (latitude[:, None], east) if native else (latitude, east[:, None])
        array = group[variable.name]
        if variable.kind == "static":
            array[:] = np.broadcast_to(compute_field_value(variable, None, 0, *plane), array.shape)
            continue
        levels = pressure_levels if variable.kind == "upper" else [None]
        for first in range(0, frames, chunk):
            indices = range(first, min(frames, first + chunk))
            block = np.array(
                [[compute_field_value(variable, level, n, *plane) for level in levels] for n in indices],
                np.float32,
            )
            block = block if variable.kind == "upper" else block[:, 0]
            array[first : indices.stop] = np.broadcast_to(block, (len(indices), *array.shape[1:]))
