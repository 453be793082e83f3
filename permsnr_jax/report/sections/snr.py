"""How much the order moves the hidden states, and our checks on the SNR."""

import itertools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import scipy

from permsnr_jax.analysis.columns import SHUFFLES
from permsnr_jax.analysis.intervals import quotient_interval
from permsnr_jax.backend import MOST_ROUNDING
from permsnr_jax.report.entries import Collection, Entry
from permsnr_jax.report.panels import panels
from permsnr_jax.report.phrases import ALPHA, Caveat, Claims, Finding, Who, names_of, percent, span
from permsnr_jax.report.render.marks import COLOURS, look
from permsnr_jax.report.render.table import Table, Term, display, heading
from permsnr_jax.report.sections.section import Drawing, Section

if TYPE_CHECKING:
    from matplotlib.axes import Axes
_FLOAT32_FLOOR = 1e-6


class States(NamedTuple):
    snr: float
    shuffled: float | None = None  # without the reference ordering
    formula: str | None = None
    order_share: float | None = None  # of their variance, which lies within a problem
    p: float | None = None  # these three leave out the reference, where that is possible
    corrected_low: float | None = None
    corrected: float = 0
    rounding_share: float = 0  # of their variance, where it was measured

    @classmethod
    def of(cls, entry: Entry) -> "States":
        summary = entry.summary
        prefix = "" if summary.snr_shuffled is None else "shuffled_"
        within = entry.control("interaction_share")
        return cls(
            summary.snr or 0,
            summary.snr_shuffled,
            summary.snr_formula,
            None if within is None else within + (entry.control("ordering_share") or 0),
            entry.control(f"{prefix}null_p"),
            entry.control(f"{prefix}corrected_low"),
            entry.control(f"{prefix}corrected") or 0,
            summary.rounding_share or 0,
        )

    @property
    def are_moved(self) -> bool:
        return (self.order_share or 0) > self.floor

    @property
    def are_blind(self) -> bool:
        return self.order_share is not None and not self.are_moved

    @property
    def floor(self) -> float:
        """A share of the variance, or an SNR, that rounding could give by itself."""
        return 2 * self.rounding_share + _FLOAT32_FLOOR


def _null(entry: Entry, prefix: str) -> dict[str, Any]:
    return {
        "null": entry.ranged(f"{prefix}null", entry.control(f"{prefix}null_mean")),
        "null_p": entry.control(f"{prefix}null_p"),
    }


def _against_null(entry: Entry, prefix: str) -> dict[str, Any]:
    corrected = entry.ranged(f"{prefix}corrected", entry.control(f"{prefix}corrected"))
    return _null(entry, prefix) | {"corrected": corrected}


def snr_tables(collection: Collection) -> list[Table]:
    checks = []
    shuffled = []
    variants = []
    poolings = []
    by_layer = []
    for entry in (entry for entry in collection.entries if entry.has_snr):
        who = entry.who
        summary = entry.summary
        shares = {
            n: entry.control(n) for n in ("problem_share", "ordering_share", "interaction_share")
        }
        if entry.controls:
            checks.append(
                who | {"snr": entry.ranged("snr", summary.snr)} | _against_null(entry, "") | shares
            )
        if (snr := summary.snr_shuffled) is not None:
            shuffled.append(who | {"snr_shuffled": snr} | _against_null(entry, "shuffled_"))
        variants.append(who | entry.snr_variants())
        for name, pooled_snr in summary.snr_by_pooling.items():
            estimate = entry.ranged(f"pooled_{name}_snr", float(np.mean(pooled_snr)))
            poolings.append(
                who | {"pooling": Term(name), "snr": estimate} | _null(entry, f"pooled_{name}_")
            )
        columns = {
            name: getattr(summary, f"{name}_by_layer") for name in ("snr", "between", "within")
        }
        columns |= {name: control.by_layer for name, control in entry.control_values.items()}
        columns |= {f"pooled_{name}": snr for name, snr in summary.snr_by_pooling.items()}
        for layer in range(len(columns["snr"])):
            by_layer.append(who | {"layer": layer} | {n: c[layer] for n, c in columns.items()})
    return [
        Table(
            "snr_checks",
            "SNR against its null",
            checks,
            "The null is the SNR after shuffling which prompt counts as which ordering; 95% of it "
            "lies in its brackets. The corrected value is free of the bias of a small sample. The "
            f"shares split the states' variance. {collection.scope}",
        ),
        Table(
            "snr_shuffled",
            "SNR without the reference ordering",
            shuffled,
            "Among few orderings, much of the SNR can be the reference against all the shuffles.",
        ),
        Table("snr_poolings", "SNR of other parts of the prompt", poolings),
        Table(
            "snr_by_pair",
            "The SNR of one model over that of another",
            _ratios(collection),
            "Both saw the same prompts, so this tells them apart better than their own intervals.",
            is_long=True,
        ),
        Table("snr_variants", "SNR measured in other ways", variants),
        Table("snr_by_layer", "Every SNR control by layer", by_layer, is_shown=False, is_long=True),
    ]


