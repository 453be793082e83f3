"""Figures with one panel for each model."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from permsnr_jax.report.entries import Entry
from permsnr_jax.report.render.canvas import fitted, grid, legend, pages

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

KINDS = {"accuracy": "generated", "forced_choice_accuracy": "forced choice"}


BASELINE: dict[str, Any] = {
    "color": "k",
    "linestyle": ":",
    "linewidth": 1,
    "label": "position baseline",
}


def panels(
    entries: Sequence[Entry],
    draw: Callable[["Axes", Entry], None],
    x: str,
    y: str,
    share_axes: bool = True,
) -> Iterator["Figure"]:
    for page in pages(entries, 16):
        figure, axes = grid(len(page), 4, 1.7 if len(page) > 3 else 2, extra=0.6)
        for panel, entry in zip(axes, page, strict=True):
            panel.set_title(fitted(entry.numbered, 80 // min(len(page), 4)), fontsize=7)
            draw(panel, entry)
        if share_axes:
            _share_ranges(axes)
        figure.supxlabel(x)
        figure.supylabel(y)
        legend(figure, axes, 5)
        yield figure


def _share_ranges(axes: Sequence["Axes"]) -> None:
    """After drawing, because each panel chooses a range that shows its own curve."""
    lows, highs = zip(*(panel.get_ylim() for panel in axes), strict=True)
    for panel in axes:
        panel.set_ylim(min(lows), max(highs))


def accuracy_axis(axes: "Axes", entry: Entry) -> None:
    axes.set_ylim(-0.05, 1.05)
    if (baseline := entry.summary.position_baseline) is not None:
        axes.axhline(baseline, **BASELINE)
