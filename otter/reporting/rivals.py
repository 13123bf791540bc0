"""Read the rivals' published scores from WeatherBench 2's result files or a CSV file, and validate them."""

import csv
import io
import logging
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from otter.config.variables import find_unit_conversion, find_variable
from otter.reporting.gains import Curves, compute_paper_gain, get_estimate
from otter.runtime.errors import OtterError, suggest_choice
from otter.runtime.files import redact_credentials, write_atomically
from otter.runtime.installation import WORKFLOW_DIRECTORY

logger = logging.getLogger(__name__)

PUBLISHED = "published"  # the value of report.rivals that selects PUBLISHED_SCORES
PUBLISHED_SCORES = WORKFLOW_DIRECTORY / "config" / "published" / "rivals.csv"
PUBLISHED_SOURCE = "published scores"  # in the column `source` of tables
REFERENCES = {"rmse": "hres", "crps": "ens"}
LABELS = {
    "rmse": {
        "hres": "IFS HRES",
        "pangu": "Pangu-Weather",
        "fuxi": "FuXi",
        "neuralgcm_hres": "NeuralGCM",
        "graphcast": "GraphCast",
        "keisler": "Keisler",
        "stormer_ens_mean": "Stormer ENS",
        "arches_weather_mx4": "ArchesWeather-Mx4",
    },
    "crps": {
        "ens": "IFS ENS",
        "gencast": "GenCast",
        "neuralgcm_ens": "NeuralGCM ENS",
        "arches_weather_gen": "ArchesWeatherGen",
        "astra": "Astra",
    },
}
IFS_LABELS = {metric: LABELS[metric][model] for metric, model in REFERENCES.items()}
# Further models of WeatherBench 2, which a CSV file may hold. They are in the tables only.
OTHER_LABELS = {
    "arches_weather": "ArchesWeather",
    "neuralgcm_ens_mean": "NeuralGCM ENS (mean)",
    "ens_mean": "IFS ENS (mean)",
    "era5_forecasts": "ERA5 forecasts",
    "graphcast_operational": "GraphCast (operational)",
    "pangu_operational": "Pangu-Weather (operational)",
}
# Until 2025-06-30 WeatherBench-X returned skill / spread, and these models' files still hold that.
INVERTED_MODELS = {"ens", "gencast", "neuralgcm_ens", "arches_weather_gen"}
BASELINES = {"persistence", "climatology", "probabilistic_climatology"}
SI_UNITS = ("K", "Pa", "Pa s**-1", "m s**-1", "m**2 s**-2", "kg kg**-1")
METRICS = ("rmse", "crps", "spread_skill", "spread_skill_as_published")
TRUTHS = ("era5", "hres_t0")
PAPER_VARIABLES = {
    "z500": "geopotential_500",
    "t850": "temperature_850",
    "q700": "specific_humidity_700",
    "u850": "u_component_of_wind_850",
    "v850": "v_component_of_wind_850",
    "t2m": "2m_temperature",
    "mslp": "mean_sea_level_pressure",
    "u10": "10m_u_component_of_wind",
    "v10": "10m_v_component_of_wind",
}
DOWNLOAD_ATTEMPTS = 4
COLUMNS = ("metric", "model", "truth", "variable", "lead_hours", "value")
Score = tuple[str, str, str, str, float, float]  # in the order of COLUMNS


@dataclass(frozen=True)
class Rivals:
    grid: str
    year: int
    scores: dict[str, dict[str, Curves]]  # by metric, then by model

    @classmethod
    def read_csv(cls, path: Path) -> "Rivals":
        """Read the output of `collect_rivals`. A file without rows gives no grid and no scores."""
        row = {"grid": "", "year": "0"}
        scores: dict[str, dict[str, Curves]] = {"rmse": {}, "crps": {}, "spread_skill": {}}
        with path.open(newline="", encoding="utf-8") as file:
            for row in csv.DictReader(file):
                curves = scores[row["metric"]].setdefault(row["model"], {})
                curves[row["variable"], float(row["lead_hours"])] = np.array([float(row["value"])])
        return cls(row["grid"], int(row["year"]), scores)