def _ratios(collection: Collection) -> list[dict[str, Any]]:
    rows = []
    for entries in collection.by_setting().values():
        known = [
            (e, e.controls.left_out)
            for e in entries
            if e.controls and len(e.controls.left_out) > 3 and not e.summary.unrendered
        ]
        for (first, first_left_out), (second, second_left_out) in itertools.combinations(known, 2):
            values = [first.summary.snr or 0, second.summary.snr or 0]
            if ratio := quotient_interval(values, np.array([first_left_out, second_left_out])):
                rows.append(first.who | {"over": second.model, "ratio": ratio})
    return rows


def states_of(collection: Collection) -> dict[Who, States]:
    """Of each file's largest setting."""
    leading = [entry for entry in collection.judged if entry.setting.name in collection.leading]
    return {entry.subject: States.of(entry) for entry in leading if entry.has_snr}


def sentences(collection: Collection) -> Iterator[str]:
    yield from _rounded(collection)
    entries = collection.judged
    may_open = any(entry.is_like_the_paper or not entry.answers for entry in entries)
    for text in on_states(states_of(collection)):
        yield text if may_open else str(text)
    if any(entry.is_served and entry.is_beside_local for entry in entries):
        yield "A server gives no hidden states, so its models have no SNR."
    for name, setting in {entry.setting.name: entry.setting for entry in entries}.items():
        if name in collection.leading and (why := setting.why_no_snr()):
            yield f"{name} has no SNR: {why}."


def _rounded(collection: Collection) -> Iterator[str]:
    errors = {
        entry.subject: error
        for entry in collection.entries
        if entry.summary.dtype == "bfloat16"
        and (error := entry.summary.rounding or 0) > MOST_ROUNDING
    }
    if errors:
        yield Caveat(
            f"Rounding to bfloat16 moves the results of {names_of(errors)}: pooled states are off "
            f"by {span([*errors.values()], percent)}. Before you publish those, measure them in "
            "another workdir, and with dtype=float32 if this is said there too."
        )


def on_states(results: Mapping[Who, States]) -> Iterator[str]:
    if not results:
        return
    found = {who._replace(file=who.setting): states for who, states in results.items()}
    claims = Claims(found)
    if moved := [who for who, states in found.items() if states.are_moved]:
        yield f"The order changes the hidden states of {names_of(moved)}."
    if shares := {w: [s.order_share] for w, s in found.items() if s.order_share is not None}:
        figures = claims.figures(shares, _fine_percent)
        text = f"The order's share of the variance of the hidden states is {figures}."
        if rounded := [w for w, states in found.items() if states.are_blind and states.order_share]:
            text += f" That is no more than rounding can give{claims.which(rounded)}."
        yield text
    formulas = {states.formula for states in found.values()}
    tells = "where the right option stands" if formulas == {"by_place"} else "the orderings apart"
    name = "corrected SNR" if "corrected" in formulas else "SNR"
    yield f"The {name} tests for a shift of the states that problems share, and that tells {tells}."
    snrs = claims.figures({who: [states.snr] for who, states in found.items()}, display, False)
    yield Finding(f"The {name} is {snrs}. {_tested(found)}")
    if shuffled := {w: [s.shuffled] for w, s in found.items() if s.shuffled is not None}:
        yield f"Without the reference ordering, it is {claims.figures(shuffled, display, False)}."


def _fine_percent(share: float) -> str:
    """With two digits, as the share is often far below 1%."""
    return np.format_float_positional(round(100 * share, 7), 2, fractional=False, trim="-") + "%"


