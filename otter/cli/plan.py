"""`otter plan`, `status`, `clean` and `keep`, and the jobs that pack results and lock the source."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from otter.cli.run import build_snakemake_arguments
from otter.runtime.errors import OtterError, suggest_choice

if TYPE_CHECKING:
    from otter.pipeline.plan import Plan

commands = typer.Typer()
jobs = typer.Typer()
SNAKEMAKE_ARGUMENTS = {"allow_extra_args": True, "ignore_unknown_options": True}


def _open_plan(context: typer.Context) -> "Plan":
    from otter.pipeline.invocation import Invocation, open_plan

    return open_plan(Invocation.from_arguments(build_snakemake_arguments(context.args)))


@commands.command("plan", context_settings=SNAKEMAKE_ARGUMENTS)
def print_estimate(
    context: typer.Context,
    gpus: Annotated[int, typer.Option(min=1, help="In use at once, for the days.")] = 4,
) -> None:
    """Show the jobs, GPU-hours, days, memory, download and disk that a target needs, and what is done.

    It takes Snakemake's arguments, for example: otter plan all --config preset=paper
    """
    from otter.pipeline.estimate import format_estimate, list_jobs

    plan = _open_plan(context)
    print(*format_estimate(plan, list_jobs(build_snakemake_arguments(context.args)), gpus), sep="\n")


@commands.command("status", context_settings=SNAKEMAKE_ARGUMENTS)
def print_status(context: typer.Context) -> None:
    """Show each run's state, progress, latest loss and time left, and why any has failed.

    It takes Snakemake's --config and --profile, and the target rehearsal.
    """
    from otter.pipeline.status import format_status

    print(*format_status(_open_plan(context)), sep="\n")


@commands.command("keep", context_settings=SNAKEMAKE_ARGUMENTS)
def keep_results(context: typer.Context) -> None:
    """Declare that the present edits to otter's source do not change the stored results.

    Tables and figures that rest on them say so. It takes Snakemake's --config and --profile.
    """
    from otter.artifacts.changes import keep_results
    from otter.artifacts.inputs import list_unverifiable_sources
    from otter.runtime.source import KEPT_PATH

    print(f"Preset: {(plan := _open_plan(context)).config.preset}")
    if files := keep_results(plan.store, list_unverifiable_sources(plan.experiment)):
        print(f"Kept the results across the changes to {', '.join(files)}. To undo this, delete {KEPT_PATH}.")
    else:
        print("No stored result is outdated by a change of the source.")


@commands.command("clean", context_settings=SNAKEMAKE_ARGUMENTS)
def clean_store(
    context: typer.Context, delete: Annotated[bool, typer.Option("--delete", help="Delete them.")] = False
) -> None:
    """List the stored results that no config and no other directory uses, with their sizes.

    It takes Snakemake's --config and --profile.
    """
    from otter.artifacts.changes import list_outdated_work
    from otter.artifacts.clean import delete_superseded, find_superseded, measure_size

    print(*(plan := _open_plan(context)).list_notes(), sep="\n")
    superseded = find_superseded(plan.store, plan.claims, plan.list_used_directories())
    if plan.config.on_code_change == "stop":
        outdated = {s.path for spec in plan.store.specs for s in list_outdated_work(plan.store, spec)}
        superseded |= dict.fromkeys(
            outdated & superseded.keys(), "`otter keep` can use it until it is redone"
        )
    sizes = {path: measure_size(path) for path, reason in superseded.items() if not reason}
    for path, reason in superseded.items():
        print(f"Kept {path}: {reason}." if reason else f"{sizes[path] / 1e6:12,.1f} MB  {path}")
    total = f"{len(sizes)} superseded directories, {sum(sizes.values()) / 1e9:,.2f} GB"
    if delete and superseded:
        if any(Path(".snakemake/locks").glob("*")):
            raise OtterError(
                "Snakemake is running in this directory. If it was killed, run `snakemake --unlock`."
            )
        plan.public.remove_stale([])  # while the originals of stale weights can still be found
        delete_superseded(plan.claims, superseded)
    outcome = f"Deleted {total}." if delete else f"{total}. To delete them, add --delete."
    print(outcome if sizes else "Nothing is superseded.")


@jobs.command("bundle")
def pack_bundle(settings: str, out: Path, directories: list[Path]) -> None:
    """Pack results for a reviewer."""
    from otter.artifacts.bundle import write_bundle

    write_bundle(json.loads(settings), directories, out)
    print(f"Packed {out}")


@jobs.command("document")
def write_reproduction(
    job: str, out: Path, missing: Annotated[list[str] | None, typer.Argument()] = None
) -> None:
    """Write reproduction.pdf. `missing` has the setting of a frozen plan, then the items to price."""
    from otter.core.jobs import DocumentJob, read_argument
    from otter.reporting.document import write_document

    parameters = DocumentJob.model_validate_json(read_argument(job))
    if names := list(filter(None, missing or ())):
        from otter.pipeline.document import add_costs
        from otter.pipeline.estimate import describe_report_costs
        from otter.pipeline.invocation import Invocation, open_plan

        key, _, value = names.pop(0).partition("=")
        parameters = add_costs(parameters, describe_report_costs(open_plan(Invocation({key: value})), names))
    write_document(parameters, out)


@jobs.command("time-precisions")
def write_precision_times(settings: str, data: Path, out: Path, threads: int = 1) -> None:
    """Time a training step in each precision that this job's device has."""
    import torch

    from otter.bench.precisions import time_precisions
    from otter.config.run import RunConfig
    from otter.data.opening import open_dataset
    from otter.kernels.device import select_default_device
    from otter.runtime.files import write_record

    torch.set_num_threads(threads)
    run, task = RunConfig.model_validate_json(settings), open_dataset(data).task
    write_record(out, 1, {"precisions": time_precisions(run, task, select_default_device())})


@jobs.command()
def lock_source(
    unchanged: Annotated[
        list[str] | None, typer.Argument(help="Edited stages that compute the same.")
    ] = None,
) -> None:
    """For maintainers: record the source in stages.json. Each other edited stage gets a new version."""
    from otter.runtime.source import STAGES, get_source, write_lock

    for stage in set(unchanged or ()) - STAGES.keys():
        raise OtterError(f"There is no stage '{stage}'. {suggest_choice(stage, STAGES)}")
    for stage in (stage for stage in STAGES if get_source(stage).edits):
        print(f"{stage}: {'same' if stage in (unchanged or ()) else 'new'} version")
    write_lock(unchanged or ())
