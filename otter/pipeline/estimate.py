"""`otter plan`: the jobs that a target needs, what they will cost, and what is already done."""

import heapq
import math
import re
import statistics
import subprocess
import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from otter.artifacts.spec import ArtifactSpec
from otter.config.load import load_preset
from otter.config.schema import BASE_RUN
from otter.config.tasks import WEATHER
from otter.data.io.files import is_url
from otter.experiment.specs import RunSpec, Variant
from otter.pipeline import projection
from otter.pipeline.data_sizes import DataSizes, TrajectorySize, WeatherSize, measure_data_sizes
from otter.pipeline.disk import DiskUsage
from otter.pipeline.jobs import count_slices
from otter.pipeline.measurements import is_a100, read_measurements
from otter.pipeline.plan import Plan
from otter.pipeline.rehearsal import digest_step_settings
from otter.pipeline.sharing import SharedScoring
from otter.runtime.errors import OtterError
from otter.weights.source import is_on_hub

Job = tuple[str, str]  # its rule, and the wildcard that names its artifact
NATIVE_CELLS = 1440 * 721
SOURCE_CHUNK_FRAMES = 8  # in WeatherBench 2's store at 240x121


def list_jobs(arguments: Sequence[str]) -> list[Job]:
    """Return the jobs of a dry run with `arguments`. Snakemake alone decides what has to run."""
    command = [sys.executable, "-m", "snakemake", *arguments, "--dry-run", "--nocolor"]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    if result.returncode:
        raise OtterError("Snakemake cannot plan this:\n" + "\n".join(result.stdout.splitlines()[-8:]))
    entries = re.findall(r"^(?:local)?rule (\w+):\n((?:    .*\n)+)", result.stdout, re.MULTILINE)
    return [
        (rule, "".join(re.findall(r"\n    wildcards: (?:kind=\w+, )?\w+=([^,\n]+)", entry)))
        for rule, entry in entries
    ]


def format_estimate(plan: Plan, jobs: list[Job], gpu_count: int) -> Iterator[str]:
    yield from plan.list_notes()
    yield f"Data prepared: {'yes' if plan.store.is_complete(plan.artifacts.split) else 'no'}"
    for verb, specs in (("trained", plan.artifacts.runs), ("scored", plan.artifacts.scores)):
        complete = ", ".join(name for name, spec in specs.items() if plan.store.is_complete(spec))
        yield f"Already {verb}: {complete or 'nothing'}"
    yield f"\nJobs to run: {len(jobs)}"
    yield from (f"  {count:4} {rule}" for rule, count in Counter(rule for rule, _ in jobs).items())
    sizes, runs = measure_data_sizes(plan), _list_runs(plan, jobs, "train")
    projection.check_custom_runs(plan, runs, sizes)
    if unknown := [task for task in plan.artifacts.datasets if task not in sizes]:
        targets = " ".join("data" if task == WEATHER else f"index_{task}" for task in unknown)
        if jobs:
            yield f"\nCosts depend on the size of the data. Prepare it first, with the target `{targets}`."
        return
    yield from _format_time(plan, sizes, jobs, runs, gpu_count)
    if plan.experiment.variant is Variant.SAMPLE:
        yield from _format_cpu_time(plan, sizes)
    yield from _format_space(plan, sizes, jobs, runs)


def _list_runs(plan: Plan, jobs: list[Job], rule: str) -> list[RunSpec]:
    return [run for directory, run in plan.runs_by_directory.items() if (rule, directory) in jobs]


