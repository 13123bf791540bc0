"""`otter.score` and `otter score`: validate the output paths, score, and write the CSV files."""

import logging
from collections.abc import Iterable, Mapping
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

from otter.config.dataset import Selection
from otter.config.load import load_config, validate_record
from otter.config.regions import expand_region_names, parse_region
from otter.config.report import QUANTILES, ScoringSettings
from otter.data.io.files import is_url, list_files
from otter.data.io.times import Start, parse_start_time
from otter.data.io.writer import check_output_path
from otter.evaluation.metrics import write_metrics, write_ranks, write_spectra
from otter.evaluation.stored import score_stored
from otter.kernels.device import select_default_device
from otter.runtime.errors import OtterError
from otter.runtime.temporary import create_temporary_directory

logger = logging.getLogger(__name__)
FilePath = str | PathLike[str]
Input = FilePath | xr.Dataset | xr.DataArray


def score(
    forecast: Input | Iterable[Input],
    truth: Input | Iterable[Input],
    climatology: Input | Iterable[Input] | None = None,
    *,
    out: FilePath | None = None,
    ranks: FilePath | None = None,
    spectra: FilePath | None = None,
    grid: str | None = None,
    start: Start | None = None,
    member: int | None = None,
    truth_member: int | None = None,
    skip_missing: bool = False,
    regions: str | Iterable[str] | Mapping[str, Any] = (),
    brier_quantiles: float | Iterable[float] | None = None,
) -> pd.DataFrame:
    """Score `forecast`. The table's columns are metric, variable, level, region, lead_hours and value.

    forecast, truth, climatology: xarray objects; netCDF, GRIB or zarr files, directories, globs or URLs.
    out, ranks, spectra: CSV files for the metrics, the rank histograms and the zonal spectra.
    grid: such as "240x121". All inputs are regridded to it.
    start: the only start to score. It is also the start of a forecast whose files state none.
    member, truth_member: the number of the only member to use.
    skip_missing: skip invalid fields, and starts with no truth.
    regions: extra regions, such as ["europe", "alps=43:49,5:17"], or a mapping as in `scoring.regions`.
    brier_quantiles: for an ensemble's Brier score. It needs a climatology with standard deviations.

    Invalid input raises `otter.OtterError`. `attrs` counts the starts, leads, channels and members.
    """
    sources: list[Any] = [
        list(x) if isinstance(x, Iterable) and not isinstance(x, str | xr.Dataset | xr.DataArray) else x
        for x in (forecast, truth, climatology)
    ]
    options = {"out": out, "ranks": ranks, "spectra": spectra}
    outputs = {name: Path(path).expanduser() for name, path in options.items() if path is not None}
    _check_outputs(outputs, [item for x in sources for item in (x if isinstance(x, list) else [x])])
    if not isinstance(regions, Mapping):
        regions = _parse_regions([regions] if isinstance(regions, str) else regions)
    settings = dict(load_config("paper").scoring)
    settings["regions"] = settings["regions"] | expand_region_names(regions)
    protocol = validate_record(ScoringSettings, settings | {"brier_quantiles": brier_quantiles})
    totals = score_stored(
        sources,
        protocol.enabled_regions,
        select_default_device(),
        protocol.detail_hours if spectra else (),
        member,
        skip_missing,
        grid_name=validate_record(Selection, {"grid": grid}).grid,
        truth_member=truth_member,
        start=None if start is None else parse_start_time(start),
        required_regions=list(regions),
        quantiles=QUANTILES if protocol.brier_quantiles is None else protocol.brier_quantiles,
    )
    if protocol.brier_quantiles and not totals.layout.quantiles:
        logger.warning("No Brier score: it needs an ensemble, and a climatology with standard deviations.")
    with create_temporary_directory() as directory:
        path = outputs.get("out", directory / "metrics.csv")
        write_metrics(path, totals, skip_missing=True)
        table = pd.read_csv(path, dtype={"level": "Int64"})
    if ranks:
        write_ranks(outputs["ranks"], totals)
    if spectra:
        write_spectra(outputs["spectra"], totals)
    layout = totals.layout
    table.attrs = {"starts": len(totals.starts), "leads": len(layout.lead_hours)}
    table.attrs |= {"channels": len(layout.channels), "members": layout.members}
    return table


def _parse_regions(specs: Iterable[str]) -> dict[str, Any]:
    regions: dict[str, Any] = {}
    for name, region in map(parse_region, specs):
        if regions.setdefault(name, region) != region:
            raise OtterError(f"Two regions are named '{name}'. Use unique names.")
    return regions


def _check_outputs(outputs: dict[str, Path], inputs: list[object]) -> None:
    locations = [fspath(item) for item in inputs if isinstance(item, str | PathLike)]
    files = [str(file) for location in locations if not is_url(location) for file in list_files(location)]
    option_by_path: dict[str, str] = {}
    for name, path in outputs.items():
        if path.suffix.lower() != ".csv" or path.is_dir():
            raise OtterError(f"{path}: scores are written as CSV, so give a file name that ends in .csv.")
        check_output_path(path, [path.suffix], overwrite=True, inputs=files)
        # Some file systems are case-insensitive.
        if (other := option_by_path.setdefault(str(path.resolve()).lower(), name)) != name:
            raise OtterError(f"--{other} and --{name} both name {path}. Use different files.")