@cache
def load_published_scores() -> Rivals:
    """Return the shipped scores, whatever `report.rivals` is."""
    return Rivals.read_csv(PUBLISHED_SCORES)


def compute_published_gain(metric: str, model: str, hours: tuple[float, float]) -> float | None:
    """Return the gain of the rival `model` over the IFS, from the shipped scores."""
    scores = load_published_scores().scores[metric]
    return get_estimate(compute_paper_gain(metric, scores[model], scores[REFERENCES[metric]], hours))


def get_rival_label(metric: str, model: str) -> str:
    labels = OTHER_LABELS | LABELS["rmse"] | LABELS["crps"] | LABELS[metric]
    return labels.get(model) or model.replace("_", " ").capitalize()


def get_truth_name(metric: str, model: str) -> str:
    """Return the truth that `model` is scored against. The IFS's RMSE and CRPS use its own analysis."""
    return "hres_t0" if REFERENCES.get(metric) == model else "era5"


def collect_rivals(source: str, grid: str, year: int, headline: Mapping[str, str | None], out: Path) -> None:
    """Write the `headline` scores of `source` to the CSV file `out`, correcting inverted spread/skill."""
    name = redact_credentials(source)
    labels = {
        key.lower(): label for label, channel in headline.items() if channel for key in (label, channel)
    }
    records: Iterable[Score]
    if source == PUBLISHED:
        records = _select_published(grid, year)
    elif name.lower().endswith(".csv") or Path(source).expanduser().is_file():
        records = _parse_csv(_download_file(source), name, grid, year, {*labels, *map(str.lower, headline)})
    else:
        records = _read_result_files(source, grid, year, headline)
    scores: dict[tuple[Any, ...], float] = {}  # keyed by COLUMNS[:-1]
    listed = set()
    for metric, model, truth, variable, hours, value in records:
        if variable.lower() not in labels or model in BASELINES:
            continue
        listed.add((metric, model))
        key = metric, model, truth, labels[variable.lower()], hours
        if truth == get_truth_name(metric, model) and scores.setdefault(key, value) != value:
            raise OtterError(f"{name} gives two values for {metric} of {model}, {variable}, at {hours:g} h.")
    for (metric, model, *rest), value in list(scores.items()):
        if metric == "spread_skill_as_published" and model in LABELS["crps"]:
            scores.setdefault(
                ("spread_skill", model, *rest), 1 / value if model in INVERTED_MODELS else value
            )
    rows = [
        (*key, value, grid, year) for key, value in scores.items() if key[0] != "spread_skill_as_published"
    ]
    present = {key[:2] for key in scores}
    # The shipped scores are the default, so they may have none of a user's headline variables.
    required = () if source == PUBLISHED else ("rmse",)
    for metric in {metric for metric, _ in present if metric in REFERENCES} or required:
        if (metric, REFERENCES[metric]) not in present:
            raise OtterError(
                f"{name} has no {metric} of '{REFERENCES[metric]}' against hres_t0 at {grid} in {year} for "
                f"{', '.join(headline)}. Gains are measured from it. Add it, or set report.rivals: null."
            )
    for metric, model in sorted(listed - present):
        raise OtterError(
            f"{name} has the {metric} of {model} against the wrong truth only. Add rows with truth "
            f"{get_truth_name(metric, model)}, or remove the model."
        )
    for metric, model in sorted(listed):
        if metric == "spread_skill_as_published" and ("spread_skill", model) not in present:
            raise OtterError(
                f"{name}: spread_skill_as_published of {model} may be inverted. "
                "Give it as spread_skill: the spread divided by the skill."
            )
    with write_atomically(out) as temporary, temporary.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows([(*COLUMNS, "grid", "year"), *rows])


