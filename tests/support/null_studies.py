"""Simulates studies in which a claim is false, and counts how often the report makes it.

    python -m tests.support.null_studies [results [a pattern of cases]]

Each case simulates so many results, and draws studies of 1, 4 and 16 models from them.
"""

import dataclasses
import json
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
from scipy import special

from permsnr_jax.analysis import controls, pairs
from permsnr_jax.config.reading import load_config, validated
from permsnr_jax.report.measures import remedies
from permsnr_jax.report.order_findings import Verdict, judge
from permsnr_jax.report.phrases import Claims, Who
from permsnr_jax.report.sections.accuracy import on_accuracy
from permsnr_jax.report.sections.snr import States, on_states
from permsnr_jax.study.study import Study
from permsnr_jax.tasks.positions import key_places, position_baseline
from permsnr_jax.workdir.answers import Answers
from permsnr_jax.workdir.marking import forced_choices
from tests.support import calibration, published

MOST_FALSE, STUDIES = 0.06, 1000


def setting_of(name, problems=40, options=4, **task):
    flags = {f"task.{key}": str(value) for key, value in (task | {"problems": problems}).items()}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "test.jsonl")
        if name == "mmlu":
            texts = [[f"thing {n}-{place}" for place in range(options)] for n in range(problems)]
            asked = {"subject": "art", "question": "?"}
            rows = (asked | {"choices": t, "answer": n % options} for n, t in enumerate(texts))
            published.json_lines(path, rows)
        elif name == "judge":
            pairs = ({"input": f"Q{n}", "output_1": "x", "output_2": "y"} for n in range(problems))
            published.json_lines(path, (pair | {"label": 1} for pair in pairs))
        elif name in ("fewshot", "nq"):
            {"fewshot": published.labelled, "nq": published.documents}[name](path, problems + 4)
        flags |= {"task.file": str(path)} if path.exists() else {}
        return Study.of(validated(load_config(name), flags)).settings[0]


def answers_of(setting, hits, is_sampled, said=None):
    """Unless `said` gives the answers, each problem has one wrong answer."""
    rows = []
    for index, (problem, ordering) in enumerate(setting.prompts()):
        key, is_right = problem.under(ordering).answer, bool(hits.flat[index])
        wrong = next((choice for choice in problem.choices if choice != key), "Nowhere")
        extracted = (key if is_right else wrong) if said is None else said.flat[index]
        row = {"text": str(extracted), "extracted": extracted}
        rows.append(row | {"correct": is_right, "finished": True})
    return Answers(setting, rows, is_sampled, [])


