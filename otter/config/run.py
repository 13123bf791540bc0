"""The settings of one training run."""

import re
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PlainSerializer,
    PlainValidator,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from otter.config.code import CodeReference, serialise_reference
from otter.config.record import Period, Record, compute_digest

Fraction = Annotated[float, Field(ge=0, lt=1)]
LOSSES = ("rmse", "mae", "crps")
Precision = Literal["float32", "bf16", "fp8", "int8"]
# The model settings that apply to any network. The others configure the U-Net.
FORECASTER_FIELDS = {
    *("history", "history_differences", "scaled_output", "reversible_normalisation"),
    *("time_periods", "time_period_hours", "clock"),
}
# With a custom network the U-Net's settings have these values, so that they do not affect the key.
UNET_PLACEHOLDERS = {
    **{"width": 4, "depths": (1,), "heads": 1, "window": None, "patch": 1, "ffn": "swiglu", "rope": False},
    **{"masked_seams": "none", "harmonics_degree": None, "noise_channels": 0},
    **{"dropout": 0, "drop_path": 0, "drop_path_group": 1},
}


def _parse_loss(value: Any) -> str | CodeReference:
    if not re.search(r"\.py|[:@]", str(value)) and value not in LOSSES:
        raise ValueError(f"choose rmse, mae, crps or a custom function, as in mine.py:loss, not {value!r}")
    return value if value in LOSSES else CodeReference.parse(value)


def _parse_scalars(value: Any) -> Any:
    """Parse scalars: YAML reads 1e-3, and Snakemake's --config any nested value, as a string."""
    if isinstance(value, dict):
        return {name: _parse_scalars(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_parse_scalars, value))
    if not isinstance(value, str):
        return value
    if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", value):
        return int(value) if value.lstrip("+-").isdigit() else float(value)
    return {"true": True, "false": False, "null": None}.get(value.lower(), value)


