"""The accuracy from the forward order of the needed items to the backward (Chen et al. 2024)."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from permsnr_jax.analysis import behaviour
from permsnr_jax.analysis.intervals import difference, estimate_of, share_interval
from permsnr_jax.report.measures.measure import ANSWERED_ONLY, Measure, Row, TableSpec
from permsnr_jax.report.phrases import Claims, Finding, Who, percents
from permsnr_jax.tasks.items import Items
from permsnr_jax.workdir.answers import Answers


class Taus(NamedTuple):
    rows: list[Row]  # from forward to backward
    p: float | None  # of the difference between those two, where both were shown


def compute(answers: Answers) -> Taus | None:
    setting = answers.setting
    hits = answers.hits
    samples = answers.samples
    if not setting.design.varies_tau:
        return None
    distances = answers.distances if answers.needed_distances is None else answers.needed_distances
    taus = (1 - 2 * distances[0]).round(9)
    first = setting.problems[0]
    size = {}
    if first.items is Items.RULES:
        depth = len(first.needed)
        size = {"depth": depth, "distractors": len(first.lines) // depth - 1}
    rows = []
    for tau in np.unique(taus)[::-1].tolist():
        there = hits[:, taus == tau]
        lead = difference(there, hits[:, taus == 1], samples)
        row = {"tau": tau, "orderings": there.shape[1], "accuracy": share_interval(there, samples)}
        rows.append(size | row | {"less_forward": estimate_of(lead) if tau < 1 else None})
    if taus.min() > -1 or lead is None:
        return Taus(rows, None)
    if len(first.needed) in (0, len(first.lines)):  # forward and backward are one ordering each
        return Taus(rows, lead.p)
    high = 1 if lead.value < 0 else -1
    return Taus(rows, max(lead.p, 2 * behaviour.p_of_lead(hits, taus, high, -high)))


def sentences(found: Mapping[Who, Taus], claims: Claims) -> Iterator[str]:
    values = {}
    leads = {}
    for who, (rows, p) in found.items():
        if p is not None:
            values[who] = rows[-1]["accuracy"].value, rows[0]["accuracy"].value
            leads[who] = rows[-1]["less_forward"].value, p
    if values:
        yield Finding(
            f"With the needed {next(iter(found)).noun}s backward and forward, the accuracy is "
            f"{claims.figures(values, percents('{} against {}'), with_scope=False)}. "
            f"The former is {claims.clearly(leads)}."
        )


MEASURE = Measure(
    TableSpec(
        "accuracy_by_tau",
        "Accuracy by the order of the needed items",
        "Kendall's tau is 1 where they come in the order in which they apply, which is called "
        f"forward, and -1 in the reverse. {ANSWERED_ONLY}",
        is_long=True,
    ),
    compute,
    lambda taus: taus.rows,
    {"depth": "Chen et al. 2024 grade each proof. We grade only the final answer."},
    sentences=sentences,
    p=lambda taus: taus.p,
)
