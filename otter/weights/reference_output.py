"""A sample of a network's output, which shows whether edited source code still computes the same function."""

import numpy as np
import torch

from otter.core.batch import Batch
from otter.model.forecaster import Forecaster
from otter.model.randomness import RandomState, derive_member_keys

SAMPLE_COUNT, START_HOURS = 256, 350_001.0
TOLERANCE = 2e-4  # relative RMS difference; it allows for float32 rounding on another device
CUSTOM_TOLERANCE = 5e-3  # a custom network may compute in 16 bits


@torch.no_grad()
def compute_reference_output(forecaster: Forecaster) -> list[float]:
    """Return sampled values of the normalised increment of one step from a seeded input, without TF32.

    Weights files store the result, so the input and the sampling must never change.
    """
    moments, generator = forecaster.statistics, np.random.RandomState(0)

    def draw_fields(mean: np.ndarray | float, std: np.ndarray) -> np.ndarray:
        noise = generator.standard_normal((*forecaster.task.shape, len(std)))
        return np.moveaxis(mean + std * noise, -1, 0).astype(np.float32)

    # Frames differ by a typical step's change, as `history_differences` expects.
    state = draw_fields(moments.mean, moments.std)
    frames = [state + draw_fields(0, moments.increment_std) for _ in range(forecaster.model.history)]
    arrays = np.stack(frames), draw_fields(moments.static_mean, moments.static_std), np.array(START_HOURS)
    history, static, hours = (torch.as_tensor(x, device=forecaster.device)[None].contiguous() for x in arrays)
    # Fixed noise and no DropPath.
    random_state: RandomState | None = RandomState(0, derive_member_keys(hours, range(1)))
    if forecaster.model.network:  # the masks of torch's dropout depend on the processor
        random_state = None
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    previous_flags = matmul.allow_tf32, cudnn.allow_tf32
    matmul.allow_tf32 = cudnn.allow_tf32 = False
    try:
        (output,) = forecaster.rollout(Batch(history, static, hours, history[:, :0]), 1, random_state)
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = previous_flags
    increment = (output - forecaster.normalise(history[:, -1:])).flatten().cpu().numpy()
    return list(increment[generator.randint(len(increment), size=SAMPLE_COUNT)].tolist())


def measure_difference(actual: list[float], expected: list[float]) -> float:
    """Return the relative RMS difference of two reference outputs. Non-finite values count as zero."""
    a, b = np.nan_to_num([actual, expected], posinf=0, neginf=0)
    return float(np.linalg.norm(a - b)) / max(float(np.linalg.norm(b)), 1e-30)
