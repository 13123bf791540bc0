"""The jobs that score, merge, export and cross-check, and that forecast the maps' cases."""

import json
import re
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import typer

from otter.runtime.process import pause_garbage_collection
from otter.runtime.stopping import watch_for_stop

jobs = typer.Typer()


def _open_forecasts(job: str, threads: int, shared_path: Path | None = None) -> Any:
    with pause_garbage_collection():
        import torch

        from otter.core.jobs import ScoreJob, WellProtocol
        from otter.core.run_directory import verify_run
        from otter.evaluation.systems import read_shared_parts
        from otter.kernels.device import select_default_device

        parameters = ScoreJob.model_validate_json(job)
        kind = "vrmse:Well" if isinstance(parameters.protocol, WellProtocol) else "weatherbench:Weather"
        forecasts = resolve_name(
            f"otter.evaluation.{'external:External' if parameters.stored else kind}Forecasts"
        )
    torch.set_num_threads(threads)
    shared = read_shared_parts(shared_path, parameters) if shared_path else []
    for run in dict.fromkeys([*parameters.runs, *(run for part in shared for run in part.job.runs)]):
        verify_run(run)
    return forecasts(parameters, select_default_device(), **({"shared": shared} if shared else {}))


@jobs.command("score")
def score_part(
    job: str,
    part: str,
    out: Path,
    shared: Path | None = None,
    threads: int = 1,
    margin: float = 0,
    requeue: bool = False,
) -> None:
    """Forecast and score one part of the test split. PART is, for example, 2of4by8: batches of 8.

    If the file --shared exists, it lists other systems' parts to write from the same rollouts.
    """
    index, parts, batch = map(int, re.split("of|by", part))
    with watch_for_stop(margin, requeue) as stop:
        _open_forecasts(job, threads, shared).write_part(index - 1, parts, batch, out, stop)


@jobs.command("merge-scores")
def merge_scores(lineage: str, out: Path, parts: list[Path]) -> None:
    """Merge a system's parts into its score directory."""
    from otter.evaluation.score_directory import write_score_directory

    runs = {name: Path(directory) for name, directory in json.loads(lineage).items()}
    write_score_directory([part.parent for part in parts], runs, out)


@jobs.command("export")
def export_system(job: str, export: str, batch: int, out: Path, threads: int = 1) -> None:
    """Write a system's forecasts as a WeatherBench 2 zarr store."""
    from otter.config.report import Export
    from otter.evaluation.export import export_forecasts

    export_forecasts(_open_forecasts(job, threads), Export.model_validate_json(export), batch, out)


@jobs.command("cases")
def forecast_cases(job: str, output_directory: Path, batch: int, threads: int = 1) -> None:
    """Forecast the cases that the paper's maps show."""
    from otter.evaluation.cases import write_cases

    write_cases(_open_forecasts(job, threads), batch, output_directory)


@jobs.command("crosscheck")
def crosscheck_system(job: str, out: Path, threads: int = 1) -> None:
    """Export a sample of forecasts, and score it both here and with the weatherbench2 package."""
    from otter.evaluation.crosscheck import write_crosscheck

    write_crosscheck(_open_forecasts(job, threads), out)
