"""A rehearsal's report, and its measurements, which `otter plan` uses."""

import csv
import logging
import statistics
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

from otter.artifacts.spec import ArtifactSpec, Kind
from otter.config.record import compute_digest
from otter.config.schema import BASE_RUN
from otter.core.run_directory import CURVES_FILE, read_cost, read_error
from otter.experiment.specs import RunSpec
from otter.experiment.variants import REHEARSAL_CHECKPOINT_STEP, REHEARSAL_STEPS
from otter.pipeline.jobs import find_resumed_run
from otter.pipeline.measurements import add_measurements
from otter.pipeline.plan import Plan
from otter.pipeline.preflight import Check
from otter.reporting.tables.formats import Row, Table, format_markdown
from otter.runtime.errors import OtterError
from otter.runtime.files import read_record, write_atomically

logger = logging.getLogger(__name__)
WARM_UP_STEPS = 2
RUN_COLUMNS = {"Run": "{run}", "Device": "{device}", "Devices": "{devices:d}", "Precision": "{precision}"}
RUN_COLUMNS |= {"Kernels": "{kernels}", "Rollout steps": "{leads:d}", "Seconds a step": "{step_seconds:.3g}"}
RUN_COLUMNS |= {"Peak memory (GiB)": "{memory_gib:.1f}"}


def digest_step_settings(plan: Plan, run: RunSpec, with_site: bool = True) -> str:
    """Return the digest of all that the time and memory of a step of `run` depend on."""
    training = run.config.training.model_dump(include={"batch", "members", "optimiser", "precision", "loss"})
    training |= {"compile": True} if run.config.training.to_dict().get("compile") else {}
    data = plan.config.dataset.model_dump(include={"grid", "variables", "levels"}), plan.config.data
    site = run.machine.to_dict(), run.cluster.gpu, run.cluster.constraint, run.cluster.gpu_partition
    settings = run.config.model, training, run.config.training.rollout[1], run.task, data
    return compute_digest(*settings, site if with_site else run.gpu_count)


def _measure_run(directory: Path) -> dict[str, Any]:
    cost, rows = read_cost(directory), csv.DictReader((directory / CURVES_FILE).read_text().splitlines())
    durations = [end - start for start, end in pairwise([0, *(float(row["seconds"]) for row in rows)])]
    return {
        "step_seconds": statistics.median(durations[WARM_UP_STEPS:]),
        "memory_gib": cost["peak_memory_bytes"] / 2**30,
        **{name: cost[name] for name in ("device", "devices", "precision", "kernels")},
    }


def _list_duplicates(plan: Plan, run: RunSpec) -> tuple[RunSpec, ...]:
    """Return the trials of `run` if their steps are alike, and else `run`, which is a copy of one."""
    return (run,) if len({digest_step_settings(plan, trial) for trial in run.sweep}) > 1 else run.sweep


def _check_complete(plan: Plan, name: str, specs: Iterable[ArtifactSpec]) -> Check:
    distinct, store = set(specs), plan.store
    if not (missing := sorted(spec.name for spec in distinct if not store.is_complete(spec))):
        return Check(name, True, f"Made: {len(distinct)}.")
    errors = sorted(f"{s.name}: {error}" for s in distinct if (error := read_error(store.get_directory(s))))
    detail = (
        f"Not made: {', '.join(missing)}. {' '.join(errors[:3])} The logs are in {plan.results / 'logs'}."
    )
    return Check(name, False, detail)


