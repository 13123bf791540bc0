"""The measured cost of training, and its conversion to A100-days."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from otter.config.forecasts import StatedCost


@dataclass(frozen=True)
class Cost:
    """The cost of one or more runs, from their cost.json records. It excludes validation."""

    runs: tuple[Mapping[str, Any], ...]
    factors: Mapping[str, float | None]  # A100-days per device-day, keyed by a word of the device name
    declared: StatedCost | None = None  # of stored forecasts, which have no runs

    @property
    def is_declared(self) -> bool:
        return bool(self.declared and self.declared.to_dict())

    @property
    def parameter_count(self) -> int | None:
        count = self.declared.parameters if self.declared else self.runs[-1]["parameters"]
        return round(count) if count else None

    @property
    def is_measured(self) -> bool:
        """False if any of the weights were trained elsewhere."""
        return not self.declared and not any("imported" in run for run in self.runs)

    @property
    def device_seconds(self) -> float:
        """Summed over devices. On a CPU it is CPU time, which other jobs on the machine do not increase."""
        return sum((run.get("cpu_seconds") or run["seconds"]) * run["devices"] for run in self.runs)

    @property
    def flops(self) -> float | None:
        if self.declared:
            return self.declared.flops
        return float(sum(run["flops"] for run in self.runs)) if self.is_measured else None

    @property
    def devices(self) -> list[str]:
        return list(dict.fromkeys(map(_describe_device, self.runs)))

    @property
    def a100_days(self) -> float | None:
        """The cost in A100-days, or None unless every device has a factor."""
        if self.declared:
            return self.declared.a100_days
        factors = [self.get_factor(run["device"]) for run in self.runs]
        if not factors or None in factors or not self.is_measured:
            return None
        return sum(run["seconds"] * run["devices"] * f for run, f in zip(self.runs, factors)) / 86400

    def get_factor(self, device: str) -> float | None:
        # The longest whole-word match wins: an RTX A1000 is no A100, and 'H100 PCIe' can have its own factor.
        keys = sorted((key for key in self.factors if re.search(rf"\b{re.escape(key)}\b", device)), key=len)
        return self.factors[keys[-1]] if keys and "MIG" not in device else None

    def compute_ratio(self, other: "Cost") -> float | None:
        """Return this cost divided by `other`, or None if their devices' times are not comparable."""
        if not (self.is_measured and other.is_measured):
            return None
        if self.a100_days and other.a100_days:
            return self.a100_days / other.a100_days
        if len({*self.devices, *other.devices}) == 1 and other.device_seconds:
            return self.device_seconds / other.device_seconds
        return None

    def to_columns(self) -> dict[str, Any]:
        if not self.is_measured:
            time = "as stated" if self.a100_days else "not known"
            return {"device": None, "device_seconds": None, "device_time": time, "a100_days": self.a100_days}
        size, unit = _choose_time_unit(self.device_seconds)
        return {
            "device": "; ".join(self.devices),
            "device_seconds": self.device_seconds,
            "device_time": f"{self.device_seconds / size:.3g} {unit}",
            "a100_days": self.a100_days,
        }

    def describe_conversion(self) -> str:
        """Return a sentence that states the devices and their factors."""
        if not self.is_measured:
            local = Cost(tuple(run for run in self.runs if "imported" not in run), self.factors)
            prefix = f"{local.describe_conversion()} " if local.runs else ""
            return f"{prefix}What imported weights cost is not known."
        factors = {run["device"]: self.get_factor(run["device"]) for run in self.runs}
        rates = [f"1 day on {name} = {factor:g} A100-days" for name, factor in factors.items() if factor]
        if len(rates) == len(factors):
            return f"Costs are measured, and converted at {'; '.join(rates)}."
        text = f"Costs are measured on {', '.join(self.devices)}."
        return f"{text} Only these are converted: {'; '.join(rates)}." if rates else text


def _describe_device(run: Mapping[str, Any]) -> str:
    """Return the device and its clock. Elapsed time depends on the thread count, unlike CPU time."""
    if run["device_type"] != "cpu":
        return str(run["device"])
    elapsed = f"elapsed time, threads: {run['threads']}"
    return f"{run['device']} ({'CPU time' if run.get('cpu_seconds') else elapsed})"


def choose_flop_unit(flops: float) -> tuple[float, str]:
    """Return the size in FLOPs and the name of a unit that suits `flops`."""
    units = ((1e21, "ZFLOP"), (1e18, "EFLOP"), (1e15, "PFLOP"), (1e12, "TFLOP"))
    return next(((size, name) for size, name in units if flops >= size), (1e9, "GFLOP"))


def _choose_time_unit(seconds: float) -> tuple[float, str]:
    """Return the size in seconds and the name of a unit that suits `seconds`."""
    units = ((86400, "days"), (3600, "hours"), (60, "minutes"))
    return next(((size, name) for size, name in units if seconds >= 2 * size), (1, "seconds"))
