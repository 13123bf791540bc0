"""The regions that scores are averaged over: latitude bands and boxes, including their edges."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import PlainSerializer, PlainValidator

from otter.config.record import Record
from otter.runtime.errors import OtterError, suggest_choice

Band = tuple[float, float]  # the southern and the northern edge
SYNTAX_HINT = (
    "write a band as [south, north], a box as {latitude: [south, north], longitude: [west, east]}, "
    "and one of WeatherBench 2's regions as true"
)
# As in the weatherbench2 package's scripts/evaluate.py.
NAMED_REGIONS: dict[str, Any] = {
    "global": [-90, 90],
    "tropics": [-20, 20],
    "extra-tropics": {"latitude": [[-90, -20], [20, 90]]},
    "northern-hemisphere": [20, 90],
    "southern-hemisphere": [-90, -20],
    "europe": {"latitude": [35, 75], "longitude": [-12.5, 42.5]},
    "north-america": {"latitude": [25, 60], "longitude": [-120, -75]},
    "north-atlantic": {"latitude": [25, 65], "longitude": [-70, -10]},
    "north-pacific": {"latitude": [25, 60], "longitude": [145, -130]},
    "east-asia": {"latitude": [25, 60], "longitude": [102.5, 150]},
    "ausnz": {"latitude": [-45, -12.5], "longitude": [120, 175]},
    "arctic": [60, 90],
    "antarctic": [-90, -60],
}


class Box(Record):
    latitude: tuple[Band, ...]
    longitude: tuple[float, float] | None = None  # eastwards from the first to the second, in [0, 360)

    @classmethod
    def from_region(cls, region: "Band | Self") -> Self:
        return cls(latitude=(region,)) if isinstance(region, tuple) else region


def _parse_edges(value: Any, axis: str, low: float, high: float) -> tuple[float, float]:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise ValueError(f"{SYNTAX_HINT}, not {value!r}")
    try:
        first, second = (float(str(edge)) for edge in value)
    except ValueError:
        raise ValueError(f"write {axis}s as numbers, such as -12.5, not {list(value)!r}") from None
    if not (low <= first <= high and low <= second <= high):
        raise ValueError(f"{axis}s must be between {low} and {high}, got [{first:g}, {second:g}]")
    return first, second


def _parse_band(value: Any) -> Band:
    south, north = _parse_edges(value, "latitude", -90, 90)
    if south > north:
        raise ValueError(f"write the smaller end first: [{north:g}, {south:g}]")
    return south, north


def _parse_longitudes(value: Any) -> tuple[float, float] | None:
    """Return (west, east) in [0, 360), or None for all longitudes."""
    west, east = _parse_edges(value, "longitude", -180, 360)
    if abs(east - west) > 360:
        raise ValueError(f"the longitudes [{west:g}, {east:g}] span more than 360 degrees")
    return None if abs(east - west) == 360 else (round(west % 360, 6), round(east % 360, 6))


def _find_named(name: str) -> Any:
    if (canonical_name := re.sub("[_ ]", "-", name.strip().lower())) not in NAMED_REGIONS:
        raise ValueError(
            f"WeatherBench 2 has no region '{name}'. {suggest_choice(canonical_name, NAMED_REGIONS)}"
        )
    return NAMED_REGIONS[canonical_name]


def _normalise_region(value: Any) -> Band | Box:
    """Return the canonical form of a region, so that every way of writing it gives the same key."""
    value = _find_named(value) if isinstance(value, str) else dict(value) if isinstance(value, Box) else value
    if not isinstance(value, Mapping):
        return _parse_band(value)
    if not value or value.keys() - {"latitude", "longitude"}:
        raise ValueError(f"{SYNTAX_HINT}, not {value!r}")
    rows, columns = value.get("latitude", (-90, 90)), value.get("longitude")
    nested = rows and isinstance(rows, list | tuple) and all(isinstance(row, list | tuple) for row in rows)
    bands = sorted(set(map(_parse_band, rows if nested else [rows])))
    span = None if columns is None else _parse_longitudes(columns)
    return Box(latitude=tuple(bands), longitude=span) if span or len(bands) > 1 else bands[0]


Region = Annotated[
    Band | Box,
    PlainValidator(_normalise_region),
    PlainSerializer(lambda region: region if isinstance(region, tuple) else region.to_dict()),
]


def expand_region_names(regions: Any) -> Any:
    """Expand `europe: true` to the region of that name, and a list of names to those plus `global`."""
    if isinstance(regions, list | tuple) and all(isinstance(name, str) for name in regions):
        regions = dict.fromkeys(["global", *regions], True)
    if not isinstance(regions, Mapping):
        return regions
    return {
        name: str(name) if value is True else None if value is False else value
        for name, value in regions.items()
    }


def parse_region(text: str) -> tuple[str, Band | Box]:
    """Parse a command-line region: europe, midlatitudes=30:60 or alps=43:49,5:17."""
    name, separator, edges = (part.strip() for part in text.partition("="))
    axes = [pair.split(":") for pair in edges.split(",")]
    if separator and not (name and len(axes) <= 2 and all(len(pair) == 2 for pair in axes)):
        raise OtterError(f"Write the region '{text}' as NAME=SOUTH:NORTH or NAME=SOUTH:NORTH,WEST:EAST.")
    try:
        return name, _normalise_region(dict(zip(("latitude", "longitude"), axes)) if separator else name)
    except ValueError as error:
        raise OtterError(f"The region '{text}': {error}") from None