def _check_jobs(plan: Plan) -> Iterator[Check]:
    with suppress(OtterError):
        detail = read_record(plan.gpu_check.with_name("gpu_found.json"), 1)["detail"]
        yield Check("A job's GPU", plan.gpu_check.exists(), detail)
    reports = [plan.reports[name] for name in plan.default_reports]
    scores = [spec for report in reports for spec in report.inputs if spec.kind.is_scores]
    runs = {run for spec in scores for run in spec.ancestors if run.kind is Kind.TRAINING}
    imports = runs & {plan.artifacts.runs[name] for name in plan.inputs.weights}
    yield _check_complete(
        plan, "Preparing the data", (data.dataset for data in plan.artifacts.datasets.values())
    )
    if imports:
        yield _check_complete(plan, "Importing weights", imports)
    yield _check_complete(plan, f"Training for {REHEARSAL_STEPS} steps", runs - imports)
    if (run := find_resumed_run(plan)) and plan.is_trained(run):
        seconds = (cost := read_cost(plan.get_run_directory(run)))["save_seconds"]
        detail = f"'{run.name}' saved at step {REHEARSAL_CHECKPOINT_STEP} in {seconds:.1f} s, and resumed."
        yield Check("A save and a resume", True, detail)
        if jobs := cost["slurm_jobs"]:
            failure = "It did not work, so each time limit will use a retry. Raise `retries` in the profile."
            yield Check("Requeueing", True, "The job queued itself again." if len(jobs) == 1 else failure)
    yield _check_complete(plan, "Scoring", scores)
    yield _check_complete(
        plan, "Tables and figures", reports + [plan.document.spec] * plan.config.report.paper_items
    )


def write_rehearsal_report(plan: Plan, full_plan: Plan, preflight: list[Check]) -> None:
    """Write the checks and measurements of the rehearsal `plan` among the results of `full_plan`."""
    checks = preflight + (list(_check_jobs(plan)) if all(check.passed for check in preflight) else [])
    runs, full_runs = plan.experiment.runs, full_plan.experiment.runs
    duplicates = {
        duplicate.name for run in full_runs.values() for duplicate in _list_duplicates(full_plan, run)
    }
    names = [n for n, run in runs.items() if plan.is_trained(run) and not run.weights and n not in duplicates]
    measured = {name: _measure_run(plan.get_run_directory(runs[name])) for name in names}
    # After a selection among models, the rehearsal's best trial need not be the real one.
    reliable = (name for name in names if not any(run.selects_model for run in runs[name].lineage[:-1]))
    by_digest = {
        digest_step_settings(full_plan, run): measured[run.name]
        | {"step": digest_step_settings(full_plan, run, False)}
        for run in map(full_runs.__getitem__, reliable)
    }
    precisions = {}
    if (timed := plan.timed_run) and plan.precision_times.exists():
        precisions = read_record(plan.precision_times, 1)["precisions"]
        by_digest.get(digest_step_settings(full_plan, full_runs[timed.name]), {})["precisions"] = precisions
    add_measurements(full_plan.store, by_digest)
    failed = [check.name for check in checks if not check.passed]
    verdict = f"It failed: {'; '.join(failed)}." if failed else "It passed."
    rows: list[Row] = [c._asdict() | {"result": "passed" if c.passed else "FAILED"} for c in checks]
    note = f"Its own results, which say nothing about skill, are in {plan.results}. You can delete that."
    columns = {"Check": "{name}", "Result": "{result}", "Detail": "{detail}"}
    text = format_markdown(
        Table(f"The rehearsal of the preset {plan.config.preset}. {verdict}", rows, columns, [note])
    )
    rows = [{"run": name, "leads": runs[name].config.training.rollout[1], **measured[name]} for name in names]
    note = f"The median step after the first {WARM_UP_STEPS}, at the longest rollout. otter plan uses these."
    text += (
        "\n#" + format_markdown(Table("Measured in this rehearsal", rows, RUN_COLUMNS, [note]))
        if rows
        else ""
    )
    if rows := [{"precision": name, **record} for name, record in precisions.items()]:
        columns = {"Precision": "{precision}", "Seconds a step": "{seconds:.3g}", "Kernels": "{kernels}"}
        note = "On one device, with random fields. It says nothing about the skill in each precision."
        table = Table(f"A step of {BASE_RUN} in each precision", rows, columns | {"Error": "{error}"}, [note])
        text += "\n#" + format_markdown(table)
    with write_atomically(path := full_plan.results / "rehearsal.md") as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")
    logger.info("Wrote %s", path)
