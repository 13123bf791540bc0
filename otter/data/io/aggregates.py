"""Recognise fields that are no instantaneous state: statistics over time or over an ensemble."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import xarray as xr

from otter.data.io.axes import MEMBER_NAMES
from otter.data.io.catalogue import ENSEMBLE_MEAN, ENSEMBLE_STATISTIC, UnusableFieldError
from otter.data.io.times import Coordinates

OVER_TIME = "it is a mean, a sum or an extreme over time"
OVER_MEMBERS = "it is a spread, a probability or another statistic, not a state"
# ECMWF's MARS types and streams. ecCodes calls the step type of many of these "instant".
_TIME_TYPES = {"fcmean", "fcmax", "fcmin", "fcstdev", "hcmean", "taem", "taes", "cl"}
_TIME_STREAMS = {"moda", "mnth", "msmm", "mmsa", "edmm", "edmo", "mofm", "sfmm", "smma", "clmn", "dame"}
_MEAN_TYPES = {"em", "cm", "wem"}
_STATISTIC_TYPES = {"es", "cs", "wes", "ses", "ep", "fp", "pb", "pd", "efi", "sot", "ea", "ef", "4i"}
# GRIB 2's code table 4.7: means of all members or of a cluster. Table 4.3: probabilities and errors.
_MEAN_CODES, _STATISTIC_PROCESSES = {0, 1, 6}, {5, 6, 7}
_STATISTIC_TEMPLATES = {5, 6, 7, 9, 10}  # table 4.0: probabilities, percentiles and errors
_PERIOD_STATISTIC = re.compile(
    r"\b(hourly|daily|weekly|monthly|seasonal|annual|yearly|time)[ -](mean(?! sea)|averag|max|min|sum|total)"
    r"|\b(mean|average|maximum|minimum) (daily|monthly)|long term mean",
    re.IGNORECASE,
)
_TIME_AXIS = re.compile("time|step|period|lead|^(t|date|hour|day|month|year)$", re.IGNORECASE)


def is_grib_time_statistic(get_key: Callable[[str], Any]) -> bool:
    """Return whether the MARS keys of a GRIB field mark it as a statistic over time."""
    return get_key("dataType") in _TIME_TYPES or get_key("stream") in _TIME_STREAMS


def _get_grib_keys(attributes: Mapping[Any, Any]) -> dict[str, Any]:
    """Return the keys that cfgrib has copied to `attributes`."""
    return {str(key)[5:]: x for key, x in attributes.items() if str(key)[:5] == "GRIB_" and np.isscalar(x)}


def classify_grib_product(get_key: Callable[[str], Any]) -> str | None:
    """Return ENSEMBLE_MEAN or None for a usable field, and raise UnusableFieldError for other statistics."""
    data_type, derived = get_key("dataType"), get_key("derivedForecast")
    if data_type in _MEAN_TYPES or derived in _MEAN_CODES:
        return ENSEMBLE_MEAN
    if (
        derived is not None
        or data_type in _STATISTIC_TYPES
        or get_key("productDefinitionTemplateNumber") in _STATISTIC_TEMPLATES
        or get_key("typeOfGeneratingProcess") in _STATISTIC_PROCESSES
    ):
        raise UnusableFieldError(OVER_MEMBERS)
    return None


def classify_label(label: str) -> str | None:
    """Return ENSEMBLE_MEAN or ENSEMBLE_STATISTIC if the member `label` names one, else None."""
    words = re.sub(r"^(ensemble|ens|ge)[ _-]?", "", label.lower())
    if words in ("mean", "avg", "average", "em"):
        return ENSEMBLE_MEAN
    pattern = r"spread|spr|sprd|es|sd|std|stdev|stddev|standard.deviation|var|variance|median|m(in|ax)(imum)?"
    return ENSEMBLE_STATISTIC if re.fullmatch(pattern, words) else None


def _iterate_cell_methods(attributes: Mapping[Any, Any]) -> Iterator[tuple[str, str]]:
    """Yield (axis, method) for CF's `cell_methods`, such as 'area: time: mean (interval: 1 hour)'."""
    text = re.sub(r"\([^)]*\)", "", str(attributes.get("cell_methods", "")))
    for axes, method in re.findall(r"((?:\w+\s*:\s*)+)(\w+)", text):
        yield from ((axis, method.lower()) for axis in re.findall(r"\w+", axes))


def _list_time_methods(attributes: Mapping[Any, Any], coords: Coordinates) -> list[str]:
    return [
        method
        for axis, method in _iterate_cell_methods(attributes)
        if _TIME_AXIS.search(axis) or (axis in coords and coords[axis].dtype.kind in "mM")
    ]


def _has_extent(dataset: xr.Dataset, coord: xr.Variable) -> bool:
    """Return whether the cells of the time coordinate `coord` are intervals."""
    if coord.attrs.keys() & {"climatology", "time_shift"}:  # the CDS's daily statistics have the latter
        return True
    if (name := coord.attrs.get("bounds")) not in dataset.variables:
        return False
    bounds = dataset.variables[name]
    axes = [n for n, dim in enumerate(bounds.dims) if dim not in coord.dims]
    return bool(axes and np.any(bounds.values.take(0, axes[0]) != bounds.values.take(-1, axes[0])))


def check_instantaneous(dataset: xr.Dataset, array: xr.Variable, coords: Coordinates) -> None:
    """Raise UnusableFieldError if `array` of `dataset` is a statistic over time."""
    attributes = array.attrs
    methods = _list_time_methods(attributes, coords)
    step_type = attributes.get("GRIB_stepType", attributes.get("stepType", "instant"))
    if (
        set(methods) - {"point"}
        or step_type != "instant"
        or is_grib_time_statistic(_get_grib_keys(attributes).get)
    ):
        raise UnusableFieldError(OVER_TIME)
    if methods:
        return
    # NCEP describes the statistic in the field's long name, and MERRA-2 in the file's.
    if _PERIOD_STATISTIC.search(f"{attributes.get('long_name')}; {dataset.attrs.get('LongName')}"):
        raise UnusableFieldError(OVER_TIME)
    for name, coord in coords.items():
        # A model's output may mix instants and means on one axis, and then marks the means.
        if coord.dtype.kind in "mM" and _has_extent(dataset, coord):
            fields = dataset.data_vars.variables.values()
            if not any(set(_list_time_methods(field.attrs, coords)) - {"point"} for field in fields):
                raise UnusableFieldError(
                    f"its '{name}' holds intervals, as for a mean over time. "
                    "If it is instantaneous, set its attribute cell_methods to 'time: point'"
                )


def classify_array(array: xr.Variable, coords: Coordinates) -> str | None:
    """Return ENSEMBLE_MEAN or None for a usable field, and raise UnusableFieldError for other statistics."""
    attributes = array.attrs
    methods = {method for axis, method in _iterate_cell_methods(attributes) if axis.lower() in MEMBER_NAMES}
    description = f"{attributes.get('long_name')} {attributes.get('statistic')}".lower()
    methods |= set(re.findall(r"ensemble (mean|spread|standard deviation|variance)", description))
    is_quantile = any(name in coords and coords[name].size == 1 for name in ("quantile", "percentile"))
    if methods - {"mean", "point"} or is_quantile or "standard_error" in str(attributes.get("standard_name")):
        raise UnusableFieldError(OVER_MEMBERS)
    label = classify_grib_product(_get_grib_keys(attributes).get)
    return label or (ENSEMBLE_MEAN if "mean" in methods else None)
