"""The known variables: their WeatherBench 2 names, aliases, units and plausible ranges."""

import math
from dataclasses import dataclass
from typing import Literal

from otter.config.units import GRAVITY as GRAVITY
from otter.config.units import IDENTITY, find_factors, is_unspecified

# Relative humidity reaches this somewhere in the troposphere if it is in percent, and never as a fraction.
MIN_HUMIDITY_PEAK = 2


@dataclass(frozen=True)
class Variable:
    name: str
    kind: Literal["upper", "surface", "static"]
    units: str
    low: float
    high: float
    aliases: str  # lower case, as in GRIB, CDS, NCEP, MERRA-2, CMIP and earth2studio files
    in_paper: bool = True
    masked: bool = False  # NaN over land, which training does not support

    def get_bounds(self, level: int | None) -> tuple[float, float]:
        """Return a range that contains any real value, but excludes fill values and wrong units."""
        if self.name == "geopotential" and level:
            height = 7000 * math.log(1013.25 / level)  # m, in an isothermal atmosphere
            return GRAVITY * (0.8 * height - 1500), GRAVITY * (1.2 * height + 1500)
        return self.low, self.high

    def get_min_peak(self, level: int | None) -> float:
        """Return a value that the maximum of a real field reaches, for units that the bounds cannot tell."""
        is_humidity = self.name == "relative_humidity" and (level or 0) >= 200
        return MIN_HUMIDITY_PEAK if is_humidity else self.get_bounds(level)[0]


# Channels follow this order, whatever the order of a file or a config.
_TABLE = (
    Variable("geopotential", "upper", "m**2 s**-2", -2e4, 6e5, "z gh hgt zg geopotential_height"),
    Variable("temperature", "upper", "K", 130, 360, "t ta air tmp air_temperature"),
    Variable("specific_humidity", "upper", "kg kg**-1", -0.002, 0.06, "q hus shum qv spfh"),
    Variable("vertical_velocity", "upper", "Pa s**-1", -90, 90, "w wap omega vvel"),
    Variable("u_component_of_wind", "upper", "m s**-1", -250, 250, "u ua uwnd ugrd eastward_wind x_wind"),
    Variable("v_component_of_wind", "upper", "m s**-1", -250, 250, "v va vwnd vgrd northward_wind y_wind"),
    Variable("relative_humidity", "upper", "%", -20, 200, "r hur rhum rh", False),
    Variable("vorticity", "upper", "s**-1", -0.02, 0.02, "vo", False),
    Variable("divergence", "upper", "s**-1", -0.02, 0.02, "d", False),
    Variable("2m_temperature", "surface", "K", 160, 345, "t2m 2t tas"),
    Variable("mean_sea_level_pressure", "surface", "Pa", 85000, 112000, "msl prmsl psl slp mslp"),
    Variable("10m_u_component_of_wind", "surface", "m s**-1", -95, 95, "u10 10u uas u10m"),
    Variable("10m_v_component_of_wind", "surface", "m s**-1", -95, 95, "v10 10v vas v10m"),
    Variable("surface_pressure", "surface", "Pa", 30000, 115000, "sp ps", False),
    Variable("2m_dewpoint_temperature", "surface", "K", 140, 320, "d2m 2d t2mdew", False),
    Variable("total_column_water_vapour", "surface", "kg m**-2", -1, 150, "tcwv prw tqv pr_wtr pwat", False),
    Variable("sea_surface_temperature", "surface", "K", 260, 320, "sst sstk", False, True),
    Variable("sea_ice_cover", "surface", "(0 - 1)", -0.01, 1.01, "siconc ci sic", False, True),
    Variable("land_sea_mask", "static", "(0 - 1)", -0.01, 1.01, "lsm land frland"),
    Variable("geopotential_at_surface", "static", "m**2 s**-2", -9000, 9e4, "orog orography phis"),
    Variable("angle_of_sub_gridscale_orography", "static", "radians", -3.2, 3.2, "anor"),
    Variable("anisotropy_of_sub_gridscale_orography", "static", "~", -0.01, 1.01, "isor"),
    Variable("slope_of_sub_gridscale_orography", "static", "~", -0.01, 2, "slor"),
    Variable("standard_deviation_of_orography", "static", "m", -1, 3000, "sdor", False),
)
VARIABLES = {variable.name: variable for variable in _TABLE}
_BY_ALIAS = {alias: variable for variable in _TABLE for alias in (variable.name, *variable.aliases.split())}
# CF's standard names, and those of wgrib2.
_BY_ALIAS |= {
    alias: VARIABLES[name]
    for name, aliases in {
        "vertical_velocity": "lagrangian_tendency_of_air_pressure",
        "2m_temperature": "tmp_2maboveground",
        "mean_sea_level_pressure": "air_pressure_at_mean_sea_level air_pressure_at_sea_level "
        "sea_level_pressure prmsl_meansealevel",
        "10m_u_component_of_wind": "ugrd_10maboveground",
        "10m_v_component_of_wind": "vgrd_10maboveground",
        "surface_pressure": "surface_air_pressure pres_surface",
        "land_sea_mask": "land_binary_mask",
        "geopotential_at_surface": "surface_geopotential surface_altitude",
    }.items()
    for alias in aliases.split()
}
_HEIGHTS = {"gh", "h", "hgt", "zg", "geopotential_height", "orog", "orography", "surface_altitude"}


def find_variable(name: str) -> Variable | None:
    return _BY_ALIAS.get(name.lower())


def create_unknown_variable(name: str, units: str) -> Variable:
    """Return a variable with no effective bounds, which can only be scored against one of the same name."""
    return Variable(name, "upper", units, -1e15, 1e15, "", False)


def find_unit_conversion(target: str, source: str, name: str = "") -> tuple[float, float] | None:
    """Return (scale, offset) from the unit `source` to the unit `target`, or None if they are incompatible.

    A field without a unit is assumed to have the default one for its `name`; the range check detects errors.
    """
    if is_unspecified(source):
        return (GRAVITY, 0) if name.lower() in _HEIGHTS else IDENTITY
    return find_factors(target, source)
