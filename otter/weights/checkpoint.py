"""A trained model as one self-contained safetensors file. docs/formats.md describes it."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from otter.config.run import RunConfig
from otter.core.run_directory import WEIGHTS_FILE, describe_divergence
from otter.core.task import Statistics, Task
from otter.model.custom_network import CustomNetwork
from otter.model.forecaster import Forecaster
from otter.model.randomness import fork_random_state
from otter.model.user_code import wrap_user_errors
from otter.runtime.errors import OtterError
from otter.runtime.source import Source, get_source, is_kept
from otter.weights.reference_output import (
    CUSTOM_TOLERANCE,
    TOLERANCE,
    compute_reference_output,
    measure_difference,
)
from otter.weights.source import FORMAT
from otter.weights.tensor_file import MappedTensors, load_weights, read_tensors, write_tensors


class ShapeMismatchError(OtterError):
    """The names or shapes of the weights differ from the network's."""


def select_prefix(tensors: dict[str, Tensor], name: str) -> dict[str, Tensor]:
    return {key.removeprefix(f"{name}."): x for key, x in tensors.items() if key.startswith(f"{name}.")}


def add_prefix(tensors: dict[str, Tensor], name: str) -> dict[str, Tensor]:
    return {f"{name}.{key}": value for key, value in tensors.items()}


