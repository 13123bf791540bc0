"""Units in the spellings of CF, ecCodes and pint."""

import subprocess
import sys

import pytest

from otter.config.variables import find_unit_conversion


@pytest.mark.parametrize(
    ("target", "sources", "scale", "offset"),
    [
        ("m s**-1", "meter / second;meters per second;m.s-1;ms-1;m s⁻¹;m s^{-1};Meters/Second;m sec-1", 1, 0),
        ("m s**-1", "km / hour;kilometer hr-1", 1 / 3.6, 0),
        ("m s**-1", "knot;kts", 1852 / 3600, 0),
        ("m s**-1", "cm s-1;0.01 m/s", 0.01, 0),
        ("m**2 s**-2", "meter ** 2 / second ** 2;joule / kilogram;meter2 second-2", 1, 0),
        ("m**2 s**-2", "gpdam;decameter", 98.0665, 0),
        ("m**2 s**-2", "geopotential metres;geopotential_meter", 9.80665, 0),
        ("Pa s**-1", "pascal / second", 1, 0),
        ("Pa s**-1", "hPa/day;mb day-1", 100 / 86400, 0),
        ("Pa", "N m-2;kilogram / meter / second ** 2", 1, 0),
        ("Pa", "bar", 1e5, 0),
        ("K", "degree_Celsius;°C;C", 1, 273.15),
        ("K", "degF;degrees_F;°F;degree_Fahrenheit;F", 5 / 9, 255.372222222),
        ("kg kg**-1", "gram / kilogram;1e-3", 1e-3, 0),
        ("kg kg**-1", "kilogram / kilogram;g/g", 1, 0),
        ("%", "1;dimensionless;fraction;(0 - 1)", 100, 0),
        ("s**-1", "1 / second;/s", 1, 0),
        ("s**-1", "10**-5 s-1;1e-5 s-1", 1e-5, 0),
        ("radians", "degrees", 0.0174532925199, 0),
        ("kg m**-2", "kilogram / meter ** 2", 1, 0),
        ("degC", "K", 1, -273.15),
    ],
)
def test_units_are_converted(target, sources, scale, offset):
    for source in sources.split(";"):
        assert find_unit_conversion(target, source) == pytest.approx((scale, offset), 1e-10), source


def test_equal_units_convert_exactly():
    assert find_unit_conversion("kg m**-2", "kilogram / meter ** 2") == (1, 0)


@pytest.mark.parametrize(
    ("target", "sources"),
    [
        ("Pa s**-1", "meter / second;m s-1"),
        ("kg kg**-1", "ppmv;mol/mol;%;degrees"),
        ("K", "K/day;K2;degrees;delta_degC / hour"),
        ("m s**-1", "s/m;m/(;furlongs of;9**9**9**9;1/0;0 m/s;days since 2020-01-01"),
    ],
)
def test_other_quantities_are_not_converted(target, sources):
    assert [find_unit_conversion(target, source) for source in sources.split(";")] == [None] * (
        sources.count(";") + 1
    )


def test_common_units_do_not_load_pint():
    pairs = [("Pa", "hPa"), ("K", "degC"), ("m**2 s**-2", "gpm"), ("m s**-1", "m/s"), ("K", "Pa")]
    code = f"import sys, otter.config.units as u; [u.find_factors(*p) for p in {pairs}]"
    subprocess.run([sys.executable, "-c", f"{code}; sys.exit('pint' in sys.modules)"], check=True)
