"""Give each run one random stream for its members, so that all systems with that run have the same ones."""

from collections.abc import Mapping, Sequence
from itertools import count

from otter.artifacts.spec import ArtifactSpec
from otter.config.load import load_preset
from otter.experiment.specs import Experiment


def assign_streams(experiment: Experiment, runs: Mapping[str, ArtifactSpec]) -> dict[ArtifactSpec, int]:
    """Return the stream of each run that a deep ensemble pools. Every other run has stream 0.

    The preset's ensembles count even if they are disabled, so that disabling one changes no score.
    """
    streams: dict[ArtifactSpec, int] = {}
    rows = [*load_preset("paper").ensembles.values(), *experiment.config.ensembles.values()]
    for name in dict.fromkeys(row.of for row in rows if row and row.pooled and row.of in experiment.runs):
        if (run := experiment.runs[name]).config.training.is_ensemble and experiment.config.bundle_format > 1:
            pool = [runs[trial.name] for trial in run.sweep]
            streams = dict(zip(pool, choose_distinct_streams(pool, streams))) | streams
    return streams


def choose_distinct_streams(pool: Sequence[ArtifactSpec], streams: Mapping[ArtifactSpec, int]) -> list[int]:
    """Return the `streams` of `pool` where they differ, and else the lowest free ones.

    With one stream, two runs would draw the same dropout masks, and their members would be correlated.
    """
    owners = {streams[run]: index for index, run in reversed(list(enumerate(pool))) if run in streams}
    assigned, free = (
        {index: stream for stream, index in owners.items()},
        (s for s in count() if s not in owners),
    )
    return [assigned[index] if index in assigned else next(free) for index in range(len(pool))]
