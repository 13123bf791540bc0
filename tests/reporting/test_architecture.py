"""Figure 2, whose text must follow the model's settings and fit its boxes."""

from types import SimpleNamespace

import pytest
from matplotlib.patches import FancyBboxPatch

from otter.config.load import load_config
from otter.config.run import ModelSettings
from otter.reporting.figures.architecture import draw_architecture

LARGEST = {"width": 8192, "heads": 32, "depths": (64,) * 9, "patch": 16, "noise_channels": 1024}
LARGEST |= {"history": 32, "time_periods": 128, "fourier_position": (1024, 0.1, 720), "ffn": "gelu"}
LARGEST |= dict.fromkeys(("reversible_normalisation", "scaled_output", "history_differences"), True)
SMALLEST = {"depths": (1,), "patch": 1, "window": None, "harmonics_degree": None, "masked_seams": "all"}
CUSTOM = {"network": "Net@0123456789abcdef", "options": {"unit": "$x^$", "sizes": list(range(99))}}


@pytest.mark.parametrize(
    ("changes", "expected", "unexpected"),
    [
        ({}, ["48 layers", "8 H/4 x W/4 x 1536", "SwiGLU, width 4096", "degree 20", "15 x 15"], "AdaLN"),
        ({"depths": (1, 2, 3), "rope": False}, ["x 1 H/2", "x 2 H/4", "x 3 H/2"], "RoPE"),
        (LARGEST, ["H/256", "AdaLN", "GELU, width 32768", "Fourier", "RMS"], "harmonics"),
        (SMALLEST, ["1 H x W x 1536", "no absolute position", "Edges masked"], "Down"),
        (CUSTOM, ["Custom network: Net", "4 frames"], "Swin"),
    ],
)
def test_the_diagram_follows_the_settings(changes, expected, unexpected):
    model = ModelSettings(**load_config("paper", {}).model.model_dump() | changes)
    figure = draw_architecture(SimpleNamespace(model=model, preset="paper"))
    (axes,) = figure.axes
    text = " ".join(
        " ".join(t.get_text() for t in axes.texts).replace("\N{MULTIPLICATION SIGN}", "x").split()
    )
    assert all(part in text for part in expected) and unexpected not in text
    boxes = [figure.bbox, *(p.get_window_extent() for p in axes.patches if isinstance(p, FancyBboxPatch))]
    for label in axes.texts:
        extent = label.get_window_extent()
        for box in (box for box in boxes if box.overlaps(extent)):
            assert box.contains(*extent.min) and box.contains(*extent.max), label
