"""The sentences on the hidden states: how much the order moves them, and what the SNR tests."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import scipy

from permsnr_jax.analysis.columns import SHUFFLES
from permsnr_jax.report.entries import Entry
from permsnr_jax.report.phrases import ALPHA, Claims, Who, per_file
from permsnr_jax.report.render.table import display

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


def on_states(results: Mapping[Who, States]) -> Iterator[str]:
    if not results:
        return
    found = {who._replace(file=who.setting): states for who, states in results.items()}
    shares = {w: [s.order_share] for w, s in found.items() if s.order_share is not None}
    texts = []
    if shares:
        share = per_file(shares, spelt=_fine_percent)
        texts.append(f"The order's share of the variance of the hidden states is {share}.")
    if rounded := [who for who, states in found.items() if states.are_blind and states.order_share]:
        texts.append(f"That is no more than rounding can give{Claims(found).which(rounded)}.")
    formulas = {states.formula for states in found.values()}
    tells = "where the right option stands" if formulas == {"by_place"} else "the orderings apart"
    name = "corrected SNR" if "corrected" in formulas else "SNR"
    values = {who: [states.snr] for who, states in found.items()}
    form = "{}"
    if all(states.shuffled is not None for states in found.values()):
        values = {who: [states.snr, states.shuffled or 0] for who, states in found.items()}
        form = "{} ({} without the reference ordering)"
    texts.append(
        f"The {name} tests for a shift of the states that problems share, and that tells {tells}. "
        f"It is {per_file(values, form, display, with_scope=not shares)}."
    )
    yield " ".join([*texts, _tested(found)])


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
        return "Telling such a shift from noise takes controls.snr and more problems."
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
        return f"Such a shift is found{which}. That does not show that a model uses it."
    return "No such shift is shown."