def _select_published(grid: str, year: int) -> Iterator[Score]:
    rivals = load_published_scores()
    if (grid, year) != (rivals.grid, rivals.year):
        raise OtterError(
            f"report.rivals: the shipped scores are at {rivals.grid} in {rivals.year}, but "
            f"report.rivals_grid and report.rivals_year say {grid} in {year}. Set report.rivals to a CSV "
            "file, to null, or to gs://weatherbench2/benchmark_results."
        )
    for metric, models in rivals.scores.items():
        for model, curves in models.items():
            truth = get_truth_name(metric, model)
            for (label, hours), values in curves.items():
                yield metric, model, truth, PAPER_VARIABLES[label.lower()], hours, float(values[0])


def _download_file(url: str) -> bytes | None:
    """Return the content of `url`, or None if it does not exist."""
    from otter.data.io.remote import fetch_bytes, retry_request

    return retry_request(lambda: fetch_bytes(url), url, DOWNLOAD_ATTEMPTS)


def _parse_csv(content: bytes | None, source: str, grid: str, year: int, labels: set[str]) -> list[Score]:
    import pandas as pd

    if not content:
        raise OtterError(f"report.rivals: {source} is missing or empty.")
    options: Any = {"dtype": str, "keep_default_na": False, "skip_blank_lines": False, "index_col": False}
    try:
        table = pd.read_csv(io.BytesIO(content), sep=None, engine="python", encoding="utf-8-sig", **options)
    except (ValueError, csv.Error) as error:
        raise OtterError(f"Cannot read {source} as a UTF-8 CSV file with one header line: {error}") from None
    table = table.rename(columns=lambda name: re.sub(r"\W+", "_", name.strip().lower())).fillna("")
    if missing := [name for name in COLUMNS if name not in table]:
        raise OtterError(
            f"{source} has no column {', '.join(missing)}. Its first line must name {', '.join(COLUMNS)}."
        )
    match = re.search(r"(\d+x\d+)_(\d{4})", Path(source).name)
    defaults = {"grid": match[1] if match else grid, "year": match[2] if match else str(year), "units": ""}
    scores, blank_rows = list[Score](), {}
    for line, cells in enumerate(table.to_dict("records"), 2):
        row = defaults | {name: text.strip() for name, text in cells.items()}
        location = f"{source}, line {line}"
        if row["value"].lower() in ("", "nan", "na", "n/a"):
            blank_rows[location] = row
            continue
        if empty := [name for name in (*COLUMNS, "grid", "year") if not row[name]]:
            raise OtterError(f"{location}: {empty[0]} is empty.")
        if (row["grid"], row["year"].removesuffix(".0")) != (grid, str(year)):
            raise OtterError(
                f"{location}: these are scores at {row['grid']} in {row['year']}, but report.rivals_grid and "
                f"report.rivals_year say {grid} in {year}. Change them, or use another file."
            )
        if all(find_unit_conversion(unit, row["units"]) != (1, 0) for unit in SI_UNITS):
            raise OtterError(
                f"{location}: convert {row['variable']} from {row['units']} to WeatherBench 2's SI units."
            )
        metric, model, truth = (row[name].lower() for name in COLUMNS[:3])
        for column, word, choices in (("metric", metric, METRICS), ("truth", truth, TRUTHS)):
            if word not in choices:
                raise OtterError(
                    f"{location}: there is no {column} '{row[column]}'. {suggest_choice(word, choices)}"
                )
        if not model.isprintable():
            raise OtterError(f"{location}: the model {model!r} has a tab, line break or control character.")
        if not _is_variable(name := row["variable"].lower(), labels):
            hint = suggest_choice(name, sorted(labels))
            raise OtterError(f"{location}: there is no variable '{row['variable']}'. {hint}")
        hours, value = (_parse_number(row, name, location) for name in COLUMNS[4:])
        if hours < 0:
            raise OtterError(f"{location}: lead_hours is {hours:g}, but must not be negative.")
        if hours > 0 and value <= 0:
            raise OtterError(f"{location}: {metric} is {value:g}, but must be above 0.")
        if hours > 0:
            scores.append((metric, model, truth, row["variable"], hours, value))
    _check_blank_rows(blank_rows, scores, labels)
    return scores


