"""The accuracy by where the answer stands."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from permsnr_jax.analysis import behaviour
from permsnr_jax.analysis.intervals import Estimate, known_mean, paired_means, slope
from permsnr_jax.report.measures.measure import ANSWERED_ONLY, Measure, Panel, Row, TableSpec
from permsnr_jax.report.measures.places import Lead, Places, favoured, least_p
from permsnr_jax.report.phrases import percent
from permsnr_jax.report.render.marks import with_bars
from permsnr_jax.tasks.items import Items
from permsnr_jax.tasks.positions import answer_positions
from permsnr_jax.workdir.answers import Answers

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Positions(NamedTuple):
    rows: list[Row]
    among: str  # the things that move
    by_place: dict[int, Estimate | None]  # among those things, where the answer's place is known
    is_drawn: bool
    tested: Places


def compute(answers: Answers) -> Positions | None:
    setting = answers.setting
    first = answers.setting.problems[0]
    if not (by_kind := answer_positions(setting)):
        return None
    rows: list[Row] = []
    for kind, positions in by_kind.items():
        for position in np.unique(positions).tolist():
            there = positions == position
            row = {
                "among": kind,
                "position": position,
                "prompts": int((there & answers.is_answered).sum()),
            }
            rows.append(row | {"accuracy": answers.accuracy_among(there)})
    kind, positions = next(iter(by_kind.items()))
    moves = kind != "choices" or first.items.are_choices
    by_place = {row["position"]: row["accuracy"] for row in rows if moves and row["among"] == kind}
    among = "final rules" if first.items is Items.RULES else f"{first.noun}s"
    # Where options move, the letters that are picked say more.
    leads = {} if kind == "choices" else dict(_leads(answers, positions, among))
    tested = Places(leads, f"positions that the answer took among the {among}")
    return Positions(rows, among, by_place, moves and not setting.design.varies_tau, tested)


def _leads(answers: Answers, positions: np.ndarray, among: str) -> Iterator[tuple[str, Lead]]:
    setting = answers.setting
    hits = answers.hits
    are_drawn = setting.design.is_drawn and not setting.stands_for_all_orderings
    for position in np.unique(positions).tolist():
        there = positions == position
        if (lead := slope(hits, there, answers.samples)) is None:
            continue
        is_higher = lead.value > 0
        p = lead.p_above(0) if is_higher else lead.negated.p_above(0)
        if are_drawn and (there == there[0]).all():  # a few orderings may be easy for other reasons
            p = max(p, behaviour.p_of_lead(hits, there[0], is_higher, not is_higher))
        sides = paired_means(np.where(there, hits, np.nan), np.where(there, np.nan, hits))
        here, elsewhere = map(percent, known_mean(sides, 1))
        evidence = f"the accuracy is {here} with the answer there, and {elsewhere} elsewhere"
        yield (
            f"Position {position} among the {among}",
            Lead(lead.value, p, evidence, abs(lead.value)),
        )


def labels(found: Positions) -> tuple[str, str] | None:
    return (
        (f"position of the answer among the {found.among}", "accuracy") if found.is_drawn else None
    )


def draw(axes: "Axes", found: Positions, style: dict[str, Any]) -> None:
    x = np.array([*found.by_place]) + 0.06 * len(axes.containers)  # so that no bar hides another
    with_bars(axes, x, [*found.by_place.values()], **style)
    axes.locator_params("x", nbins=5, integer=True)


MEASURE = Measure(
    TableSpec(
        "accuracy_by_position",
        "Accuracy by the position of the answer",
        ANSWERED_ONLY,
        is_long=True,
    ),
    compute,
    lambda found: found.rows,
    panel=Panel(
        "accuracy_by_position",
        "accuracy by where the answer stands, with 95% intervals.",
        labels,
        draw,
    ),
    sentences=lambda found, claims: favoured({w: found[w].tested for w in found}, claims),
    p=lambda found: least_p(found.tested),
)
