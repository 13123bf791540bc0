"""Find the user's files."""

import glob
import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from otter.runtime.errors import OtterError

logger = logging.getLogger(__name__)
SUFFIXES = {".nc", ".nc3", ".nc4", ".cdf", ".netcdf", ".grib", ".grib1", ".grib2", ".grb", ".grb1", ".grb2"}
NETCDF_MAGIC = (b"CDF\x01", b"CDF\x02", b"CDF\x05", b"\x89HDF")
ZARR_MARKERS = (".zmetadata", ".zgroup", "zarr.json")
FORECAST_MARKER = "Z: otter forecast"  # in the attribute `history`, after the time of writing
HEADER_BYTES = 2**16  # otter's attributes are within this many bytes of a netCDF file's start


def is_url(location: str) -> bool:
    return "://" in location and not location.startswith("file://")


def is_otter_forecast(attributes: Mapping[Any, Any], has_leads: bool) -> bool:
    """Return whether `otter forecast` or the workflow's export wrote a file with global `attributes`."""
    exported = has_leads and {"system", "key", "simulated"} <= attributes.keys()
    return exported or FORECAST_MARKER in str(attributes.get("history"))


def _is_otter_forecast(path: Path) -> bool:
    """Check `path` without a netCDF or zarr library, which imports slowly. The reader checks again."""
    with suppress(OSError, ValueError, AttributeError):  # the reader reports an unreadable file
        if path.is_dir():
            attributes = json.loads((path / ".zattrs").read_bytes())
            return is_otter_forecast(attributes, (path / "prediction_timedelta").exists())
        with path.open("rb") as file:
            return FORECAST_MARKER.encode() in file.read(HEADER_BYTES)
    return False


def find_training_files(location: str) -> list[Path]:
    """Return the files at `location` except otter's forecasts, so that writing one changes no key."""
    paths = list_files(location)
    forecasts = {path for path in paths if _is_otter_forecast(path)}
    names = ", ".join(map(str, sorted(forecasts)[:3]))
    names += f" and {len(forecasts) - 3} more" * (len(forecasts) > 3)
    if len(forecasts) == len(paths):
        raise OtterError(f"Otter's forecasts are never training data, and there is only {names}.")
    if forecasts:
        logger.warning("skipped %s: otter's forecasts are never training data.", names)
    return [path for path in paths if path not in forecasts]


def list_files(location: str) -> list[Path]:
    """Return the netCDF files, GRIB files and zarr stores at `location`: a file, directory or glob."""
    path = Path(location.removeprefix("file://")).expanduser()
    if path.is_file():
        return [path]
    matches = [str(path)] if path.exists() else sorted(glob.glob(str(path), recursive=True))  # noqa: PTH207
    if not matches:
        raise OtterError(f"There is no file at '{location}' (relative to {Path.cwd()}).")
    entries = list(dict.fromkeys(entry for match in matches for entry in _walk_directory(Path(match))))
    # If there is no data file, return ZIP archives, so that the reader asks to unpack them.
    paths = [entry for entry in entries if _is_data(entry)] or [e for e in entries if e.suffix == ".zip"]
    if not paths:
        raise OtterError(f"'{location}' holds no netCDF file, GRIB file or zarr store.")
    return paths


def is_zarr(path: Path) -> bool:
    return any((path / marker).exists() for marker in ZARR_MARKERS)


def _walk_directory(path: Path) -> Iterator[Path]:
    if not path.is_dir() or is_zarr(path):
        yield path
        return
    for child in sorted(path.iterdir()):
        # A workflow that runs in the data directory must not read its results as input.
        if not child.name.startswith(".") and not any(child.glob("*/store/frames")):
            yield from _walk_directory(child)


def _is_data(path: Path) -> bool:
    if path.is_dir() or path.suffix.lower() in SUFFIXES:
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        header = file.read(8)
    return header.startswith(NETCDF_MAGIC) or (
        header.startswith(b"GRIB") and header[7:] in (b"\x01", b"\x02")
    )
