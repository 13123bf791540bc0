"""The only module of these tests that uses the planner. Its paths are relative to the working directory."""

from otter.config.load import load_config
from otter.pipeline.plan import Plan


def begin_artifact(plan, spec):
    """Write the manifest of `spec` and return the path of its marker, or None if it is already complete."""
    marker = plan.store.get_marker(spec)
    if marker.exists():
        return None
    plan.store.begin([marker])
    return marker


def begin_scores(plan, name):
    """Return the new score directory of the system `name`, or None if it is already complete."""
    marker = begin_artifact(plan, plan.artifacts.scores[name])
    return marker and marker.parent


class Report:
    """What the planner resolves a config to."""

    def __init__(self, preset="demo", **overrides):
        self.plan = plan = Plan(load_config(preset, overrides))
        self.config, self.experiment, self.runs = plan.config, plan.experiment, plan.experiment.runs

    @property
    def jobs(self):
        return self.plan.draw_jobs

    @property
    def default_jobs(self):
        return {name: self.jobs[name] for name in self.experiment.default_reports}

    def build_ablation_job(self, name):
        return self.plan.build_draw_job(self.experiment.comparison_reports[name])

    def get_run_key(self, name):
        return self.plan.artifacts.runs[name].key

    def get_score_directory(self, name):
        return self.plan.directories[self.plan.artifacts.scores[name]]

    def get_output_key(self, name):
        return self.plan.reports[name].key

    def begin_rivals(self):
        return self.plan.artifacts.rivals and begin_artifact(self.plan, self.plan.artifacts.rivals)