class _SkipInitialisation(TorchFunctionMode):
    """Skip random initialisation, which for 1.4 billion weights takes a CPU longer than reading them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return None if func is torch.nn.init.kaiming_uniform_ else func(*args, **kwargs or {})


@dataclass(frozen=True)
class Checkpoint:
    settings: RunConfig
    task: Task
    statistics: Statistics
    static: np.ndarray  # (S, H, W)
    weights: dict[str, Tensor]
    cost: dict[str, Any]
    seasons: bool = True  # whether a solar clock includes the annual period
    spread_factors: Tensor | None = None  # (K, C), of a calibrated ensemble
    inherited_seed: int | None = None  # of the first ancestor, if a custom network was built with another
    # `load` sets these: the file that `weights` are mapped from, and its metadata fields of these names.
    file: MappedTensors | None = None
    source: Source | None = None
    reference_output: list[float] | None = None

    def save(self, run_directory: Path, max_cpu_flops: float | None = None) -> None:
        """Write the weights file. It omits a reference output that would cost a CPU over `max_cpu_flops`."""
        moments = {name: torch.tensor(value) for name, value in vars(self.statistics).items()}
        tensors = add_prefix(self.weights, "network") | add_prefix(moments, "statistics")
        tensors["static"] = torch.tensor(self.static)
        tensors |= {} if self.spread_factors is None else {"spread_factors": self.spread_factors}
        # Loaded weights retain their recorded source, so that saving them again cannot bypass the check.
        current = get_source("network")
        source, reference_output = self.source or current, self.reference_output
        if self.file and any(x is not self.file.get(f"network.{name}") for name, x in self.weights.items()):
            reference_output = None  # it describes other weights
        is_computable = source.identity == current.identity and not self.settings.model.network
        if reference_output is None and is_computable and self.weights:
            with suppress(ShapeMismatchError):  # reported when the network is built
                if not max_cpu_flops or torch.cuda.is_initialized() or self._count_flops() <= max_cpu_flops:
                    reference_output = self._compute_reference_output()
        record: dict[str, Any] = {"settings": self.settings.without_files().to_dict(), "cost": self.cost}
        record |= {"task": self.task.to_dict(), "seasons": self.seasons, "source": asdict(source)}
        record |= {"reference_output": reference_output} if reference_output else {}
        record |= {} if self.inherited_seed is None else {"inherited_seed": self.inherited_seed}
        write_tensors(run_directory / WEIGHTS_FILE, FORMAT, tensors, record)

    @classmethod
    def load(cls, path: Path, allow_diverged: bool = False) -> "Checkpoint":
        """Read a run directory or a weights file, and check that the network's source code still suits it."""
        path = path if path.is_file() else path / WEIGHTS_FILE
        tensors, record = read_tensors(path, FORMAT)
        try:
            if (divergence := describe_divergence(record["cost"])) and not allow_diverged:
                raise OtterError(divergence)
            settings, task = RunConfig.model_validate(record["settings"]), Task.model_validate(record["task"])
            statistics = Statistics(
                **{k: tensors.read(x).numpy() for k, x in select_prefix(tensors, "statistics").items()}
            )
            static, weights = tensors.read(tensors["static"]).numpy(), select_prefix(tensors, "network")
            is_calibrated = settings.training.calibration_leads and not divergence
            checkpoint = cls(
                *(settings.without_files(), task, statistics, static, weights, record["cost"]),
                seasons=record.get("seasons", True),
                spread_factors=tensors["spread_factors"] if is_calibrated else None,
                inherited_seed=record.get("inherited_seed"),
                file=tensors,
                source=(recorded := Source(**record.get("source", {}))),
                reference_output=record.get("reference_output"),
            )
        except (KeyError, TypeError, ValueError):
            raise OtterError(f"{path} is corrupt, or was written by a newer otter.") from None
        is_checked_when_built = settings.model.network and checkpoint.reference_output
        if recorded.identity != (current := get_source("network")).identity and not is_checked_when_built:
            checkpoint._check_source(path, recorded, current)
        return checkpoint

    def _check_source(self, path: Path, recorded: Source, current: Source) -> None:
        """Raise OtterError unless `current` reproduces the reference output or, without one, was kept."""
        remedy = "Undo the edit, or train the model again."
        if self.reference_output is None:
            if is_kept("network", recorded, current):
                return
            reason = "The file has no reference output to check the edit against"
            remedy = "Undo the edit, or use it after `otter keep` in a directory that trained it or names it."
        else:
            try:
                actual, expected = np.array(self._compute_reference_output()), np.array(self.reference_output)
                error, norm = np.linalg.norm(actual - expected), np.linalg.norm(expected)
                if error <= TOLERANCE * norm:
                    return
                reason = f"The output's relative RMS difference is {error / norm:.2g} (limit {TOLERANCE:g})"
            except ShapeMismatchError as mismatch:
                reason = f"The network has other shapes: {mismatch}"
        cost = self.cost
        while "cost" in cost.get("imported", {}):  # an imported run nests the record of its training
            cost = cost["imported"]["cost"]
        changes = ", ".join(recorded.list_changed_files(current))
        raise OtterError(
            f"{path} was trained at commit {cost.get('provenance', {}).get('commit') or 'unknown'}, and the "
            f"network's source code has changed since ({changes}). {reason}. {remedy}"
        )

    def _count_flops(self) -> int:
        with torch.device("meta"):
            network = Forecaster(self.settings.model, self.task, self.statistics, self.seasons).network
        return network.count_flops(network.select_layers())

    def _compute_reference_output(self) -> list[float]:
        """Run the U-Net in eager float32 without dropout, on the GPU if this process already uses one."""
        model, cpu = self.settings.model.model_copy(update={"dropout": 0.0}), torch.device("cpu")
        with fork_random_state(0, cpu), cpu, _SkipInitialisation():
            forecaster = Forecaster(model, self.task, self.statistics, self.seasons)
        self._check_shapes(forecaster.network.state_dict())
        read = self.file.read if self.file else Tensor.detach
        weights = {name: read(weight).float() for name, weight in self.weights.items()}
        forecaster.network.load_state_dict(weights, assign=True)  # shares their memory
        if torch.cuda.is_initialized():
            with suppress(torch.OutOfMemoryError):
                return compute_reference_output(forecaster.cuda())
        return compute_reference_output(forecaster.cpu())

    def _check_shapes(self, state: dict[str, Tensor]) -> None:
        for name in sorted(state.keys() | self.weights.keys()):
            actual, expected = (list(x[name].shape) if name in x else "absent" for x in (self.weights, state))
            if actual != expected:
                raise ShapeMismatchError(f"{name} is {actual} in the weights and {expected} in the network")

    def locate_code(self, files: Iterable[str | Path], origin: Path) -> "Checkpoint":
        """Resolve a custom network to one of the user's `files`, which `build_forecaster` requires."""
        network = self.settings.model.network and self.settings.model.network.locate_in(files, origin)
        return replace(self, settings=self.settings.with_network(network))

    @property
    def construction_seed(self) -> int:
        """The seed of the random values that a custom network draws when it is built, and may not save."""
        return self.settings.training.seed if self.inherited_seed is None else self.inherited_seed

    def _build_custom_forecaster(self) -> Forecaster:
        code, cpu = self.settings.model.network, torch.device("cpu")
        assert code
        with fork_random_state(self.construction_seed, cpu), cpu:
            forecaster = Forecaster(self.settings.model, self.task, self.statistics, self.seasons)
        with wrap_user_errors(f"Loading the weights of {code.title}"):
            forecaster.network.load_state_dict(self.weights)
        return forecaster

    def _check_custom_output(self, forecaster: Forecaster) -> None:
        code, expected = self.settings.model.network, self.reference_output
        error = measure_difference(compute_reference_output(forecaster), expected) if expected else 0
        if code and error > CUSTOM_TOLERANCE:
            raise OtterError(
                f"{code.title} does not compute what it did in training: with the saved weights, its "
                f"output's relative RMS difference is {error:.2g} (limit {CUSTOM_TOLERANCE:g}). Either a "
                "module, a data file or an environment variable that it uses has changed, or it has random "
                "or learned values outside its state_dict. Restore the former, or save the latter with a "
                "persistent register_buffer, or train it again."
            )

    def build_forecaster(self, device: torch.device, matmul_dtype: torch.dtype = torch.float32) -> Forecaster:
        """Build the model, with its large matrices in `matmul_dtype`. Eager kernels need float32."""
        if self.settings.model.network:
            forecaster = self._build_custom_forecaster()
            self._check_custom_output(forecaster)
            if device.type != "cpu":  # that pass may have cached tensors on the CPU
                forecaster = self._build_custom_forecaster().to(device)
        else:
            with torch.device(device), _SkipInitialisation():
                forecaster = Forecaster(self.settings.model, self.task, self.statistics, self.seasons)
        if self.spread_factors is not None:
            forecaster.spread_factors = self.spread_factors.to(device, copy=True)
        if isinstance(network := forecaster.network, CustomNetwork):
            return forecaster
        for matrix in network.list_large_matrices() if matmul_dtype != torch.float32 else ():
            matrix.data = torch.empty_like(matrix, dtype=matmul_dtype)
        self._check_shapes(network.state_dict())
        load_weights(network, self.weights, self.file)
        return forecaster
