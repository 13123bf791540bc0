"""The parameters of a scoring job. They affect the scores, so this file is part of the scoring stages."""

from otter.artifacts.inputs import FORECAST_DIGESTS
from otter.config.forecasts import ForecastFiles
from otter.core.jobs import ScoreJob, StoredSource
from otter.experiment.specs import list_network_files
from otter.pipeline.plan import Plan


def build_score_job(plan: Plan, name: str) -> ScoreJob:
    system, artifacts = plan.experiment.systems[name], plan.artifacts.systems[name]
    trials = (trial for run in system.runs for trial in run.trials)
    return ScoreJob(
        system=system.name,
        runs=tuple(map(plan.get_run_directory, system.runs)),
        members=system.members,
        dataset_path=plan.get_dataset_path(system.task),
        history=plan.experiment.get_history(system.task),
        protocol=artifacts.protocol,
        fused_kernels=(system.runs[0] if system.runs else plan.config).machine.fused_kernels,
        anomalies=not plan.experiment.variant.is_released,
        network_files=list_network_files(system.runs),
        quantiles=artifacts.quantiles,
        deviation=plan.store.get_marker(plan.artifacts.deviation) if artifacts.quantiles else None,
        stored=_build_stored_source(plan, name, system.stored) if system.stored else None,
        max_lead_hours=system.lead_hours,
        streams=artifacts.streams,
        trial_streams=dict(zip(map(plan.get_run_directory, trials), artifacts.trial_streams)),
    )


def _build_stored_source(plan: Plan, name: str, row: ForecastFiles) -> StoredSource:
    files = row.extract_section(ForecastFiles).model_copy(update={"fingerprint": plan.inputs.forecasts[name]})
    downloads = plan.directories[plan.artifacts.systems[name].parts] / "downloads"
    attempts, cache = plan.config.dataset.read_attempts, plan.store.root / FORECAST_DIGESTS
    return StoredSource(name=name, files=files, attempts=attempts, cache=cache, downloads=downloads)
