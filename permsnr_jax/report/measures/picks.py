"""How often each letter or label is picked, and is right (Zheng et al. 2024)."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from permsnr_jax.analysis import behaviour
from permsnr_jax.analysis.intervals import share_interval
from permsnr_jax.report.measures.measure import Measure, Panel, Row, TableSpec
from permsnr_jax.report.measures.places import Lead, Places, favoured, least_p, place_name
from permsnr_jax.report.phrases import percent
from permsnr_jax.report.render.canvas import fitted
from permsnr_jax.report.render.marks import look, with_bars
from permsnr_jax.tasks.items import Items
from permsnr_jax.tasks.positions import choice_orders
from permsnr_jax.workdir.answers import Answers

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Picks(NamedTuple):
    rows: list[Row]
    letters: Places  # empty unless the options move


def compute(answers: Answers) -> Picks | None:
    if (picks := answers.picks) is None:
        return None
    setting = answers.setting
    first = answers.setting.problems[0]
    rows = []
    keys = answers.as_picks([problem.under(order).answer for problem, order in setting.prompts()])
    for index, choice in enumerate(first.choices):
        row: Row = {"choice": f"place {index + 1}" if setting.items is Items.TOOLS else choice}
        row["picked"] = share_interval(picks == index, answers.samples)
        if setting.has_keys:
            is_key = keys == index
            row |= {"is_right": float(is_key.mean()), "recall": answers.accuracy_among(is_key)}
        rows.append(row)
    leads = dict(_leads(answers, picks, rows)) if setting.items.are_choices else {}
    return Picks(rows, Places(leads, "letters" if first.noun == "option" else "places"))


def _leads(answers: Answers, picks: np.ndarray, rows: list[Row]) -> Iterator[tuple[str, Lead]]:
    """A place is favoured if an option is picked more often for standing there."""
    shown = choice_orders(answers.setting)
    first = answers.setting.problems[0]
    options = np.where(picks < 0, -1, np.take_along_axis(shown, picks[..., None], -1)[..., 0])
    for place, row in enumerate(rows[: len(first.lines)]):
        pull, _ = behaviour.pull(options, shown[..., place], answers.samples)
        evidence = f"it is picked {percent(row['picked'].value)} of the time"
        if 0 < (answered := float(np.mean(picks >= 0))) < 0.995:
            evidence = f"it gets {percent(row['picked'].value / answered)} of the picks"
        if "is_right" in row:
            evidence += f", and is right {percent(row['is_right'])} of the time"
        name = place_name(place, len(first.lines), first.noun)
        if first.noun == "option":
            name = f"The letter {row['choice']}"
        yield name, Lead(pull.value, pull.p_above(0), evidence)


def draw(axes: "Axes", picks: Picks, _: dict[str, Any]) -> None:
    rows = picks.rows
    x = np.arange(len(rows))
    if has_keys := "is_right" in rows[0]:
        axes.bar(x, [row["is_right"] for row in rows], 0.7, color="0.88", label="is right")
    for index, name in enumerate(("picked", "recall") if has_keys else ("picked",)):
        estimates = [row[name] for row in rows]
        with_bars(axes, x + 0.2 * index - 0.1, estimates, linestyle="", label=name, **look(index))
    axes.set_xticks(x, [fitted(str(row["choice"]), 10) for row in rows])
    axes.tick_params("x", labelrotation=0 if len(rows) < 7 else 90)
    axes.set_ylim(0, 1.05)


MEASURE = Measure(
    TableSpec(
        "picks",
        "Picks and recall",
        "Over the orderings that were shown: how often each choice is picked, how often it is "
        "right, and its recall, which is the accuracy where it is right.",
    ),
    compute,
    lambda picks: picks.rows,
    panel=Panel(
        "picks",
        "how often each choice is picked, and the accuracy where it is right.",
        lambda picks: ("choice", "share") if len(picks.rows) <= 26 else None,
        draw,
        is_of_main=True,
        has_baseline=False,
    ),
    sentences=lambda found, claims: favoured({w: found[w].letters for w in found}, claims),
    p=lambda picks: least_p(picks.letters),
    needs_keys=False,
)
