"""Stores that are filled in-process, with the manifests of real jobs and placeholders for their results."""

from pathlib import Path

import yaml

from otter.artifacts.spec import Kind
from otter.artifacts.store import Status
from otter.pipeline.invocation import Invocation, open_plan
from otter.runtime.files import write_record


def open_test_plan(settings=None, targets=(), **command_line):
    """Open the plan of the working directory, after writing `settings` to its otter.yaml."""
    if settings is not None:
        Path("otter.yaml").write_text(yaml.safe_dump(settings))
    return open_plan(Invocation(command_line, targets=targets))


def complete_artifacts(plan, specs=None, forced=(), seconds=1):
    """Complete `specs` and their ancestors, by default all scores. Each run takes `seconds`."""
    specs = plan.artifacts.scores.values() if specs is None else specs
    needed = dict.fromkeys(ancestor for spec in specs for ancestor in (*spec.ancestors, spec))
    due = [s for s in needed if not plan.store.is_complete(s) or {*forced} & {s, *s.ancestors}]
    markers = {spec: plan.store.get_marker(spec) for spec in due}
    markers |= {
        spec: markers[spec] / "1of1by1" / "about.json" for spec in due if spec.kind is Kind.SCORE_PARTS
    }
    plan.store.begin(markers.values(), forced)
    for spec, marker in markers.items():
        write_record(
            marker, 1, {"seconds": seconds if spec.kind is Kind.TRAINING else 0, "devices": 1, "steps": 10**6}
        )
    return plan


def list_outdated(plan, specs):
    """Return the names in the mapping `specs` whose artifacts are not current."""
    return {name for name, spec in specs.items() if plan.store.get_status(spec) is not Status.CURRENT}