class _Prices:
    """GPU-hours by a rehearsal's step times where there are any, and else by the projection for an H100."""

    def __init__(self, plan: Plan, sizes: DataSizes) -> None:
        self.plan, self.sizes, self.measurements = plan, sizes, read_measurements(plan.store)
        ratios = [
            self.estimate_training_hours(run) / projection.project_training_hours(run, sizes)
            for run in plan.experiment.runs.values()
            if run.is_trained and not run.config.model.network and run.task in sizes
            if (measurement := self.get_measurement(run)) and is_a100(measurement["device"])
        ]
        # A100-hours in a projected hour.
        self.factor = statistics.median(ratios) if ratios else plan.config.report.a100_factors.get("H100")
        self.basis = "as the rehearsal measured" if ratios else "which is assumed"

    def get_measurement(self, run: RunSpec) -> dict[str, Any] | None:
        return self.measurements.get(digest_step_settings(self.plan, run))

    def estimate_training_hours(self, run: RunSpec, share: float = 1, factor: float = 1) -> float:
        """Return the GPU-hours of `share` of `run`: on the rehearsal's device, or else on one that is
        `factor` times as slow as an H100. A job's start-up takes as long with any GPU.
        """
        if not (measurement := self.get_measurement(run)):
            hours = factor * share * projection.project_training_hours(run, self.sizes)
            return hours + projection.START_HOURS * run.gpu_count
        training, steps = run.config.training, projection.count_training_steps(run, self.sizes)
        seconds: float = measurement["step_seconds"] * training.mean_leads / training.rollout[1]
        return share * steps * seconds * run.gpu_count / 3600

    def get_finished_share(self, run: RunSpec) -> float:
        steps = projection.count_training_steps(run, self.sizes)
        checkpoints = self.plan.get_run_directory(run).glob("resume/step-*")
        return max((int(path.stem.removeprefix("step-")) / steps for path in checkpoints), default=0.0)

    def estimate_scoring_hours(self, scores: Collection[ArtifactSpec], factor: float = 1) -> float:
        """Return the projected GPU-hours of the missing parts of `scores`, with each member forecast once."""
        plan, sharing, total = self.plan, SharedScoring(self.plan, scores), 0.0
        for name in set(map(plan.get_system_name, scores)):
            parts = plan.list_score_parts(name) * bool(plan.experiment.systems[name].runs)
            for part in (part for part in parts if sharing.get_host(part) == part and not part.exists()):
                hours = projection.project_scoring_hours([name, *sharing.get_guests(part)], plan, self.sizes)
                total += factor * hours / len(parts) + projection.START_HOURS
        return total


def describe_report_costs(plan: Plan, names: Iterable[str]) -> dict[str, str]:
    """Return a sentence on what remains to be done for each of the reports `names`, taken by itself."""
    sizes, costs = measure_data_sizes(plan), {}
    prices = _Prices(plan, sizes)
    factor, default_device = prices.factor or 1, "an A100" if prices.factor else "an H100"
    for name in names:
        missing = {spec for spec in plan.reports[name].inputs if not plan.store.is_complete(spec)}
        needed = {spec for direct in missing for spec in direct.ancestors if not plan.store.is_complete(spec)}
        runs = [
            r
            for r in plan.runs_by_directory.values()
            if r.is_trained and plan.artifacts.runs[r.name] in needed
        ]
        scores = [spec for spec in missing if spec.kind.is_scores]
        costs[name] = f"Runs to train: {len(runs)}. Systems to score: {len(scores)}. "
        if not {plan.experiment.reports[name].task or WEATHER} <= sizes.keys():
            costs[name] += f"Once the data is prepared, `otter plan {name}` gives the time."
            continue
        hours = defaultdict(float, {default_device: prices.estimate_scoring_hours(scores, factor)})
        for run in runs:
            device = (prices.get_measurement(run) or {"device": default_device})["device"]
            hours[device] += prices.estimate_training_hours(run, 1 - prices.get_finished_share(run), factor)
        costs[name] += f"About {' and '.join(f'{n:,.1f} hours on {device}' for device, n in hours.items())}."
    return costs


