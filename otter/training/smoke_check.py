"""Run a custom network and loss once on random data, to find errors before any job is submitted."""

import re
import traceback
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from otter.config.run import RunConfig
from otter.core.task import Statistics, Task
from otter.data.synthetic.noise import create_random_batch
from otter.model.custom_network import CustomNetwork
from otter.model.forecaster import Forecaster
from otter.model.randomness import RandomState, derive_member_keys, fork_random_state
from otter.model.user_code import format_definition, format_user_frames
from otter.runtime.errors import OtterError
from otter.training.custom_code import require_restorable
from otter.training.fine_tuning import require_same_tensors
from otter.training.loss import Loss

CPU = torch.device("cpu")


class _NonFiniteTracer(TorchFunctionMode):
    """Records the user frames of the first NaN and of the first infinity, which is legitimate in a mask."""

    nan_frames = infinity_frames = ""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        skip = self.nan_frames or "empty" in getattr(func, "__name__", "")  # uninitialised memory
        if isinstance(result, Tensor) and not (skip or result.isfinite().all()):
            frames = format_user_frames((frame.filename, frame.lineno) for frame in traceback.extract_stack())
            self.nan_frames = frames if result.isnan().any() else ""
            self.infinity_frames = self.infinity_frames or frames
        return result


def check_custom_code(run: RunConfig, parent: RunConfig | None, task: Task, statistics: Statistics) -> None:
    """Check the code of `run` on the CPU. If only the loss is custom, no network is built."""
    with fork_random_state(0, CPU), torch.enable_grad():
        loss, members = Loss(task, run.training, CPU), run.training.members
        batch = create_random_batch(task, min(2, run.training.batch), run.model.history, 1, CPU)
        truth, title = batch.target[:, 0], " with ".join(code.title for code in run.code_references)
        location = format_definition(loss.custom_function)
        if not run.model.network:
            leaf = nn.Parameter(torch.randn(len(truth), members, *truth.shape[1:]))
            _check_loss(lambda: loss(leaf, truth), [leaf], title, location)
            return
        forecaster = Forecaster(run.model, task, statistics)
        network, state = forecaster.network, RandomState(0, derive_member_keys(batch.hours, range(members)))
        assert isinstance(network, CustomNetwork)
        if parent and parent.model.options != run.model.options:
            parent_weights = Forecaster(parent.model, task, statistics).network.state_dict()
            require_same_tensors(network.state_dict(), parent_weights, "With these options it", "its parent")
        weights, location = list(network.parameters()), format_definition(network.module) + location
        _check_loss(lambda: loss(next(forecaster.rollout(batch, 1, state)), truth), weights, title, location)
        network.require_stochastic(members)
        with torch.no_grad():
            next(forecaster.rollout(batch, 1, state if members > 1 else None))
        require_restorable(run, task, statistics)


def _check_loss(
    compute: Callable[[], Tensor], weights: list[nn.Parameter], title: str, location: str
) -> None:
    if not (loss := compute()).isfinite():
        with _NonFiniteTracer() as tracer:
            compute()
        frames = tracer.nan_frames or tracer.infinity_frames or location
        raise OtterError(f"{title} gives {float(loss.detach())} for normally distributed z-scores.{frames}")
    try:
        if loss.requires_grad:
            loss.backward()
    except Exception as error:
        frames, reason = _trace_backward(compute) or location, str(error).partition(" Hint:")[0]
        raise OtterError(f"The backward pass of {title} failed.{frames}\n  {reason}") from None
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    if not all(gradient.isfinite().all() for gradient in gradients):
        raise OtterError(f"The gradient of {title} is not finite.{_trace_backward(compute) or location}")
    if not any(gradient.any() for gradient in gradients):
        raise OtterError(
            f"{title} gives no gradient, so training would have no effect. Look for detach(), no_grad(), "
            f"NumPy, rounding or a comparison.{location}"
        )


def _trace_backward(compute: Callable[[], Tensor]) -> str:
    """Return the user frames of the operation whose derivative fails, which torch gives only in a warning."""
    with warnings.catch_warnings(record=True) as caught, torch.autograd.set_detect_anomaly(True):
        warnings.simplefilter("always")
        try:
            compute().backward()
        except Exception:
            frames = re.findall(r'File "(.*)", line (\d+)', "\n".join(str(item.message) for item in caught))
            return format_user_frames((file, int(line)) for file, line in frames)
    return ""
