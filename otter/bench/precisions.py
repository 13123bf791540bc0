"""Time a run's training step in each precision that a device has, for the rehearsal."""

import logging
from typing import Any

import torch

from otter.bench.steps import Case, measure_steps
from otter.config.load import ConfigError, merge_layers, validate_record
from otter.config.run import RunConfig
from otter.core.task import Task
from otter.kernels.engine import list_precisions
from otter.runtime.errors import OtterError

logger = logging.getLogger(__name__)
REPEATS = 4


def time_precisions(settings: RunConfig, task: Task, device: torch.device) -> dict[str, dict[str, Any]]:
    """Return, for each precision that suits `settings`, its `seconds` and `kernels`, or its `error`."""
    records: dict[str, dict[str, Any]] = {}
    for precision in list_precisions(device):
        if precision == "int8" and device.type == "cpu":  # it is only a reference there
            continue
        try:
            run = validate_record(
                RunConfig, merge_layers(settings.to_dict(), {"training": {"precision": precision}})
            )
        except ConfigError:
            continue
        case = Case(run, task.shape, len(task.channels), len(task.statics), run.training.rollout[1])
        try:
            record = measure_steps(case, device, REPEATS)
            records[precision] = {key: record[key] for key in ("seconds", "kernels")}
        except (
            OtterError,
            RuntimeError,
        ) as error:  # a precision that the config does not use fails no rehearsal
            logger.warning("The step in %s failed: %s", precision, error)
            records[precision] = {"error": str(error).partition("\n")[0]}
    return records
