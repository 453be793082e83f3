"""How often each letter or label is picked, and is right (Zheng et al. 2024)."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from permsnr_jax.analysis import behaviour
from permsnr_jax.analysis.intervals import Ratio, mean_where_known, pooled, share_interval, slope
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


class Place(NamedTuple):
    pull: Ratio  # how much more often an option is picked for standing there
    picked: Ratio | None  # of the responses that pick some place
    holds_key: Ratio | None
    recall_lead: Ratio | None  # over the other places


class Picks(NamedTuple):
    rows: list[Row]
    places: dict[str, Place]  # by name; empty unless the options move
    kind: str


def compute(answers: Answers) -> Picks | None:
    if (picks := answers.picks) is None or not answers.is_answered.any():
        return None
    setting = answers.setting
    first = answers.setting.problems[0]
    rows = []
    keys = answers.as_picks([problem.under(order).answer for problem, order in setting.prompts()])
    for index, choice in enumerate(first.choices):
        row: Row = {"choice": f"place {index + 1}" if setting.items is Items.TOOLS else choice}
        row["picked"] = share_interval(answers.where_answered(picks == index), answers.samples)
        if setting.has_keys:
            row["is_right"] = float((keys == index)[answers.is_answered].mean())
            row["recall"] = answers.accuracy_among(keys == index)
        rows.append(row)
    places = (
        _places(answers, picks, keys) if setting.items.are_choices and answers.agreement else {}
    )
    return Picks(rows, places, "letters" if first.noun == "option" else "places")


def _places(answers: Answers, picks: np.ndarray, keys: np.ndarray) -> dict[str, Place]:
    shown = choice_orders(answers.setting)
    first = answers.setting.problems[0]
    count = len(first.lines)
    samples = answers.samples
    options = np.where(picks < 0, -1, np.take_along_axis(shown, picks[..., None], -1)[..., 0])
    options = behaviour.comparable_part(answers.where_answered(options))
    names_place = (options >= 0) & (options < count)  # a tie does not, and neither does no call
    has_key = np.isfinite(options) & (keys >= 0) & (keys < count)
    places = {}
    for place in range(count):
        name = place_name(place, count, first.noun)
        if first.noun == "option":
            name = f"The letter {first.choices[place]}"
        places[name] = Place(
            behaviour.pull(options, shown[..., place], samples)[0],
            mean_where_known(np.where(names_place, picks == place, np.nan), samples),
            mean_where_known(np.where(has_key, keys == place, np.nan), samples),
            slope(answers.hits, keys == place, samples),
        )
    return places


def joined(parts: list[Picks]) -> Picks:
    """Among tools, the last place is one place however many there are."""
    by_name: dict[str, list[Place]] = {}
    for part in parts:
        for name, place in part.places.items():
            by_name.setdefault(name, []).append(place)
    places = {}
    for name, alike in by_name.items():
        pull, *others = map(pooled, zip(*alike, strict=True))
        assert pull
        places[name] = Place(pull, *others)
    return Picks([], places, parts[0].kind)


def _leads(picks: Picks) -> Places:
    leads = {}
    for name, (pull, picked, holds_key, recall_lead) in picks.places.items():
        if picked:
            evidence = f"it gets {percent(picked.value)} of the picks"
            if holds_key:
                evidence += f", and holds the key {percent(holds_key.value)} of the time"
            p = pull.p_above(0) if pull.value > 0 else pull.negated.p_above(0)
            # A place that is passed over loses its picks to another, but only its own recall falls.
            leads[name] = Lead(pull.value, p, evidence, abs((recall_lead or pull).value))
    return Places(leads, picks.kind)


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
        "Among the responses with an answer: how often each choice is picked, how often it is "
        "right, and its recall, which is the accuracy where it is right. A share of the picks in a "
        "sentence also leaves out ties, no calls, and problems with only one answer.",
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
    sentences=lambda found, claims: favoured({w: _leads(found[w]) for w in found}, claims),
    p=lambda picks: least_p(_leads(picks)),
    joined=joined,
    needs_keys=False,
)