def _format_time(
    plan: Plan, sizes: DataSizes, jobs: list[Job], runs: list[RunSpec], gpus: int
) -> Iterator[str]:
    prices, projected, measured = _Prices(plan, sizes), 0.0, defaultdict[str, float](float)
    gpu_hours, durations = dict[ArtifactSpec, float](), dict[ArtifactSpec, tuple[float, int]]()
    a100_hours, factor, width = 0.0, prices.factor, max([28, *(len(run.name) + 2 for run in runs)])
    if runs:
        yield f"\n{'To train':{width}}{'steps':>8}{'done':>8}{'GPU-hours left':>16}{'GiB':>6}  from"
    for run in runs:
        steps, share = projection.count_training_steps(run, sizes), prices.get_finished_share(run)
        hours = prices.estimate_training_hours(run, 1 - share)
        if measurement := prices.get_measurement(run):
            measured[measurement["device"]] += hours
            memory, origin = measurement["memory_gib"], "the rehearsal"
        else:
            projected += hours
            memory, origin = projection.project_min_memory(run, sizes) / 2**30, "H100 projection"
        gpu_hours[spec := plan.artifacts.runs[run.name]] = hours
        slow_hours = prices.estimate_training_hours(run, 1 - share, factor or 1)
        durations[spec] = slow_hours / run.gpu_count, run.gpu_count
        a100_hours += 0 if measurement else slow_hours
        yield f"{run.name:{width}}{steps:8}{share:8.0%}{hours:16.2f}{memory:6.0f}  {origin}"
    if runs:
        yield "GiB is the memory of each GPU: the peak in the rehearsal, or the least that is projected."
    if any(run.config.model.network and not prices.get_measurement(run) for run in runs):
        yield "Your own network is projected at the U-Net's speed, which few reach. A rehearsal measures it."
    yield from _format_recipes(plan, gpu_hours)
    merged = {directory for rule, directory in jobs if rule == "merge_scores"}
    scores = {spec for spec in plan.artifacts.scores.values() if plan.directories[spec].name in merged}
    scoring, slow_scoring = (prices.estimate_scoring_hours(scores, f) for f in (1, factor or 1))
    yield ""
    for device, total in measured.items():
        yield f"At the rehearsal's step times: {total:,.1f} hours of training on {device}."
    yield from _format_precisions(prices, sum(measured.values()))
    total, a100_hours = projected + scoring, a100_hours + slow_scoring
    yield f"Projected GPU time: {total:,.1f} H100-hours ({projected:,.1f} training, {scoring:,.1f} scoring),"
    if factor:
        yield f"  or {a100_hours:,.1f} A100-hours if an H100 is worth {factor:.3g} A100s, {prices.basis}."
    gpus = max([gpus, *(run.gpu_count for run in runs)])
    days = (simulate_schedule(durations, gpus) + slow_scoring / gpus) / 24
    kind = "those GPUs" if measured else "the A100s" if factor else "the H100s"
    yield f"Elapsed on {gpus} of {kind} (--gpus), with no wait in a queue: {days:,.1f} days"


def _format_cpu_time(plan: Plan, sizes: DataSizes) -> Iterator[str]:
    scoring = plan.config.scoring
    step_count = sizes[WEATHER].count_forecast_steps(scoring, scoring.lead_hours)
    for name, run in plan.experiment.runs.items():
        if not plan.store.is_complete(plan.artifacts.scores[name]):
            flops, (fast, slow) = projection.measure_model(run, sizes).flops, projection.CPU_RATES
            low, high = (step_count * flops / rate / 3600 for rate in (fast, slow))
            rates = f"{fast / 1e9:.0f} to {slow / 1e9:.0f}"
            yield f"Without a GPU: {step_count} steps of {flops / 1e12:.2g} TFLOP,"
            yield f"  or {low:.1f} to {high:.1f} hours at an assumed {rates} GFLOP/s."


def _format_precisions(prices: _Prices, measured_hours: float) -> Iterator[str]:
    """Scale `measured_hours` by the rehearsal's step times of the base in the other precisions."""
    base = prices.plan.experiment.runs.get(BASE_RUN)
    records = ((base and prices.get_measurement(base)) or {}).get("precisions", {})
    seconds = {precision: record["seconds"] for precision, record in records.items() if "seconds" in record}
    if base and measured_hours and (current := seconds.pop(base.config.training.precision, None)):
        for precision, step_seconds in seconds.items():
            hours = measured_hours * step_seconds / current
            yield f"With training.precision: {precision}, {hours:,.1f} hours, at the ratio of base's steps."


