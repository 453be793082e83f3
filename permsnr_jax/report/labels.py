"""Labels beside the points of a scatter plot."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes


def number_points(axes: Axes, points: np.ndarray, numbers: Sequence[int]) -> None:
    """Puts each number at the nearest spot that is clear of every marker and every other number."""
    per_point = axes.figure.dpi / 72
    places = axes.transData.transform(points) / per_point
    low, high = axes.bbox.get_points() / per_point
    taken = [(place, np.array([3.5, 3.5])) for place in places]
    angles = np.radians(np.arange(30, 390, 30))
    offsets = [
        r * np.array([np.cos(a), np.sin(a)]) for r in (10, 13, *range(18, 150, 6)) for a in angles
    ]
    for point, place, number in zip(points, places, numbers, strict=True):
        half = np.array([2.7 * len(str(number)) + 1.5, 4.5])
        clear = (
            offset
            for offset in offsets
            if (low < place + offset - half).all()
            and (place + offset + half < high).all()
            and all((abs(place + offset - other) >= half + size).any() for other, size in taken)
        )
        offset = next(clear, offsets[0])
        taken.append((place + offset, half))
        crowded = (
            np.linalg.norm(places - place - offset, axis=1) < np.linalg.norm(offset) + 3
        ).sum() > 1
        leader = {"arrowstyle": "-", "color": "0.5", "linewidth": 0.5, "shrinkA": 0, "shrinkB": 2}
        axes.annotate(
            str(number),
            tuple(point),
            tuple(offset),
            textcoords="offset points",
            ha="center",
            va="center",
            fontsize=8,
            bbox={"pad": 0, "facecolor": "white", "edgecolor": "none"},
            arrowprops=leader if crowded or np.linalg.norm(offset) > 14 else None,
        )
