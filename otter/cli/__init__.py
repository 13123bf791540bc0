"""The `otter` command. Each module holds arguments and paths only, and imports its work when called."""

import os
import sys
import threading
from pathlib import Path
from typing import Annotated

import typer
from tqdm import tqdm

from otter.cli import (
    bench,
    data_jobs,
    forecast,
    plan,
    regrid,
    report_jobs,
    run,
    score,
    scoring_jobs,
    training_jobs,
    weights,
)
from otter.cli.options import UniqueOptionGroup
from otter.runtime.credentials import restore_credentials
from otter.runtime.process import ENVIRONMENT_DEFAULTS, run_as_command

app = typer.Typer(
    cls=UniqueOptionGroup,
    help="Otter Weather: from raw ERA5 to the paper's tables and figures.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
jobs = typer.Typer(
    help="The steps that the Snakemake rules call.", no_args_is_help=True, rich_markup_mode=None
)
for module in (run, forecast, weights, regrid, score, plan, bench):
    app.add_typer(module.commands)
for module in (data_jobs, training_jobs, weights, scoring_jobs, report_jobs, plan):
    jobs.add_typer(module.jobs)
app.add_typer(jobs, name="job")


@jobs.callback()
def check_job(
    planned: Annotated[Path | None, typer.Option(help="The rule's output, to check its manifest.")] = None,
) -> None:
    if planned:
        from otter.artifacts.manifest import check_planned_source

        check_planned_source(planned)


def main() -> None:
    for name, value in ENVIRONMENT_DEFAULTS.items():
        os.environ.setdefault(name, value)
    # tqdm's default multiprocessing lock starts a resource tracker, which prints a warning after Ctrl-C.
    tqdm.set_lock(threading.RLock())
    with run_as_command():
        app(restore_credentials(sys.argv[1:]) if sys.argv[1:2] == ["job"] else None, prog_name="otter")