def _losing(rng, answers, by_order):
    """Up to 40% are cut off, more of them in problems that it gets wrong.

    With `by_order`, they all lie in half of the orderings, or in the key's first places.
    """
    setting = answers.setting
    chances = rng.uniform(0.1, 0.4) * (1.25 - 0.25 * answers.hits.mean(1, keepdims=True)) / 1.25
    chances = np.broadcast_to(chances, answers.hits.shape)
    if by_order:
        count = len(setting.orderings)
        places = key_places(setting)
        chances = 2 * chances * ((np.arange(count) if places is None else places) < count // 2)
    lost = {"extracted": None, "correct": False, "finished": False}
    is_lost = (rng.random(chances.shape) < chances).flat
    rows = [row | lost if gone else row for row, gone in zip(answers.rows, is_lost, strict=True)]
    return dataclasses.replace(answers, rows=rows)


def scored(setting, scores):
    """From [problems, orderings, choices]."""
    scores = np.reshape(scores, (-1, scores.shape[-1])).tolist()
    prompts = np.ndindex(len(setting.problems), len(setting.orderings))
    rows = [
        {"problem": problem, "ordering": ordering, "choice_scores": row}
        for (problem, ordering), row in zip(prompts, scores, strict=True)
    ]
    return Answers(setting, forced_choices(setting, rows), False, scores)


def _blind(rng, setting, by_ordering=0.0):
    """Problems differ in difficulty. With `by_ordering`, so do orderings, whatever is where."""
    problems, orderings = len(setting.problems), len(setting.orderings)
    odds = rng.normal() + rng.normal(size=(problems, 1)) + by_ordering * rng.normal(size=orderings)
    return answers_of(setting, rng.random(odds.shape) < special.expit(odds), not by_ordering)


def _uneven(rng, setting):
    return _blind(rng, setting, by_ordering=1.0)


def _guessing(rng, setting):
    """Each prompt's pick is a choice at random."""
    keys = np.reshape(
        [p.under(o).answer for p, o in setting.prompts()], (len(setting.problems), -1)
    )
    said = rng.choice(setting.problems[0].choices, keys.shape)
    return answers_of(setting, said == keys, False, said)


def _scoring_at_random(rng, setting):
    """Every remedy changes its picks, and none its accuracy."""
    return scored(setting, rng.normal(size=(len(setting.problems), 4, 4)))


def _leaning(rng, setting):
    """Each order of the examples leans to a label of its own."""
    keys = np.array([problem.answer for problem in setting.problems])[:, None]
    odds = np.where(keys == "pos", 1, -1) + rng.normal(size=len(setting.orderings))
    said = np.where(rng.random(odds.shape) < special.expit(odds), "pos", "neg")
    return answers_of(setting, said == keys, False, said)


def _at_baseline(rng, setting):
    is_right = rng.random((len(setting.problems), 1)) < position_baseline(setting)
    return answers_of(setting, is_right.repeat(len(setting.orderings), 1), False)


def _changing(results):
    return bool(judge(results).verdicts[Verdict.CHANGING])


def _says(words):
    return lambda results: bool(re.search(words, " ".join(judge(results).sentences)))


def _advises(results):
    found = {who: remedies.MEASURE.of(answers) for who, answers in results.items()}
    return bool(re.search("Use |Avoid ", " ".join(remedies.sentences(found, Claims(results)))))


def _better(results):
    return "clearly higher" in " ".join(on_accuracy(results))


def _shift(results):
    return "It is beyond noise" in " ".join(on_states(results))


def _noise(rng, setting, count):
    """Each layer is a result of its own."""
    stories = np.arange(len(setting.problems))
    effects = np.zeros((1, len(setting.orderings), 1, calibration.WIDTH))
    states = calibration.draw_states(rng, stories, effects, count)
    values = (pairs.pair_controls if setting.banks else controls.snr_controls)(states, 0, stories)
    names = "null_p", "corrected_low", "corrected"
    columns = (values["values"][f"shuffled_{name}"]["by_layer"] for name in names)
    return [States(0, None, None, None, *row) for row in zip(*columns, strict=True)]


SHARED, INDEPENDENT = {"orderings": 8}, {"orderings": 8, "design": "independent"}
CASES = {  # the config, its task, the models, and the claim
    "changes the answers": ("d2m4", SHARED, _blind, _changing),
    "changes the answers, independent": ("d2m4", INDEPENDENT, _blind, _changing),
    "changes the answers, documents": ("nq", {}, _blind, _changing),
    "a position is favoured": ("d2m4", SHARED, _uneven, _says("is favoured|passed over")),
    "a letter is favoured, of 10": (
        "mmlu",
        {"options": 10},
        _guessing,
        _says("is favoured|passed over"),
    ),
    "an example is favoured": ("fewshot", {}, _leaning, _says("is favoured|passed over")),
    "backward differs from forward": ("premises", {}, _uneven, _says("former is clearly")),
    "a candidate is favoured": ("judge", {}, _guessing, _says("is favoured|passed over")),
    "a remedy helps": ("mmlu", {"problems": 100}, _scoring_at_random, _advises),
    "better than the baseline": ("d2m4", SHARED, _at_baseline, _better),
    "a shift of the states": ("d2m4", SHARED, _noise, _shift),
    "a shift of the states, independent": ("d2m4", INDEPENDENT, _noise, _shift),
}
_ON_ORDER = [case for case in CASES if CASES[case][2] in (_blind, _uneven, _guessing, _leaning)]
CASES["a vote helps"] = "mmlu", {"problems": 100}, _guessing, _advises
CASES |= {
    f"{case}, missing {how}": CASES[case]
    for case in (*_ON_ORDER, "a vote helps")
    for how in ("at random", "by order")
}
CASES["an order loses answers, missing at random"] = (
    "d2m4",
    SHARED,
    _blind,
    _says("loses more|which responses"),
)


def rates(case, results):
    """By the number of models."""
    (name, task, model, claim), rng = CASES[case], np.random.default_rng(0)
    setting = setting_of(name, **task)
    if model is _noise:
        pool = _noise(rng, setting, results)
    else:
        pool = [model(rng, setting) for _ in range(results)]
    if "missing" in case:
        pool = [_losing(rng, answers, "by order" in case) for answers in pool]
    found = {}
    for models in (1, 4, 16):
        names = [Who.of(f"m{number}", setting) for number in range(models)]
        drawn = (rng.choice(results, models, replace=False) for _ in range(STUDIES))
        studies = (dict(zip(names, map(pool.__getitem__, some), strict=True)) for some in drawn)
        found[models] = float(np.mean(list(map(claim, studies))))
    return found


def main(results=3000, pattern=""):
    worst = 0
    for case in filter(re.compile(pattern).search, CASES):
        found = rates(case, int(results))
        print(case, json.dumps(found), flush=True)
        worst = max(worst, *found.values())
    return worst > MOST_FALSE


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
