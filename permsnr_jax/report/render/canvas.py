"""What all figures share: a page's width, legible type, and fonts for the names in them.

matplotlib is imported late, because it takes a second and the results are shown first.
"""

import contextlib
import functools
import logging
import math
import textwrap
import unicodedata
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)

T = TypeVar("T")

PAGE_WIDTH = 6.5  # inches, as between a paper's margins
_FONT = "DejaVu Sans"  # comes with matplotlib
_STYLE = {
    "font.size": 8,
    **dict.fromkeys(("axes.titlesize", "figure.labelsize"), 8),
    **dict.fromkeys(("xtick.labelsize", "ytick.labelsize", "legend.fontsize"), 7),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.columnspacing": 1,
    "legend.handletextpad": 0.4,
    "text.parse_math": False,  # a dollar sign in a model's name is text
}


def style(names: Iterable[str]) -> contextlib.AbstractContextManager[None]:
    import matplotlib

    fonts = {character: _font_of(character) for name in names for character in name}
    if missing := [character for character, font in fonts.items() if font is None]:
        log.warning(
            "no installed font has %r, so figures spell it by code point; install one, such as "
            "Noto Sans CJK, and use --mode=report",
            "".join(missing[:8]),
        )
    families = dict.fromkeys([_FONT, *filter(None, fonts.values())])
    # Journals want type 42, but matplotlib writes a faulty PDF from an OpenType font with it.
    chosen = {"font.family": list(families), "pdf.fonttype": 42 if len(families) == 1 else 3}
    return matplotlib.rc_context(_STYLE | chosen)  # type: ignore[arg-type]


@functools.cache
def _font_of(character: str) -> str | None:
    from matplotlib import font_manager

    if font_manager.get_font(font_manager.findfont(_FONT)).get_char_index(ord(character)):
        return _FONT
    paths = sorted(font_manager.findSystemFonts())
    for path in sorted(paths, key=lambda path: -sum(word in path for word in ("Sans", "Regular"))):
        with contextlib.suppress(RuntimeError, OSError):  # such as a font of bitmaps
            if (font := font_manager.get_font(path)).get_char_index(ord(character)):
                font_manager.fontManager.addfont(path)  # its cached list may lack the font
                return font.family_name
    return None


def fitted(name: str, width: int) -> str:
    """Wraps a name to at most three lines of `width` Latin letters, and escapes missing glyphs."""
    name = "".join(c if _font_of(c) else c.encode("unicode_escape").decode() for c in name)
    wide = sum(unicodedata.east_asian_width(character) in "WF" for character in name)
    width = max(width * len(name) // max(len(name) + wide, 1), 4)
    lines = textwrap.wrap(name, width)
    # Runs differ at the start of a name, and checkpoints at its end.
    return "\n".join(lines if len(lines) < 4 else [*lines[:2], f"...{name[3 - width :]}"])


def grid(count: int, most: int, height: float, extra: float) -> tuple["Figure", list["Axes"]]:
    """Rows of `height` inches with up to `most` panels, and `extra` inches for the legend."""
    from matplotlib.figure import Figure

    rows = math.ceil(count / most)
    columns = math.ceil(count / rows)
    figure = Figure(figsize=(PAGE_WIDTH, rows * height + extra), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def legend(figure: "Figure", axes: Sequence["Axes"], columns: int = 3) -> None:
    handles = {
        label: handle
        for panel in axes
        for handle, label in zip(*panel.get_legend_handles_labels(), strict=True)
    }
    figure.legend(handles.values(), handles.keys(), loc="outside upper center", ncols=columns)


def pages(items: Sequence[T], most: int) -> list[Sequence[T]]:
    return [items[start : start + most] for start in range(0, len(items), most)]
