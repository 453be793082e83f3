"""Colours and marks.

Colours are Okabe and Ito's, and shape or line style always repeats what colour says.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from permsnr_jax.analysis.intervals import Estimate

if TYPE_CHECKING:
    from matplotlib.axes import Axes

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7", "#56B4E9", "#000000")
_MARKERS = "os^DvPX<>*"


def look(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "marker": _MARKERS[index % len(_MARKERS)]}


def with_bars(axes: "Axes", x: Any, estimates: Sequence[Estimate | None], **style: Any) -> None:
    value, low, high = np.array([estimate or Estimate(np.nan) for estimate in estimates], float).T
    errors = np.nan_to_num([value - low, high - value])
    axes.errorbar(x, value, errors, markersize=3, linewidth=1, elinewidth=0.6, **style)
