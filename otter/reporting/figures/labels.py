"""Label the points of a scatter plot, so that no label covers another label, a point or a leader line.

On a crowded panel, adjustText leaves labels on top of points, and beside the wrong point with no line.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.transforms import Bbox

from otter.reporting.figures.style import GREY, Style
from otter.reporting.figures.text import escape_label

DISTANCES = (6, 13, 21, 30, 42, 56, 72, 90)  # between a point and its label, in typographic points
ANGLES = np.deg2rad([0, 180, 90, 270, 45, 315, 135, 225, 20, 340, 160, 200, 68, 292, 112, 248])
MARKER_RADIUS = 4.5  # radius kept clear around a point


@dataclass(frozen=True)
class Point:
    label: str
    x: float
    y: float
    colour: Any


def label_points(axes: Axes, points: Sequence[Point]) -> None:
    """Label `points`, the most crowded first. Call it last, after the figure's layout is fixed."""
    points = [point for point in points if np.isfinite([point.x, point.y]).all()]
    if not points:
        return
    pixels = axes.figure.dpi / 72
    positions = axes.transData.transform([(point.x, point.y) for point in points])
    obstacles = [Bbox([xy - MARKER_RADIUS * pixels, xy + MARKER_RADIUS * pixels]) for xy in positions]
    obstacles += [text.get_window_extent() for text in axes.texts]
    # Covering a frontier, an error bar or a zero line is penalised too.
    paths = [line.get_transform().transform_path(line.get_path()).interpolated(60) for line in axes.lines]
    strokes = np.concatenate([path.vertices for path in paths])
    weights = [45 if line.get_drawstyle() == "steps-post" else 15 for line in axes.lines]
    costs = np.repeat(weights, [len(path) for path in paths])
    crowding = (1 / (1 + np.linalg.norm(positions[:, None] - positions, axis=-1) / (20 * pixels))).sum(1)
    directions = np.tile(np.stack([np.cos(ANGLES), np.sin(ANGLES)], 1), (len(DISTANCES), 1))
    distances = np.repeat(DISTANCES, len(ANGLES))
    # A vertical leader line would look like an error bar.
    is_vertical = (np.abs(directions[:, 0]) < 0.1) & (distances > DISTANCES[0])
    style: Style = {"ha": "center", "va": "center", "size": 7, "zorder": 3.5}  # above lines, below points
    style["bbox"] = {"facecolor": axes.get_facecolor(), "edgecolor": "none", "alpha": 0.75, "pad": 0.2}
    for index in np.argsort(-crowding):
        point, position = points[index], positions[index]
        label, xy = escape_label(point.label), (point.x, point.y)
        text = axes.annotate(label, xy, (0, 0), textcoords="offset points", color=point.colour, **style)
        half_size = np.array(text.get_window_extent().size) / 2 + 0.5 * pixels
        anchors = position + directions * distances[:, None] * pixels
        centres = anchors + half_size * np.clip(3 * directions, -1, 1)
        boxes = np.array([box.get_points() for box in obstacles])  # (box, corner, x or y)
        leaders = position + np.linspace(0, 1, 16)[:, None] * (anchors - position)[:, None]
        lows, highs = centres - half_size, centres + half_size
        covered = ((highs[:, None] > boxes[:, 0]) & (lows[:, None] < boxes[:, 1])).all(-1).sum(1)
        samples, text_boxes = leaders[:, :, None], boxes[len(points) :]
        crossed = ((samples > text_boxes[:, 0]) & (samples < text_boxes[:, 1])).all(-1).any(1).sum(1)
        outside = ((lows < axes.bbox.min) | (highs > axes.bbox.max)).any(1)
        penalty = ((np.abs(centres[:, None] - strokes) < half_size).all(-1) * costs).max(1) + 30 * is_vertical
        best = np.argmin(2000 * outside + 1000 * covered + 60 * crossed + penalty + distances)
        text.xyann = tuple((centres[best] - position) / pixels)
        obstacles.append(Bbox([lows[best], highs[best]]))
        gaps = np.sort(np.linalg.norm(positions - anchors[best], axis=1))
        # A close label needs a leader line too if a neighbouring point makes it ambiguous.
        if distances[best] > DISTANCES[0] or (len(gaps) > 1 and gaps[1] < 10 * pixels):
            ends = axes.transData.inverted().transform([position, anchors[best]])
            axes.plot(*ends.T, color=GREY, linewidth=0.5, zorder=2, scalex=False, scaley=False)
            obstacles += [Bbox([step - pixels / 2, step + pixels / 2]) for step in leaders[best, 2:-1]]