class ModelSettings(Record):
    width: Annotated[int, Field(gt=0, le=8192)]
    depths: tuple[Annotated[int, Field(gt=0, le=64)], ...]
    heads: PositiveInt
    window: Annotated[int, Field(ge=2, le=32)] | None  # None: the size that pads the grid least
    patch: Annotated[int, Field(gt=0, le=16)]
    history: Annotated[int, Field(gt=0, le=32)]
    ffn: Literal["swiglu", "gelu"]
    rope: bool
    masked_seams: Literal["none", "poles", "all"]
    harmonics_degree: Annotated[int, Field(ge=0, le=64)] | None
    time_periods: Annotated[int, Field(ge=0, le=128)]
    time_period_hours: tuple[PositiveFloat, PositiveFloat]
    dropout: Fraction
    drop_path: Fraction
    drop_path_group: PositiveInt
    noise_channels: Annotated[int, Field(ge=0, le=1024)]  # above 0: members differ by AdaLN noise
    reversible_normalisation: bool = False  # each sample is divided by the RMS of its input frames
    scaled_output: bool = False
    history_differences: bool = False
    clock: Literal["geometric", "solar"] = "geometric"
    # Two conventions of the authors' code, which their weights need.
    harmonics_rows: Literal["centres", "poles"] = "centres"  # poles: token rows run from pole to pole
    # Replaces the harmonics: the number of periods, and the shortest and the longest in degrees.
    fourier_position: tuple[Annotated[int, Field(gt=0, le=1024)], PositiveFloat, PositiveFloat] | None = None
    sampled_drop_path: bool = False  # each member samples DropPath at each step of a forecast
    # A custom network that replaces the U-Net, and its keyword arguments.
    network: (
        Annotated[CodeReference, PlainValidator(CodeReference.parse), PlainSerializer(serialise_reference)]
        | None
    ) = None
    options: dict[str, JsonValue] = Field(default={})

    def __hash__(self) -> int:
        return hash(compute_digest(self))

    @field_validator("options", mode="before")
    @classmethod
    def _parse_options(cls, options: Any) -> Any:
        return {} if options is None else _parse_scalars(options)

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.options and not self.network:
            raise ValueError("options are for a custom network. Name one, as in network: mine.py:Net")
        if self.width % (4 * self.heads):
            nearest = max(1, round(self.width / (4 * self.heads))) * 4 * self.heads
            raise ValueError(
                f"width {self.width} must be a multiple of 4 x heads ({self.heads}): try width {nearest}"
            )
        if self.width // self.heads > 256:
            raise ValueError(f"a head is at most 256 wide: use {-(-self.width // 256)} heads or more")
        if len(self.depths) not in (1, 3, 5, 7, 9):
            raise ValueError(
                f"depths has {len(self.depths)} stages, but a U-Net has an odd number, up to 9: "
                "for example [2, 8, 4, 8, 2]"
            )
        return self

    @property
    def hidden_width(self) -> int:
        """The hidden width of the feed-forward block."""
        return 4 * self.width if self.ffn == "gelu" else -(-8 * self.width // (3 * 128)) * 128

    @property
    def layer_count(self) -> int:
        return 2 * sum(self.depths)


UNET_FIELDS = ModelSettings.model_fields.keys() - FORECASTER_FIELDS - {"network", "options"}


class Length(Record):
    """Written as `20 epochs` or `1500 steps`."""

    count: PositiveFloat
    unit: Literal["epoch", "step"]

    @model_validator(mode="before")
    @classmethod
    def _parse_text(cls, value: Any) -> Any:
        if isinstance(value, dict | Length):
            return value
        match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(epoch|step)s?", str(value).strip().lower())
        if not match:
            raise ValueError(f"write '{value}' with its unit, as in '20 epochs' or '1500 steps'")
        return {"count": match[1], "unit": match[2]}

    def scale_by(self, factor: float) -> "Length":
        return Length(count=self.count * factor, unit=self.unit)

    def count_steps(self, windows: int, batch: int) -> int:
        return max(1, round(self.count if self.unit == "step" else self.count * windows / batch))


def fit_warmup(warmup_steps: int, steps: int) -> int:
    """Return `warmup_steps` if it is at most two thirds of `steps`, and otherwise a quarter of `steps`."""
    return warmup_steps if 3 * warmup_steps <= 2 * steps else steps // 4


LossName = Annotated[
    Literal["rmse", "mae", "crps"] | CodeReference,
    PlainValidator(_parse_loss),
    PlainSerializer(serialise_reference),
]


class ValidationMeasure(Record):
    """The inputs of a validation loss, besides the weights and the number of starts and leads."""

    loss: LossName
    members: PositiveInt
    variable_weights: dict[str, NonNegativeFloat]
    surface_weight: NonNegativeFloat
    history: PositiveInt  # the number of valid frames before each start


class ParameterGroup(Record):
    """The settings in which a part of the network differs from the rest."""

    optimiser: Literal["muon", "adamw"]
    learning_rate: PositiveFloat
    warmup_steps: NonNegativeInt
    weight_decay: NonNegativeFloat


class TrainingSettings(Record):
    loss: LossName
    members: Annotated[int, Field(gt=0, le=64)]
    length: Length
    period: Period | None  # narrows the training period
    rollout: tuple[Annotated[int, Field(gt=0, le=240)], Annotated[int, Field(gt=0, le=240)]]
    batch: Annotated[int, Field(gt=0, le=65536)]
    optimiser: Literal["muon", "adamw"]
    learning_rate: PositiveFloat
    final_learning_rate: NonNegativeFloat
    warmup_steps: NonNegativeInt
    weight_decay: NonNegativeFloat
    muon_momentum: Fraction
    adam_betas: tuple[Fraction, Fraction]
    gradient_clip: PositiveFloat
    variable_weights: dict[str, NonNegativeFloat]
    surface_weight: NonNegativeFloat
    precision: Precision
    validations: PositiveInt
    validation_starts: PositiveInt
    validation_leads: Annotated[int, Field(gt=0, le=240)]
    seed: Annotated[int, Field(ge=0, lt=2**32)]
    decay: Literal["cosine", "late"] = "cosine"
    muon_embedding: bool = False  # Muon takes the patch embedding too
    rollout_from: Fraction = 0  # above 0: this fraction of the steps uses the first rollout length
    calibration_leads: Annotated[int, Field(ge=0, le=240)] = 0  # of an ensemble, on validation data
    noise_branch: ParameterGroup | None = None  # of AdaLN; None: it is trained as the backbone is
    drop_parent_channels: bool = False  # allows data that lacks some of the parent's fields
    compile: bool = False  # a custom network's training passes use torch.compile
    validated_as: ValidationMeasure | None = None  # a sweep sets it, so that its trials are comparable

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.loss == "crps" and self.members < 2:
            raise ValueError("the fair CRPS needs members: 2 or more")
        if self.loss in ("rmse", "mae") and self.members != 1:
            raise ValueError(f"the {str(self.loss).upper()} loss takes members: 1")
        if self.calibration_leads and not self.is_ensemble:
            raise ValueError("calibration_leads is for an ensemble, which has members: 2 or more")
        if self.rollout[0] > self.rollout[1]:
            raise ValueError(f"rollout is [first, last] and cannot shrink: try {sorted(self.rollout)}")
        if self.final_learning_rate > (self.noise_branch or self).learning_rate:
            prefix = "noise_branch." if self.noise_branch else ""
            raise ValueError(f"final_learning_rate must not exceed {prefix}learning_rate")
        return self

    @property
    def mean_leads(self) -> float:
        """The rollout's length, averaged over the steps."""
        first, last = self.rollout
        if not self.rollout_from or first == last:
            return (first + last) / 2
        return self.rollout_from * first + (1 - self.rollout_from) * (first + 1 + last) / 2

    @property
    def validation_settings(self) -> "TrainingSettings":
        return self.model_copy(update={n: value for n, value in self.validated_as or () if n != "history"})

    @property
    def is_ensemble(self) -> bool:
        """Whether the run is sampled in validation, scoring and forecasts."""
        return self.members > 1


class RunConfig(Record):
    model: ModelSettings
    training: TrainingSettings

    @field_validator("model")
    @classmethod
    def _reset_unet_fields(cls, model: ModelSettings) -> ModelSettings:
        shared = {name: getattr(model, name) for name in ModelSettings.model_fields.keys() - UNET_FIELDS}
        return ModelSettings.model_validate(UNET_PLACEHOLDERS | shared) if model.network else model

    @field_validator("training")
    @classmethod
    def _reset_compile(cls, training: TrainingSettings, info: ValidationInfo) -> TrainingSettings:
        """The U-Net has fused kernels instead, so `compile` must not affect its key."""
        is_unet = "model" in info.data and not info.data["model"].network
        return training.model_copy(update={"compile": False}) if training.compile and is_unet else training

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        model = self.model
        if self.training.is_ensemble and not (model.dropout or model.noise_channels or model.network):
            raise ValueError("the members would be identical: set model.dropout or model.noise_channels")
        if self.training.noise_branch and not model.noise_channels:
            raise ValueError("training.noise_branch needs model.noise_channels above 0: set it, or use null")
        if self.training.calibration_leads and model.sampled_drop_path and model.drop_path:
            raise ValueError("calibration_leads does not cover DropPath: set model.sampled_drop_path: false")
        if self.training.precision in ("fp8", "int8") and model.network:
            raise ValueError(f"precision {self.training.precision} needs the built-in U-Net: use bf16")
        if self.training.precision == "fp8" and self.model.width % 16:
            raise ValueError("precision fp8 needs a model.width that is a multiple of 16")
        return self

    @property
    def validation_measure(self) -> ValidationMeasure:
        values = {name: value for name, value in self.training if name in ValidationMeasure.model_fields}
        return self.training.validated_as or ValidationMeasure(**values, history=self.model.history)

    @property
    def code_references(self) -> list[CodeReference]:
        """The custom network and loss, if any."""
        return [code for code in (self.model.network, self.training.loss) if isinstance(code, CodeReference)]

    def with_network(self, network: CodeReference | None) -> "RunConfig":
        return self.model_copy(update={"model": self.model.model_copy(update={"network": network})})

    def without_files(self) -> "RunConfig":
        """Return the settings for a weights file, without the path of any executable file."""
        network, loss = self.model.network, self.training.loss
        loss = replace(loss, file=None) if isinstance(loss, CodeReference) else loss
        run = self.with_network(network and replace(network, file=None))
        return run.model_copy(update={"training": self.training.model_copy(update={"loss": loss})})

    @property
    def beyond_paper(self) -> bool:
        """Whether any part of the recipe `plus` is on, or any code is custom."""
        model, training = self.model, self.training
        inputs = model.scaled_output or model.history_differences or model.clock != "geometric"
        schedule = training.decay != "cosine" or training.rollout_from or training.calibration_leads
        return bool(inputs or schedule or training.muon_embedding or self.code_references)
