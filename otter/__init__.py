"""Otter Weather, from raw ERA5 to the paper's tables and figures.

`otter.load` and `otter.forecast` use a trained model: see docs/forecasting.md. `otter.score` scores anyone's
forecast: see docs/scoring.md.

Axes throughout: B batch, M member, T history, K lead, C channel, S static, H latitude, W longitude,
N token, D width.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from otter.runtime.errors import OtterError

if TYPE_CHECKING:
    from otter.evaluation.command import score
    from otter.inference.forecast import forecast
    from otter.inference.model import load
    from otter.reporting.forecast_plots import animate, plot_map, plot_plume

__version__ = "0.7.0"
__all__ = ["OtterError", "animate", "forecast", "load", "plot_map", "plot_plume", "score"]

_MODULES = {
    "load": "otter.inference.model",
    "forecast": "otter.inference.forecast",
    "score": "otter.evaluation.command",
    **dict.fromkeys(("animate", "plot_map", "plot_plume"), "otter.reporting.forecast_plots"),
}


def __getattr__(name: str) -> Any:
    """Import `name` on first use, so that the Snakefile and `otter --help` never load torch."""
    if name not in _MODULES:
        raise AttributeError(f"module 'otter' has no attribute '{name}'")
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return [*globals(), *_MODULES]
