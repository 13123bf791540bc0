import pytest
import xarray as xr

from otter.data.io.writer import create_arrays, create_placeholder
from otter.runtime.errors import OtterError

COORDS = xr.Dataset(coords={"x": [0, 1]})
VARIABLES = {"field": create_placeholder(COORDS, ["x"], {})}


def test_only_the_netcdf_librarys_errors_are_reported_as_write_failures(tmp_path):
    with (
        pytest.raises(OtterError, match=r"Cannot write a\.nc"),
        create_arrays(tmp_path / "a.nc", COORDS, VARIABLES, {}) as arrays,
    ):
        arrays["field"].group().createDimension("x", 2)  # the name is in use
    with pytest.raises(RuntimeError, match="NetCDF"), create_arrays(tmp_path / "b.nc", COORDS, VARIABLES, {}):
        raise RuntimeError("NetCDF: raised by the caller")