def _tested(found: Mapping[Who, States]) -> str:
    """The null and the corrected SNR's interval must agree."""
    tests = {
        who: (states.p, states.corrected, states.corrected - states.corrected_low)
        for who, states in found.items()
        if states.p and states.corrected_low is not None
    }
    if not tests:
        return "Telling it from noise takes controls.snr and more problems."
    # The null's p-value cannot fall below 1 / (1 + SHUFFLES), so to allow for many results the
    # interval is widened too.
    risk = ALPHA / len(tests)
    level = max(risk, 1 / (1 + SHUFFLES))
    factor = max(scipy.special.ndtri(risk) / scipy.special.ndtri(0.025), 1)
    shown = [
        who
        for who, (p, snr, margin) in tests.items()
        if p <= level and snr - factor * margin > found[who].floor
    ]
    if shown:
        which = Claims(found).which(shown)
        return f"It is beyond noise{which}, which does not show that a model uses the order."
    return "It is not shown to be beyond noise."


def drawings(collection: Collection) -> Iterator[Drawing]:
    for name, entries in collection.drawn_with_snr.items():
        snr = "corrected SNR" if entries[0].setting.banks else "SNR"
        caption = f"{name}: the {snr} in each layer."
        if any(entry.control("snr_low") is not None for entry in entries):
            caption += " The band is its 95% interval."
        if any(entry.controls for entry in entries):
            caption += " Without a shift that problems share, it would seldom pass the dotted line."
        opens = 3 if name == collection.largest_drawn else None
        yield Drawing(
            f"{name}_snr_by_layer", caption, panels(entries, _by_layer, "layer", snr), opens
        )
        caption = (
            f"{name}: pooled states at the layer of highest SNR, less each problem's mean, "
            "on their first two principal components."
        )
        projected = [entry for entry in entries if entry.controls and entry.controls.projection]
        figures = panels(projected, _projection, "component 1", "component 2", share_axes=False)
        yield Drawing(f"{name}_projection", caption, figures)


def _by_layer(axes: "Axes", entry: Entry) -> None:
    values = entry.control_values
    further = entry.summary.snr_by_pooling
    curves = {"": entry.summary.snr_by_layer} | {
        f"pooled_{n}_": curve for n, curve in further.items()
    }
    layers = np.arange(len(curves[""]))
    for index, (prefix, snr) in enumerate(curves.items()):
        colour = COLOURS[index]
        line = ("-", "--", "-.", (0, (4, 1, 1, 1, 1, 1)), (0, (6, 2)))[index]
        label = heading(prefix[len("pooled_") : -1]) or ("all tokens" if further else "SNR")
        axes.plot(layers, snr, color=colour, linestyle=line, linewidth=1.2, label=label)
        if f"{prefix}snr_low" in values:
            low, high = (values[f"{prefix}snr_{end}"].by_layer for end in ("low", "high"))
            axes.fill_between(layers, low, high, color=colour, alpha=0.15, linewidth=0)
        if null := values.get(f"{prefix}null_high"):
            legend_label = {"label": "top of the null"} if not index else {}
            axes.plot(layers, null.by_layer, ":", color=colour, linewidth=1, **legend_label)  # type: ignore[arg-type]
    tops = [*curves.values(), *(values[n].by_layer for n in values if n.endswith("null_high"))]
    if 0 < (top := 3 * np.max(tops)) < axes.get_ylim()[1]:  # or the band would flatten the curve
        axes.set_ylim(-0.05 * top, top)
    if further:  # the poolings' SNRs can differ twentyfold
        axes.set_yscale("symlog", linthresh=0.01, linscale=0.4)
        axes.yaxis.set_major_formatter("{x:g}")
    axes.locator_params("x", nbins=5, integer=True)


def _projection(axes: "Axes", entry: Entry) -> None:
    assert entry.controls and entry.controls.projection
    drawn = entry.controls.projection
    for ordering, points in enumerate(np.swapaxes(drawn.points, 0, 1)):
        label = f"ordering {ordering}" if ordering else "reference"
        if entry.summary.snr_formula == "by_place":
            label = f"{entry.setting.problems[0].choices[ordering]} is right"
        axes.scatter(points[:, 0], points[:, 1], s=10, linewidths=0, label=label, **look(ordering))
    axes.set(xticks=[], yticks=[], xlabel=f"layer {drawn.layer}")


SECTION = Section(
    "snr",
    "Is the SNR real?",
    ("snr_checks", "snr_shuffled", "snr_poolings", "snr_by_pair", "snr_variants", "snr_by_layer"),
    ("{}_snr_by_layer", "{}_projection"),
    tables=snr_tables,
    drawings=drawings,
    sentences=sentences,
)
