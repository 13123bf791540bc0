"""Infer the architecture of a model in the upstream layout from its config and its tensors' shapes.

The config is an unresolved Hydra file. References in it are followed, and nothing is evaluated.
"""

import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from otter.config.load import load_config, read_yaml, validate_record
from otter.config.record import Period
from otter.config.run import RunConfig
from otter.config.variables import VARIABLES
from otter.runtime.errors import OtterError
from otter.weights.source import ModelFiles

PREFIX, NETWORK = "backbone_network.", "model.backbone_network"
STATICS = [name for name, variable in VARIABLES.items() if variable.in_paper and variable.kind == "static"]
DEFAULT_STATISTICS = "era5_240x121"
HARMONICS, FOURIER = "SphericalHarmonicsEmbedding", "SpatialEmbedding"
MAX_REFERENCES = 100
_REQUIRED: Any = object()


class HydraConfig:
    def __init__(self, values: dict[str, Any], origin: Path) -> None:
        self.values, self.origin = values, origin

    def get(self, path: str, kind: Any, default: Any = _REQUIRED) -> Any:
        """Return the value of type `kind` at a `path` such as `a.b[0]`, or `default` if absent or null."""
        value = self._resolve_path(path, [MAX_REFERENCES])
        if value is None and default is not _REQUIRED:
            return default
        if isinstance(value, str) and "${" in value:
            raise OtterError(f"{self.origin}: {path} is {value}, and otter evaluates nothing. Use a literal.")
        if value is None or not isinstance(value, kind):
            problem = "is missing" if value is None else f"cannot be {value!r}"
            raise OtterError(f"{self.origin}: {path} {problem}.")
        return value

    def get_list(self, path: str, kind: Any) -> list[Any]:
        return [self.get(f"{path}[{index}]", kind) for index in range(len(self.get(path, list, [])))]

    def create_error(self, feature: str) -> OtterError:
        return OtterError(f"{self.origin}: otter cannot compute {feature}.")

    def _resolve_path(self, path: str, budget: list[int]) -> Any:
        value: Any = self.values
        parts = re.findall(r"[^.\[\]]+", path)
        for depth, part in enumerate(parts):
            if isinstance(value, list):
                value = dict(zip(map(str, range(len(value))), value))
            if not isinstance(value, dict):
                return value if isinstance(value, str) and "${" in value else None
            value = value.get(part)
            if isinstance(value, str) and (reference := re.fullmatch(r"\$\{(\.*)([\w.\[\]]+)\}", value)):
                budget[0] -= 1
                if budget[0] < 0:
                    raise OtterError(f"{self.origin}: the references at {path} are circular.")
                prefix = parts[: depth + 1 - len(reference[1])] if reference[1] else []
                value = self._resolve_path(".".join([*prefix, reference[2]]), budget)
        return value


@dataclass(frozen=True)
class Architecture:
    settings: RunConfig
    grid: str
    statistics_name: str  # the prefix of the statistics' file names
    removed_variables: frozenset[str]  # variables that the statistics have and the model does not
    zero_input_count: int  # inputs that are always zero, before the time features
    summed_skips: bool
    data_location: str | None  # the URL or path of the training data
    training_period: Period | None = None


