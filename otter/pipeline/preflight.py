"""Cheap checks of sources, disks and SLURM, made before the first job so that none fails weeks later.

The checks import what they need, since each dry run imports this module.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from otter.config.dataset import Selection
from otter.config.record import Period
from otter.config.tasks import WEATHER
from otter.data.io.files import is_url, list_files
from otter.experiment.specs import RunSpec
from otter.experiment.variants import REHEARSAL_FRAMES
from otter.experiment.windows import check_windows, compute_split_spans, intersect_spans
from otter.pipeline import sbatch
from otter.pipeline.data_sizes import DataSizes, WeatherSize, measure_data_sizes
from otter.pipeline.disk import DiskUsage
from otter.pipeline.gpus import list_visible_gpus
from otter.pipeline.jobs import build_data_source, get_score_rule
from otter.pipeline.plan import Plan
from otter.runtime.errors import OtterError
from otter.runtime.files import read_record, redact_credentials
from otter.runtime.temporary import create_temporary_directory

ATTEMPTS = 3
NEGLIGIBLE_PARAMETERS = 10**8  # in all runs together: not worth loading torch to count them
SIMULATION_START = datetime(2000, 1, 1)


class Check(NamedTuple):
    name: str
    passed: bool
    detail: str


def run_check(name: str, check: Callable[[], str]) -> Check:
    try:
        return Check(name, True, redact_credentials(check()))
    except (OtterError, OSError) as error:
        return Check(name, False, redact_credentials(str(error)))


def check_planned_windows(plan: Plan, run: RunSpec) -> None:
    """Check the windows of `run`, if the config or the prepared data gives the dates."""
    settings, spans, step_hours = plan.config.dataset, None, plan.config.dataset.step_hours
    if run.task != WEATHER or plan.is_trained(run):
        return
    if (path := plan.get_dataset_path(WEATHER)).exists():
        step_hours = (record := read_record(path, 1))["task"]["step_hours"]
        spans = {name: intersect_spans(Period.model_validate(p)) for name, p in record["periods"].items()}
    elif plan.is_simulated(WEATHER) and settings.simulation:
        end = SIMULATION_START + timedelta(hours=6 * (settings.simulation.frames - 1))
        spans = compute_split_spans(settings, (SIMULATION_START, end))
    elif not plan.experiment.is_rehearsal:
        spans = compute_split_spans(settings, None)
    if spans and step_hours:
        check_windows(run, spans, step_hours)


def check_slurm_requests(requests: Iterable[tuple[str, Mapping[str, Any]]]) -> str:
    """Ask SLURM about each distinct one of `requests`, which are pairs of a rule and its resources."""
    distinct = {tuple(sbatch.build_options(resources)): rule for rule, resources in requests}
    for options, rule in distinct.items():
        if (result := sbatch.run_sbatch(["--test-only", *options], "#!/bin/sh\n")).returncode:
            raise OtterError(
                f"SLURM refuses what the rule {rule} asks for ({' '.join(options)}): "
                f"{' '.join(result.stderr.split())} Change the `cluster` section of otter.yaml."
            )
    return f"It accepts all {len(distinct)} kinds of request."


class Preflight:
    def __init__(self, plan: Plan, outputs: Collection[Path] | None) -> None:
        """Check for the jobs that write `outputs` or, with None, for all that is not made yet."""
        self.plan, self.outputs, experiment = plan, outputs, plan.experiment
        specs = {n: s for n, s in plan.artifacts.runs.items() if outputs or n not in experiment.optional_runs}
        runs = {s: experiment.runs[n] for n, s in specs.items() if self._is_due(plan.store.get_marker(s))}
        self.runs = [run for run in runs.values() if run.is_trained]
        self.needs_frames = self._is_due(plan.store.get_marker(plan.artifacts.frames))
        self.data_bytes = self.well_file_bytes = 0
        self.sizes: DataSizes = {}

    def _is_due(self, path: Path) -> bool:
        return not path.exists() if self.outputs is None else path in self.outputs

    def run(self) -> Iterator[Check]:
        """Where only the compute nodes have a network, their jobs are the first to open remote data."""
        plan, source = self.plan, build_data_source(self.plan)
        is_online = plan.config.dataset.download_on_login_node
        can_open = is_online if is_url(source.location) else self.outputs is None and source.content
        custom = [run for run in self.runs if run.config.code_references]
        # A custom network is tried at the size of the user's files.
        needs_size = source.content and any(run.task == WEATHER for run in custom)
        if (can_open and self.needs_frames) or (needs_size and not plan.get_dataset_path(WEATHER).exists()):
            yield run_check("The weather data", partial(self._check_weather, source.location))
        if custom:
            yield (check := run_check("Your own code", self._check_custom_code))
            if not check.passed:
                return
        if "speedy" in plan.artifacts.frames.stages and self._is_due(Path(source.location)):
            from otter.data.synthetic.speedy import check_jcm_version

            yield run_check("The simulation", check_jcm_version)
        for name, task in plan.inputs.tasks.items():
            if task.url and task.directory and is_online and (files := self._list_downloads(name)):
                yield run_check(
                    f"The files of {name}", partial(self._check_well, task.url, task.directory, files)
                )
        for name, row in ((name, plan.config.forecasts[name]) for name in plan.inputs.forecasts):
            if row and any(map(self._is_due, plan.list_score_parts(name))):
                yield run_check(f"forecasts.{name}.path", partial(self._check_forecast, name, row.path))
        if plan.artifacts.rivals and self._is_due(plan.store.get_marker(plan.artifacts.rivals)):
            yield run_check("The rivals' scores", self._check_rivals)
        yield run_check("Disk space", self._check_disk)

    def run_for_rehearsal(self, full_plan: Plan) -> Iterator[Check]:
        """Run the checks of `full_plan`, and check the disk space of this one."""
        full = Preflight(full_plan, None)
        yield from full.run()
        if (size := full.sizes.get(WEATHER)) and self.needs_frames:
            self.data_bytes += size.bytes * min(REHEARSAL_FRAMES, size.frame_count) // size.frame_count
        self.data_bytes += full.well_file_bytes * sum(
            len(self._list_downloads(t)) for t in self.plan.inputs.tasks
        )
        yield run_check("Disk space for the rehearsal", self._check_disk)

    def check_local_gpus(self) -> str:
        preset, count = self.plan.config.preset, len(list_visible_gpus())
        if not count and any(run.machine.needs_gpu for run in self.runs):
            raise OtterError(
                f"The {preset} preset trains for days on a GPU, and this machine has no GPU.\n"
                "  On a cluster:      snakemake --profile slurm rehearsal\n"
                f"  To see the cost:   otter plan --config preset={preset}\n"
                "  On this machine:   snakemake figures/pareto.pdf --config preset=demo"
            )
        for run in (run for run in self.runs if 0 < count < run.gpu_count):
            raise OtterError(
                f"'{run.name}' asks for {run.gpu_count} GPUs (machine.gpus), and there are {count}."
            )
        return f"GPUs on this machine: {count}."

    def _list_downloads(self, task: str) -> list[Path]:
        return [
            path
            for paths in self.plan.locate_task(task).files.values()
            for path in paths
            if self._is_due(path)
        ]

    def _check_custom_code(self) -> str:
        from otter.pipeline.projection import check_custom_runs

        check_custom_runs(self.plan, self.runs, measure_data_sizes(self.plan) | self.sizes)
        titles = dict.fromkeys(code.title for run in self.runs for code in run.config.code_references)
        return f"No error shows in {', '.join(titles)}."

    def _check_weather(self, location: str) -> str:
        from otter.data.io import remote
        from otter.data.io.catalogue import format_time
        from otter.data.io.reader import Reader, resolve_locations
        from otter.data.prepare.selection import select_layout

        settings = self.plan.config.dataset
        if is_url(location):
            urls = remote.retry_request(lambda: remote.expand_url(location), location, ATTEMPTS)
            if any(map(remote.is_file_url, urls)):
                return f"{location} lists {len(urls)} files. Their content is known once they are downloaded."
        reader = Reader(resolve_locations([location], Path(), ATTEMPTS), ATTEMPTS)
        layout = select_layout(
            reader.scan(settings.member, analyses=True), settings.extract_section(Selection)
        )
        task, times = layout.task, layout.times
        spans = compute_split_spans(settings, tuple(times[[0, -1]].astype("datetime64[s]").tolist()))
        assert spans
        for run in (run for run in self.runs if run.task == WEATHER):
            check_windows(run, spans, task.step_hours)
        self.sizes[WEATHER] = size = WeatherSize.from_spans(task, len(times), spans)
        stored = sum(1 for _ in self.plan.directories[self.plan.artifacts.frames].glob("*.zarr/state/[0-9]*"))
        self.data_bytes += size.bytes * (len(times) - stored) // len(times)
        first, last = map(format_time, times[[0, -1]])
        return f"{location} has {len(task.channels)} channels from {first} to {last}."

    def _check_well(self, url: str, directory: Path, files: list[Path]) -> str:
        from otter.data.io import remote

        def fetch_size(path: Path) -> int:
            file_url = remote.join_url(url, str(path.relative_to(directory)))
            return remote.retry_request(lambda: remote.fetch_size(file_url), file_url, ATTEMPTS)

        with ThreadPoolExecutor(4) as pool:
            total = sum(pool.map(fetch_size, files))
        self.data_bytes, self.well_file_bytes = self.data_bytes + total, total // len(files)
        return f"{url} has all {len(files)} files, of {total / 1e9:,.1f} GB."

    def _check_forecast(self, name: str, path: str) -> str:
        from otter.data.io import remote
        from otter.data.io.reader import Reader

        if not is_url(path):
            return f"{path} has {len(list_files(path))} files or stores."
        if get_score_rule(self.plan, name) != "score_remote":
            return f"{path} is left to the compute nodes."
        urls = remote.retry_request(lambda: remote.expand_url(path), path, ATTEMPTS)
        stores = Reader(
            {redact_credentials(url): url for url in urls if not remote.is_file_url(url)}, ATTEMPTS
        )
        stores.scan(ensemble=True, any_field=True)
        return f"{path} has {len(urls)} files or stores."

    def _check_rivals(self) -> str:
        from otter.reporting.rivals import Rivals, collect_rivals

        report, headline = self.plan.config.report, self.plan.config.scoring.headline
        with create_temporary_directory() as directory:
            path = directory / "rivals.csv"
            collect_rivals(str(report.rivals), report.rivals_grid, report.rivals_year, headline, path)
            models = {model for scores in Rivals.read_csv(path).scores.values() for model in scores}
        return f"{report.rivals} has {len(models)} models."

    def _check_disk(self) -> str:
        models = [run.config.model for run in self.runs]
        counts = [12 * model.layer_count * model.width**2 for model in models]
        if sum(counts) > NEGLIGIBLE_PARAMETERS or any(model.network for model in models):
            from otter.pipeline.projection import measure_model

            sizes = measure_data_sizes(self.plan) | self.sizes
            counts = [measure_model(r, sizes)[0] if r.task in sizes else n for r, n in zip(self.runs, counts)]
        lines = []
        for path, needed, free in DiskUsage.from_plan(self.plan, self.data_bytes, counts).group_by_disk(
            self.plan
        ):
            lines.append(f"{path} needs {needed / 1e9:,.1f} GB more, and has {free / 1e9:,.1f} GB free.")
            if needed > free:
                raise OtterError(f"There is too little disk: {lines[-1]} Make room, or set cluster.scratch.")
        return " ".join(lines)