def _format_recipes(plan: Plan, gpu_hours: Mapping[ArtifactSpec, float]) -> Iterator[str]:
    """Price the weather models of both recipes, without ablations, further seeds and the user's rows."""
    chains: dict[bool, set[ArtifactSpec]] = {False: set(), True: set()}
    roots = []
    for run in (run for name, run in plan.experiment.runs.items() if name in load_preset("paper").runs):
        if run.task == WEATHER and "alternative" not in run.tags:
            specs = (plan.artifacts.runs[trial.name] for r in run.lineage for trial in r.sweep or [r])
            chains["ours" in run.tags] |= gpu_hours.keys() & specs
            roots += [run.lineage[0].name] * ("ours" in run.tags)
    if all(chains.values()):
        paper_hours, our_hours = (sum(gpu_hours[spec] for spec in chain) for chain in chains.values())
        yield f"\nThe paper's chain, without its ablations: {paper_hours:,.1f} GPU-hours of training left."
        yield f"Our chain, from `{roots[0]}`: {our_hours:,.1f} GPU-hours of training left."


def simulate_schedule(runs: Mapping[ArtifactSpec, tuple[float, int]], free_gpus: int) -> float:
    """Return the elapsed hours of `runs`, given their hours and GPUs. The longest chain starts first."""
    blockers = {run: runs.keys() & run.ancestors for run in runs}
    finish = {run: sum(runs[step][0] for step in (run, *blockers[run])) for run in runs}
    waiting = sorted(runs, key=lambda run: -max(finish[r] for r in runs if run in (r, *blockers[r])))
    running, now = list[tuple[float, str, ArtifactSpec]](), 0.0
    while waiting or running:
        for run in list(waiting):
            if not blockers[run] and runs[run][1] <= free_gpus:
                heapq.heappush(running, (now + runs[run][0], run.key, run))
                waiting.remove(run)
                free_gpus -= runs[run][1]
        now, _, finished = heapq.heappop(running)
        free_gpus += runs[finished][1]
        blockers = {run: others - {finished} for run, others in blockers.items()}
    return now


def _format_space(plan: Plan, sizes: DataSizes, jobs: list[Job], runs: list[RunSpec]) -> Iterator[str]:
    counts, weather = Counter(rule for rule, _ in jobs), sizes[WEATHER]
    assert isinstance(weather, WeatherSize)
    data = counts["regrid"] / count_slices(plan) * weather.bytes
    expansion = NATIVE_CELLS / math.prod(weather.fields.shape) if plan.config.source == "native" else 1
    if periods := plan.config.dataset.subperiods:  # each is read in whole chunks
        expansion *= 1 + len(periods) * SOURCE_CHUNK_FRAMES / weather.frame_count * (expansion == 1)
    download = data * expansion * is_url(plan.inputs.weather.location or "")
    for task, size in sizes.items():
        if isinstance(size, TrajectorySize):  # these files are read where they are downloaded
            download += (fetched := counts[f"download_{task}"] * size.file_bytes)
            data += fetched + counts[f"simulate_{task}"] * size.bytes
    usage = DiskUsage.from_plan(plan, data, [projection.measure_model(run, sizes)[0] for run in runs])
    for run in _list_runs(plan, jobs, "import_weights"):
        weights = 4 * projection.measure_model(run, sizes).parameter_count
        usage = usage._replace(weights=usage.weights + (2 if plan.public.owns_figures else 1) * weights)
        if run.weights and is_on_hub(run.weights.source):
            download += weights
            yield f"'{run.name}' should have {weights / 1e9:,.1f} GB, which the hub's cache keeps too."
    yield f"Download: up to {download / 1e9:,.1f} GB (its size uncompressed)"
    yield f"More disk: {data / 1e9:,.1f} GB of data, {usage.weights / 1e9:,.1f} GB of weights,"
    yield f"  and up to {usage.checkpoints / 1e9:,.1f} GB of checkpoints for each run in progress"
    for path, needed, free in usage.group_by_disk(plan):
        verdict = "That suffices" if needed <= free else "That is too little"
        yield f"{path} has {free / 1e9:,.1f} GB free. {verdict} for {needed / 1e9:,.1f} GB."