def list_upstream_blocks(depths: Sequence[int]) -> list[list[str]]:
    """Return the upstream names of each stage's layers."""
    down, up = ([f"{way}_swin_stages.{n}" for n in range(len(depths) // 2)] for way in ("down", "up"))
    return [
        [f"{stage}.{pair}.{position}_block" for pair in range(depth) for position in ("first", "second")]
        for stage, depth in zip([*down, "bottom_swin_stage", *up], depths)
    ]


def read_architecture(files: ModelFiles) -> Architecture:
    if not files.config.is_file():
        raise OtterError(f"{files.weights} has the upstream layout, which needs a config.yaml next to it.")
    return infer_architecture(HydraConfig(read_yaml(files.config, Any), files.config), files.shapes)


def infer_architecture(config: HydraConfig, shapes: dict[str, tuple[int, ...]]) -> Architecture:
    shapes = {name.removeprefix(PREFIX): shape for name, shape in shapes.items()}

    def get_shape(name: str, axes: int) -> tuple[int, ...]:
        if len(shapes.get(name, ())) != axes:
            raise config.create_error(f"a model without a tensor {name} of {axes} axes")
        return shapes[name]

    def get_rate(name: str, default: float = 0) -> Any:
        return config.get(f"{NETWORK}.{name}", int | float, default)

    _check_options(config, shapes)
    width, inputs, *kernel = get_shape("tokeniser.conv.weight", 4)
    outputs, patch = get_shape("final_conv.weight", 4)[1], config.get(f"{NETWORK}.patch_size", int, kernel[1])
    if kernel not in ([patch + 1, patch], [patch, patch]):
        raise config.create_error(f"patchify_kernel_size {kernel} with patch_size {patch}")
    rows, columns = (config.get(f"model.data_grid_num_{axis}", int) for axis in ("lat", "lon"))
    down = config.get_list(f"{NETWORK}.num_blocks_per_stage", int)
    window = config.get(f"{NETWORK}.window_size", int)
    if not (unit := patch * window * 2 ** len(down)) or (rows - kernel[0] + patch) % unit or columns % unit:
        raise config.create_error(f"window_size {window}, which does not tile the grid {columns}x{rows}")

    removed, removed_targets = (
        frozenset(config.get_list(f"model.{side}_variables_to_remove", str)) for side in ("ctx", "trg")
    )
    if unpaired := (removed ^ removed_targets) - {*STATICS}:
        raise config.create_error(f"{min(unpaired)} as only an input or an output (*_variables_to_remove)")
    periods = config.get("model.time_embedding.num_scales", int, 0)
    zero_inputs = outputs * config.get("model.scale_compatible", bool, False)
    history, remainder = divmod(inputs - zero_inputs - 2 * periods, outputs + len({*STATICS} - removed))
    if remainder or history < 1:
        raise config.create_error(f"{inputs} inputs with {outputs} outputs: the frames are incomplete")
    degree = fourier = None
    if "embedding.linear.weight" in shapes:
        features = get_shape("embedding.linear.weight", 2)[1]
        if _get_class_name(config, "pos_embedding", HARMONICS) == FOURIER:
            defaults = {"min_scale": 0.1, "max_scale": 720}  # upstream's periods, in degrees
            scales = [config.get(f"{NETWORK}.pos_embedding.{k}", int | float, v) for k, v in defaults.items()]
            fourier = [features // 4, *scales]
        else:
            degree = math.isqrt(features) - 1

    ensemble = config.get("constants.validation.mc_dropout", bool, False)
    dropout, drop_path = get_rate("dropout_rate"), get_rate("drop_path_rate")
    if ensemble and get_rate("attn_dropout_rate"):
        raise config.create_error("members with attn_dropout_rate above 0")
    if ensemble and dropout != get_rate("feedforward_network.dropout_rate", dropout):
        raise config.create_error("members whose feedforward_network and attention differ in dropout_rate")
    paper = load_config("paper")
    model = paper.model.to_dict() | {
        "width": width,
        "depths": [*down, config.get(f"{NETWORK}.num_bottom_blocks", int), *down[::-1]],
        "heads": config.get(f"{NETWORK}.num_heads", int),
        "window": window,
        "patch": patch,
        "history": history,
        "rope": config.get(f"{NETWORK}.use_rope", bool, "freq_cis" in shapes),
        "masked_seams": "poles" if config.get(f"{NETWORK}.use_attention_mask", bool, False) else "none",
        "harmonics_degree": degree,
        "harmonics_rows": "poles",
        "fourier_position": fourier,
        "time_periods": periods,
        "dropout": dropout,
        "drop_path": drop_path,
        "sampled_drop_path": bool(ensemble and drop_path),
    }
    # Of the training settings, only the loss and the precision matter to a finished model.
    training = paper.training.to_dict() | ({"loss": "crps", "members": 2} if ensemble else {})
    if (hours := config.get("model.temporal_resolution_hours", int, 6)) != 6:
        raise config.create_error(f"temporal_resolution_hours {hours}")
    settings = validate_record(RunConfig, {"model": model, "training": training}, str(config.origin))
    name = config.get("model.stats_name", str, DEFAULT_STATISTICS)
    summed_skips, location = config.get(f"{NETWORK}.use_simple_skip", bool, False), None
    with suppress(OtterError):  # the user can pass another location, so an unresolved one is no error yet
        location = config.get("data_source.path", str)
    grid, period = f"{columns}x{rows}", _read_training_period(config)
    return Architecture(settings, grid, name, removed, zero_inputs, summed_skips, location, period)


def _read_training_period(config: HydraConfig) -> Period | None:
    with suppress(OtterError, ValueError):
        ends = [config.get(f"constants.data.train_{end}_date", object) for end in ("start", "end")]
        return Period.model_validate(ends)
    return None


def _get_class_name(config: HydraConfig, part: str, default: str) -> str:
    return str(config.get(f"{NETWORK}.{part}._target_", str, default)).rpartition(".")[2]


def _check_options(config: HydraConfig, shapes: dict[str, tuple[int, ...]]) -> None:
    position = _get_class_name(config, "pos_embedding", HARMONICS)
    ffn = _get_class_name(config, "feedforward_network", "SwiGLUMLP")
    widths = {size for name, shape in shapes.items() if name.endswith("ln1.weight") for size in shape}
    widths |= {size for size in config.get(f"{NETWORK}.token_dimensions", list, []) if isinstance(size, int)}
    noise = any(config.get(f"{section}.noise_dim", int, 0) for section in ("model", NETWORK))
    for feature, present in {
        "noise_dim above 0": noise,
        "a mixture of experts": any("expert" in name for name in shapes),
        f"the feedforward_network {ffn}": ffn != "SwiGLUMLP",
        f"unequal token_dimensions {sorted(widths)}": len(widths) > 1,
        f"the pos_embedding {position}": position not in (HARMONICS, FOURIER),
    }.items():
        if present:
            raise config.create_error(feature)


def read_settings(files: ModelFiles) -> RunConfig:
    """Return the settings of a model in either layout, without reading its tensors."""
    if files.is_upstream:
        return read_architecture(files).settings
    return validate_record(RunConfig, files.record.get("settings", {}), str(files.weights)).without_files()


def locate_network(settings: RunConfig, files: Iterable[str | Path], source: str) -> RunConfig:
    """Return `settings` with its custom network, if any, resolved to one of the user's `files`."""
    return settings.with_network(settings.model.network and settings.model.network.locate_in(files, source))
