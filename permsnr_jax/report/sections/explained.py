"""What the SNR measures: the features of an ordering that predict its states."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

import scipy

from permsnr_jax.analysis.explained import shuffles_needed
from permsnr_jax.report.entries import Collection, Entry
from permsnr_jax.report.panels import panels
from permsnr_jax.report.phrases import ALPHA, Claims, Who, percent, span
from permsnr_jax.report.render.marks import look
from permsnr_jax.report.render.table import Table, Term, heading
from permsnr_jax.report.sections.section import Drawing, Section
from permsnr_jax.report.sections.snr import States
from permsnr_jax.tasks.features import ordering_features
from permsnr_jax.tasks.orderings import count_orderings

if TYPE_CHECKING:
    from matplotlib.axes import Axes

GROUPS = {  # of features of an ordering
    "needed_positions": "the positions of the needed items",
    "item_positions": "the positions of the items",
    "function_names": "the pattern of function names",
    "rule_distances": "the distances between dependent rules",
    "all": "all of them together",
}


_PLENTY = 96  # with this many shuffles, an explained share is only a few points too low


def explained_shares(entry: Entry) -> dict[str, float]:
    """By group, where the states have a signal to explain."""
    shares = {name: entry.control(f"explained_{name}") for name in GROUPS}
    return {name: share for name, share in shares.items() if share is not None}


def too_few_shuffles(entry: Entry) -> dict[str, int]:
    """By group: how many shuffles it takes, where that is more than there are."""
    needed = {
        n: shuffles_needed(features) for n, features in ordering_features(entry.setting).items()
    }
    return {name: count for name, count in needed.items() if count >= entry.extent[1]}


def explained_table(collection: Collection) -> Table:
    rows = [
        entry.who
        | {"features": Term(name), "share": share, "share_p": entry.control(f"explained_{name}_p")}
        for entries in collection.by_setting(twins=True).values()
        for entry in entries
        for name, share in explained_shares(entry).items()
    ]
    note = (
        "The share of the variance between shuffles that each group of features predicts in a "
        "shuffle that the fit has not seen. Groups overlap, so shares do not add up. Few shuffles "
        "make a share too low. The p-value is against features that are dealt out at random."
    )
    return Table("snr_explained", "What the SNR measures", rows, note)


class Fit(NamedTuple):
    """By group of features."""

    shares: dict[str, float]
    p: dict[str, float]
    has_signal: bool = True


def on_fits(fits: Mapping[Who, Fit]) -> Iterator[str]:
    level = ALPHA / len(GROUPS)
    clear = {
        name: {who: fit.shares[name] for who, fit in fits.items() if fit.p.get(name, 1) <= level}
        for name in sorted(GROUPS.keys() - {"all"})
    }
    # Among many results, a few pass by chance.
    names = [
        n for n in clear if scipy.special.bdtrc(len(clear[n]) - 1, len(fits), level) < 1.001 * level
    ]
    if names:
        best = max(names, key=lambda name: sum(clear[name].values()))
        which = Claims(fits).which(clear[best])
        text = (
            f"What best predicts how the states differ between shuffles{which} "
            f"is {GROUPS[best]}, with {span([*clear[best].values()], percent)} of that variance."
        )
        if (shuffles := min(who.orderings for who in clear[best]) - 1) < _PLENTY:
            text += f" With only {shuffles} shuffles, that share is likely too low."
        yield text
    elif any(fit.has_signal for fit in fits.values()):
        yield "None of our features is shown to explain how the states differ between shuffles."


def sentences(collection: Collection) -> Iterator[str]:
    entries = [e for group in collection.leading_by_setting().values() for e in group if e.controls]
    fitted = {
        entry.subject: Fit(
            shares,
            {name: entry.control(f"explained_{name}_p") or 1 for name in shares},
            (entry.control("shuffled_corrected_low") or 0) > 0,
        )
        for entry in entries
        if (shares := explained_shares(entry)) and not States.of(entry).are_blind
    }
    yield from on_fits(fitted)
    lacking = {
        name: count
        for entry in entries
        for name, count in too_few_shuffles(entry).items()
        if entry.setting.design.shuffles_freely
        and count < count_orderings(len(entry.setting.orderings[0]))
    }
    if lacking:
        groups = " or ".join(GROUPS[name] for name in lacking)
        what = f"test {groups}" if fitted else "say what the SNR measures"
        yield f"There are too few orderings to {what}. It takes {max(lacking.values()) + 1}."


def drawings(collection: Collection) -> Iterator[Drawing]:
    for name, entries in collection.drawn_with_snr.items():
        caption = (
            f"{name}: the share of the variance between shuffles that each group of features "
            "explains. It is 0 in a layer with no clear signal."
        )
        fitted = [entry for entry in entries if explained_shares(entry)]
        yield Drawing(
            f"{name}_snr_explained", caption, panels(fitted, _draw, "layer", "share explained")
        )


def _draw(axes: "Axes", entry: Entry) -> None:
    for index, name in enumerate(explained_shares(entry)):
        shares = entry.control_values[f"explained_{name}"].by_layer
        axes.plot(shares, markersize=2, linewidth=1, label=heading(name), **look(index))
    axes.set_ylim(-0.05, 1.05)
    axes.locator_params("x", nbins=5, integer=True)


SECTION = Section(
    "explained",
    "What does the SNR measure?",
    ("snr_explained",),
    ("{}_snr_explained",),
    tables=lambda collection: [explained_table(collection)],
    drawings=drawings,
    sentences=sentences,
)
