from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from otter.core.batch import Batch
from otter.core.task import Statistics
from otter.runtime.errors import OtterError
from otter.training.fine_tuning import load_parent, remap_channels, resize_patch_weights
from otter.weights.checkpoint import Checkpoint
from tests.inference.models import MEAN, MOMENTS, STD, write_model


def test_shared_channels_are_forecast_as_before_and_new_ones_have_no_effect(tmp_path):
    fields = list(MOMENTS)
    parent = Checkpoint.load(write_model(tmp_path / "parent", channels=[fields[n] for n in (0, 2, 3, 4)]))
    task = Checkpoint.load(write_model(tmp_path / "child", channels=[fields[n] for n in (0, 1, 3, 4)])).task
    task = task.model_copy(update={"statics": ("geopotential_at_surface", "land_sea_mask")})
    child = remap_channels(parent, task, Statistics(*np.full((3, 4), 7.0), *np.full((2, 2), 7.0)), "parent")
    assert child.statistics.mean.tolist() == [MEAN[0], 7, MEAN[3], MEAN[4]]
    assert child.statistics.static_std.tolist() == [7, 1]

    def forecast_one_step(checkpoint, history, static):
        batch = Batch(history, static, torch.zeros(1).double(), history[:, :0])
        return next(checkpoint.build_forecaster(torch.device("cpu")).rollout(batch, 1))[0, 0]

    mean, std = (torch.tensor(x[[0, 2, 3, 4], None, None]).float() for x in (MEAN, STD))
    history, static = mean + std * torch.randn(1, 4, 4, 7, 12), torch.randn(1, 2, 7, 12)
    history[:, :, 1] = mean[1]  # of the channel that the child lacks
    before = forecast_one_step(parent, history, static[:, 1:])
    history[:, :, 1] = torch.randn(4, 7, 12)  # in the child, the new one
    after = forecast_one_step(child, history, static)
    torch.testing.assert_close(after[[0, 2, 3]], before[[0, 2, 3]])
    torch.testing.assert_close(after[1], (history[0, -1, 1] - 7) / 7)


def test_another_grid_is_rejected(tmp_path):
    parent, other = (Checkpoint.load(write_model(tmp_path / grid, grid=grid)) for grid in ("12x7", "16x9"))
    with pytest.raises(OtterError, match="it has 12x7"):
        remap_channels(parent, other.task, other.statistics, "parent")


@pytest.mark.parametrize(("old", "new"), [(2, 1), (4, 2), (3, 2), (1, 2)])
def test_resizing_the_patch_preserves_tokens_and_mean_output_of_uniform_fields(old, new):
    torch.manual_seed(0)
    weights = {f"{name}.weight": torch.randn(5, 3, old + 1, old) for name in ("embed", "head")}
    fields, tokens = torch.randn(1, 3, 1, 1).expand(1, 3, 13, 12), torch.randn(1, 5, 1, 1)

    def apply_weights(weights, patch):
        embedded = F.conv2d(fields, weights["embed.weight"], stride=patch)
        output = F.conv_transpose2d(tokens.expand(1, 5, 4, 4), weights["head.weight"], stride=patch)
        return embedded[..., 0, 0], output[..., patch : 3 * patch, :].mean((2, 3))

    torch.testing.assert_close(
        apply_weights(resize_patch_weights(weights, old, new), new), apply_weights(weights, old)
    )


def test_halving_the_patch_keeps_northern_and_southern_weights_separate():
    kernel = torch.tensor([[[[1.0, 2], [10, 20], [100, 200]]]])
    halved = resize_patch_weights({"embed.weight": kernel, "head.weight": kernel}, 2, 1)
    assert halved["embed.weight"].flatten().tolist() == [18, 315]


def test_dropping_a_parents_channels_needs_the_setting(tmp_path):
    fields = list(MOMENTS)
    parent = write_model(tmp_path / "parent", channels=fields[:4])
    child = Checkpoint.load(write_model(tmp_path / "child", channels=fields[:2]))

    def load_adapted_parent(task, **changes):
        training = child.settings.training.model_copy(update=changes)
        settings = child.settings.model_copy(update={"training": training})
        return load_parent(SimpleNamespace(parent=parent, settings=settings), task, child.statistics)

    dropped = ", ".join(channel.name for channel in Checkpoint.load(parent).task.channels[2:])
    with pytest.raises(OtterError, match=f"lacks 2 of the 5 fields .*: {dropped}. .*drop_parent_channels"):
        load_adapted_parent(child.task)
    assert load_adapted_parent(child.task, drop_parent_channels=True).task == child.task
