"""Convert between units, in the spellings of CF, ecCodes and pint."""

import re
from functools import cache
from typing import Any

GRAVITY = 9.80665  # m s-2
IDENTITY = (1.0, 0.0)

# Target unit -> source unit, as `_normalise_units` returns it -> (scale, offset). Loading pint takes 0.5 s,
# so the common spellings are listed. So are those that pint would misread: its "C" is a coulomb.
_RATIO = dict.fromkeys(("1", "~", "0-1", "numeric", "dimensionless", "proportion", "fraction"), IDENTITY)
COMMON_CONVERSIONS: dict[str, dict[str, tuple[float, float]]] = {
    "m**2 s**-2": {
        "jkg-1": IDENTITY,
        **dict.fromkeys(("m", "gpm", "meter", "meters", "metre", "metres"), (GRAVITY, 0)),
        "dam": (10 * GRAVITY, 0),
    },
    "m": {"mm": (1e-3, 0)},
    "mm": {"m": (1e3, 0)},
    "K": {
        **dict.fromkeys(("kelvin", "degk", "degreesk", "degreek"), IDENTITY),
        **dict.fromkeys(
            ("c", "°c", "degc", "degreesc", "celsius", "degreecelsius", "degreescelsius", "degreec"),
            (1, 273.15),
        ),
        "f": (5 / 9, 459.67 * 5 / 9),
    },
    "kg kg**-1": {**_RATIO, "gkg-1": (1e-3, 0), "gramskg-1": (1e-3, 0)},
    "Pa s**-1": {"pascals-1": IDENTITY, "hpas-1": (100, 0)},
    "m s**-1": {"knots": (1852 / 3600, 0), "kt": (1852 / 3600, 0), "kmh-1": (1 / 3.6, 0)},
    "Pa": {
        **dict.fromkeys(("pascal", "pascals"), IDENTITY),
        **dict.fromkeys(
            ("hpa", "mb", "mbar", "hectopascal", "hectopascals", "millibar", "millibars"), (100, 0)
        ),
        "kpa": (1000, 0),
    },
    "%": {"percent": IDENTITY, **dict.fromkeys(_RATIO, (100, 0))},
    "s**-1": {"1s-1": IDENTITY},
    "(0 - 1)": {**_RATIO, "%": (0.01, 0)},
    "radians": {"rad": IDENTITY, "radian": IDENTITY},
    "~": _RATIO,
}
# Applied in order, they turn a unit into an expression that pint reads as its producer meant it.
_RESPELLINGS = (
    (r"^(~|\(0 - 1\))$", "1"),
    (r"[{}$]", ""),
    (r"(?i)^(?:deg(?:rees?)?|°)[ _]?([cfk])(?:elsius|ahrenheit|elvin)?$", lambda m: f"deg{m[1].upper()}"),
    (r"(?i)\b(gp|geopotential[ _])(?=(da)?m)", ""),
    (r"(?i)\bmb\b", "mbar"),
    (r"(?i)\bkts\b", "knot"),
    (r"\bms(?=(\^|\*\*)?-1)", "m s"),
    (r"(?<=[a-zA-Z\d])\.(?=[a-zA-Z])", " "),
    (r"(?<![\d.])([a-zA-Z]+)([+-]?\d)(?!\d)", r"\1**\2"),
)


def _normalise_units(units: str) -> str:
    """'m**2 s**-2', 'm^2/s^2' and 'm2 s-2' all become 'm2s-2'."""
    text = re.sub(r"[\s*^+_.()]", "", units.lower().replace("²", "2"))
    return re.sub(r"/([a-z]+)(\d?)", lambda match: f"{match[1]}-{match[2] or 1}", text)


_TARGET_UNITS = {_normalise_units(target) for target in COMMON_CONVERSIONS}


def is_unspecified(units: str) -> bool:
    return _normalise_units(units) in ("", "unknown", "none", "-")


def find_factors(target: str, source: str) -> tuple[float, float] | None:
    """Return (scale, offset) from the unit `source` to the unit `target`, or None if incompatible."""
    units = _normalise_units(source)
    if units == _normalise_units(target):
        return IDENTITY
    if target in COMMON_CONVERSIONS and (units in COMMON_CONVERSIONS[target] or units in _TARGET_UNITS):
        return COMMON_CONVERSIONS[target].get(units)
    if target == "m**2 s**-2" and (factors := parse_factors("m", source)):  # geopotential height
        return factors[0] * GRAVITY, 0
    if target == "kg kg**-1" and re.search("mol|pp[mb]|%|percent", units):  # not ratios of mass
        return None
    return parse_factors(target, source)


@cache
def _load_registry() -> Any:
    import pint

    return pint.UnitRegistry()


def _parse_quantity(units: str) -> Any:
    """Return one of `units` as a pint quantity, or None if it is no unit."""
    units = units.strip()
    for pattern, replacement in _RESPELLINGS:
        units = re.sub(pattern, replacement, units)
    if re.search(r"(\*\*|\^)[\s(+-]*(\d{3}|[\d\s)]+(\*\*|\^))", units):  # pint would evaluate a huge power
        return None
    for text in (units, units.lower()):
        try:
            return _load_registry().Quantity(_load_registry().parse_expression(text))
        except ImportError:
            raise
        except Exception:
            continue
    return None


@cache
def parse_factors(target: str, source: str) -> tuple[float, float] | None:
    """Return (scale, offset) from the unit `source` to the unit `target` according to pint, or None."""
    lines, root_units = [], set()
    for one in map(_parse_quantity, (source, target)):
        if one is None or not one.magnitude:
            return None
        zero, unit = (type(one)(x, one.units).to_root_units() for x in (0.0, float(one.magnitude)))
        lines.append((unit.magnitude - zero.magnitude, zero.magnitude))
        root_units.add(unit.units)  # unlike dimensions, they tell an angle from a ratio
    if len(root_units) > 1:
        return None
    (source_scale, source_offset), (target_scale, target_offset) = lines
    scale, offset = source_scale / target_scale, (source_offset - target_offset) / target_scale
    return float(f"{scale:.12g}"), float(f"{offset:.12g}")  # so that equal units give exactly (1, 0)
