"""Open a file or store by its content, whatever its name, or report why it cannot be read."""

import mmap
import os
import re
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from otter.data.io.files import NETCDF_MAGIC, is_url
from otter.runtime.errors import OtterError
from otter.runtime.files import redact_credentials

DEFAULT_ATTEMPTS = 8  # of each read from a URL, unless the config sets another count
_UNSUPPORTED_FORMATS = {
    b"PK\x03\x04": "is a ZIP archive. Unpack it, and name the files inside",
    b"\x1f\x8b": "is compressed with gzip. Unpack it first",
    b"BZh": "is compressed with bzip2. Unpack it first",
    b"<": "is a web page, probably the error page of a failed download. Download it again",
    b"version https://git-lfs": "is a Git LFS pointer. Run `git lfs pull`",
}


def is_grib(path: str) -> bool:
    """Return True for GRIB, False for netCDF and zarr, and raise an OtterError for any other format."""
    if is_url(path) or Path(path).is_dir():
        return False
    with Path(path).open("rb") as file:
        header = file.read(1024)
    if header.startswith(NETCDF_MAGIC):
        return False
    for magic, problem in _UNSUPPORTED_FORMATS.items():
        if header.lstrip().startswith(magic):
            raise OtterError(f"{path} {problem}.")
    if not re.search(b"GRIB...[\x01\x02]|^GRIB\0", header, re.DOTALL):  # a bulletin header may come first
        raise OtterError(f"{path} is {'not a netCDF or GRIB file' if header else 'empty'}.")
    return True


def open_lazy_dataset(path: str, attempts: int = DEFAULT_ATTEMPTS) -> xr.Dataset:
    """Open a netCDF file or zarr store. Times stay undecoded, so an invalid one affects no other field."""
    options: dict[str, Any] = {"decode_times": False, "decode_timedelta": False}
    lazy_options: dict[str, Any] = {"cache": False, "create_default_indexes": False}
    with warnings.catch_warnings(action="ignore"):  # about metadata that otter does not use
        if not is_url(path) and not Path(path).is_dir():
            _check_length(path)
            return xr.open_dataset(_isolate_file(path), engine="netcdf4", **options, **lazy_options)
        store: Any = path
        if is_url(path):
            from otter.data.io.remote import open_zarr_store

            store = open_zarr_store(path, attempts)
        try:
            stored = xr.open_dataset(store, engine="zarr", decode_cf=False, **lazy_options)
        except KeyError:
            raise OtterError(
                f"{redact_credentials(path)} is a zarr store that does not name its axes, like anemoi's "
                "training datasets. Name the files that it was made from, or write it with xarray."
            ) from None
        for variable in stored.variables.values():
            # Zarr's fill value is 0 by default, so a 0 is a value. `missing.py` finds unwritten parts.
            if np.array_equal(variable.attrs.get("_FillValue", np.nan), 0):
                del variable.attrs["_FillValue"]
        return xr.decode_cf(stored, **options)


def decode_values(dataset: xr.Dataset) -> xr.Dataset:
    """Return a user's `dataset` with its values unpacked and masked, if it was opened without that."""
    keys = {"scale_factor", "add_offset", "_FillValue", "missing_value"}
    arrays = dataset.data_vars.variables.values()
    if not any(keys & array.attrs.keys() - array.encoding.keys() for array in arrays):
        return dataset
    return xr.decode_cf(dataset, decode_times=False, decode_timedelta=False)


def _isolate_file(path: str) -> str | memoryview:
    """Return `path`, or a memory map of it if this process has the file open already.

    HDF5 shares its cache among the handles of one inode, so it would return a replaced file's old content.
    """
    status, descriptors = Path(path).stat(), []
    with suppress(OSError):  # Windows has no such directory, and does not replace open files
        descriptors = os.listdir("/dev/fd")  # noqa: PTH208
    for descriptor in map(int, descriptors):
        with suppress(OSError):  # the descriptor was closed meanwhile
            if os.path.samestat(status, os.fstat(descriptor)):
                with Path(path).open("rb") as file:
                    if file.read(4) == NETCDF_MAGIC[-1]:
                        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    return path


def _check_length(path: str) -> None:
    """Reject a truncated classic file: the netCDF library reads zeros past its end, but mmap fails."""
    with Path(path).open("rb") as file:
        is_classic = file.read(4) in NETCDF_MAGIC[:2]
    if is_classic:
        from scipy.io import netcdf_file

        try:
            netcdf_file(path, mmap=True).close()
        except (ValueError, TypeError, IndexError):
            raise OtterError(f"{path} is truncated. Download it again.") from None