def _check_blank_rows(rows: Mapping[str, Mapping[str, str]], scores: list[Score], labels: set[str]) -> None:
    """Reject a blank value among `scores`, unless a model lacks that whole variable or that whole lead."""
    cells = {(*score[:3], score[3].lower(), score[4]) for score in scores if score[3].lower() in labels}
    variables, leads = {cell[:4] for cell in cells}, {(*cell[:3], cell[4]) for cell in cells}
    for location, row in rows.items():
        metric, model, truth, variable = (row[name].lower() for name in COLUMNS[:4])
        if (metric, model, truth, variable) in variables:
            hours = _parse_number(row, "lead_hours", location)
            if (metric, model, truth, hours) in leads:
                raise OtterError(
                    f"{location}: the {metric} of {model} has no value for {row['variable']} at {hours:g} h, "
                    "so its gains would compare other leads. Fill it in, or delete the row to omit it from "
                    "both sides of each gain."
                )


def _is_variable(name: str, labels: set[str]) -> bool:
    """Return True if `name` is in `labels`, one of the paper's nine labels, or a channel's full name."""
    stem, _, level = name.rpartition("_")
    variable = find_variable(stem if level.isdigit() else name)
    is_channel = variable and variable.name in (name, stem) and (variable.kind == "upper") == level.isdigit()
    return name in labels or name in PAPER_VARIABLES or bool(is_channel)


def _parse_number(row: Mapping[str, str], column: str, location: str) -> float:
    try:
        if math.isfinite(value := float(row[column])):
            return value
    except ValueError:
        pass
    raise OtterError(f"{location}: {column} is '{row[column]}'. Write a finite number with a decimal point.")


def _read_result_files(
    directory: str, grid: str, year: int, headline: Mapping[str, str | None]
) -> Iterator[Score]:
    import xarray as xr

    from otter.data.io.remote import join_url

    metrics_by_file: dict[tuple[str, str], list[str]] = {}
    for metric, models in (*LABELS.items(), ("spread_skill", LABELS["crps"])):
        for model in models:
            metrics_by_file.setdefault((model, get_truth_name(metric, model)), []).append(metric)
    for (model, truth), metrics in metrics_by_file.items():
        url = join_url(directory, f"{model}_vs_{truth}_{grid}_{year}.nc")
        content, url = _download_file(url), redact_credentials(url)
        if content is None:
            logger.warning("%s does not exist, so its scores are omitted.", url)
            continue
        try:
            results = xr.load_dataset(io.BytesIO(content), engine="scipy", decode_timedelta=True)
            results = results.sel(region="global")
        except (ValueError, TypeError, KeyError, IndexError):
            raise OtterError(f"{url} is not one of WeatherBench 2's netCDF-3 result files.") from None
        leads = results["lead_time"].values
        hours = leads / np.timedelta64(1, "h") if leads.dtype.kind == "m" else leads
        for metric in metrics:
            stored = metric if metric in REFERENCES else "unbiased_spread_skill"
            name = metric if metric in REFERENCES else "spread_skill_as_published"
            for channel in filter(None, headline.values()):
                for lead, value in zip(hours, _select_series(results, stored, channel)):
                    if lead > 0 and math.isfinite(value):
                        yield name, model, truth, channel, float(lead), float(value)


def _select_series(results: Any, metric: str, channel: str) -> Any:
    """Return the values of `channel` by lead, or () if it is not in `results`."""
    variable, _, level = channel.rpartition("_")
    field = results.get(f"{metric}.{variable if level.isdigit() else channel}")
    if field is None or (level.isdigit() and int(level) not in field["level"]):
        return ()
    return (field.sel(level=int(level)) if level.isdigit() else field).values
