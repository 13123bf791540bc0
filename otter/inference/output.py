"""A forecast's coordinates and arrays (memory, netCDF or zarr), in WeatherBench 2's and CF's names."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from otter.core.task import Channel, Task
from otter.data.io import writer
from otter.data.io.writer import LEAD, MEMBER, PLANE
from otter.inference.request import HOUR
from otter.runtime.files import write_atomically

STANDARD_NAMES = {
    "geopotential": "geopotential",
    "temperature": "air_temperature",
    "specific_humidity": "specific_humidity",
    "vertical_velocity": "lagrangian_tendency_of_air_pressure",
    "u_component_of_wind": "eastward_wind",
    "v_component_of_wind": "northward_wind",
    "relative_humidity": "relative_humidity",
    "vorticity": "atmosphere_relative_vorticity",
    "divergence": "divergence_of_wind",
    "2m_temperature": "air_temperature",
    "mean_sea_level_pressure": "air_pressure_at_mean_sea_level",
    "10m_u_component_of_wind": "eastward_wind",
    "10m_v_component_of_wind": "northward_wind",
    "surface_pressure": "surface_air_pressure",
    "2m_dewpoint_temperature": "dew_point_temperature",
    "total_column_water_vapour": "atmosphere_mass_content_of_water_vapor",
    "sea_surface_temperature": "sea_surface_temperature",
    "sea_ice_cover": "sea_ice_area_fraction",
}


def build_coordinates(
    task: Task, channels: Sequence[Channel], static: np.ndarray, starts: np.ndarray, steps: int, members: int
) -> xr.Dataset:
    def create_axis(dims: Any, values: Any, standard_name: str, **attributes: str) -> xr.Variable:
        metadata = {"standard_name": standard_name, "long_name": standard_name.replace("_", " ")}
        return xr.Variable(dims, values, metadata | attributes, {"_FillValue": None})

    times = starts.astype("M8[ns]")
    leads = (np.arange(1, steps + 1) * task.step_hours * HOUR).astype("m8[ns]")
    levels = np.array(sorted({channel.level for channel in channels if channel.level}), np.int32)
    latitude, longitude = list(task.latitude), list(task.longitude)
    axes = {
        "time": create_axis("time", times, "forecast_reference_time"),
        LEAD: create_axis(LEAD, leads, "forecast_period"),
        "valid_time": create_axis(("time", LEAD), times[:, None] + leads, "time"),
        "latitude": create_axis("latitude", latitude, "latitude", units="degrees_north", axis="Y"),
        "longitude": create_axis("longitude", longitude, "longitude", units="degrees_east", axis="X"),
    }
    for name in ("time", "valid_time"):
        axes[name].encoding |= {"units": "seconds since 1970-01-01", "calendar": "proleptic_gregorian"}
    axes[LEAD].encoding |= {"units": "hours", "dtype": "int32"}
    if members > 1:
        axes[MEMBER] = create_axis(MEMBER, np.arange(members, dtype=np.int32), "realization", units="1")
    if len(levels):
        axes["level"] = create_axis("level", levels, "air_pressure", units="hPa", positive="down", axis="Z")
    if "land_sea_mask" in task.statics:  # maps draw their coasts from it
        land = static[task.statics.index("land_sea_mask")]
        axes["land_sea_mask"] = create_axis(PLANE, land, "land_area_fraction", units="1")
    return xr.Dataset(coords=axes)


@dataclass(frozen=True)
class Output:
    coordinates: xr.Dataset
    channels: Sequence[Channel]

    def build_variables(self, **attributes: str) -> dict[str, xr.Variable]:
        """Return each variable's dimensions and attributes, with NaN values that take no memory."""
        variables = {}
        for name, channel in {channel.variable: channel for channel in self.channels}.items():
            axes = ("time", LEAD, MEMBER, *["level"] * bool(channel.level), *PLANE)
            metadata = {"standard_name": STANDARD_NAMES[name]} if name in STANDARD_NAMES else {}
            metadata |= {"long_name": name.replace("_", " "), "units": channel.units.replace("(0 - 1)", "1")}
            dims = [axis for axis in axes if axis in self.coordinates.dims]
            variables[name] = writer.create_placeholder(self.coordinates, dims, metadata | attributes)
        return variables

    @property
    def nbytes(self) -> int:
        return sum(variable.nbytes for variable in self.build_variables().values())

    def write_state(self, arrays: Mapping[str, Any], index: tuple[int, int], state: np.ndarray) -> None:
        """Write `state` (M, C, H, W) into `arrays` at `index`, which is (start, step)."""
        levels = self.coordinates["level"].values.tolist() if "level" in self.coordinates.coords else []
        for name, array in arrays.items():
            block = writer.select_variable(state, self.channels, name, levels)
            array[index] = block if MEMBER in self.coordinates.dims else block[0]

    def allocate_dataset(self) -> xr.Dataset:
        variables = self.build_variables()
        return self.coordinates.assign({name: x.copy(data=x.values.copy()) for name, x in variables.items()})

    @contextmanager
    def create_file(
        self, out: Path, overwrite: bool, build_final_attributes: Callable[[], dict[str, str]]
    ) -> Iterator[dict[str, Any]]:
        """Yield empty arrays to fill. The file is renamed to `out` when the block succeeds."""
        variables, chunks = self.build_variables(coordinates="valid_time"), {"time": 1, LEAD: 1, MEMBER: 1}
        with write_atomically(out) as temporary_path:
            with writer.create_arrays(temporary_path, self.coordinates, variables, chunks) as arrays:
                yield arrays
            if attributes := build_final_attributes():
                _update_attributes(temporary_path, attributes)
            writer.check_output_path(out, [out.suffix], overwrite)  # another job may have finished meanwhile


def _update_attributes(path: Path, attributes: dict[str, str]) -> None:
    if path.suffix == ".nc":
        import netCDF4

        with netCDF4.Dataset(path, "a") as file:
            file.setncatts(attributes)
    else:
        import zarr

        zarr.open_group(path, zarr_format=2, use_consolidated=False).attrs.update(attributes)
        zarr.consolidate_metadata(path, zarr_format=2)
