"""Check that the periods of the data leave a run at least one window in each split."""

from datetime import datetime, timedelta
from itertools import accumulate, pairwise

from otter.config.dataset import SPLITS, DatasetSettings
from otter.config.record import Period
from otter.experiment.specs import RunSpec
from otter.runtime.errors import OtterError

Span = tuple[datetime, datetime]


def intersect_spans(*spans: Span | Period | None) -> Span:
    ends = [(span.first, span.last) if isinstance(span, Period) else span for span in spans if span]
    return max(first for first, _ in ends), min(last for _, last in ends)


def compute_split_spans(settings: DatasetSettings, source_span: Span | None) -> dict[str, Span] | None:
    """Return each split's span, or None if neither `settings` nor `source_span` determines it."""
    total = intersect_spans(source_span, settings.period) if source_span or settings.period else None
    if settings.split:
        return {name: intersect_spans(period, total) for name, period in settings.split}
    if not total:
        return None
    edges = [total[0] + share * (total[1] - total[0]) for share in (0, *accumulate(settings.fractions))]
    return dict(zip(SPLITS, pairwise(edges)))


def check_windows(run: RunSpec, spans: dict[str, Span], step_hours: int) -> None:
    """Raise if `spans` are too short for `run`. Gaps and bad frames may still leave its job no window."""
    training = run.config.training
    requirements = {
        "train": (run.config.model.history + training.rollout[1], training.period),
        "validation": (training.validation_leads, None),
        "test": (1, None),
    }
    for split, (required, period) in requirements.items():
        first, last = intersect_spans(spans[split], period)
        if (available := max(0, (last - first) // timedelta(hours=step_hours) + 1)) < required:
            dates = "{:%Y-%m-%d} to {:%Y-%m-%d}".format(*spans[split])
            narrowed = f", which its training.period narrows to {period}" if period else ""
            raise OtterError(
                f"'{run.name}' needs {required} consecutive frames and has {available} in the {split} period "
                f"({dates}){narrowed}. Change dataset.period, dataset.split or the run's stage."
            )
