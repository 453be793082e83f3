"""Sentences from plain values, and how often they make a false claim."""

import numpy as np
import pytest
from scipy import stats

from permsnr_jax.analysis import behaviour
from permsnr_jax.analysis.intervals import Samples, ratio
from permsnr_jax.report.measures import changes
from permsnr_jax.report.order_findings import judge, on_verdicts
from permsnr_jax.report.phrases import Claims, Who
from permsnr_jax.report.sections.accuracy import on_accuracy
from permsnr_jax.report.sections.explained import Fit, on_fits
from permsnr_jax.report.sections.snr import States, on_states
from permsnr_jax.report.sections.statuses import on_missing
from permsnr_jax.tasks.items import Items
from permsnr_jax.tasks.problem import Problem, Setting
from permsnr_jax.tasks.scoring import mark, mark_contained
from permsnr_jax.workdir.answers import Answers
from tests.support import null_studies
from tests.support.null_studies import answers_of, setting_of

TWELVE = [Who(f"m{n}", "d2m4", "d2m4", 20, 100) for n in range(12)]


def sentences(answers):
    results = {Who.of("m", answers.setting): answers}
    return " ".join(judge(results).sentences)


@pytest.mark.parametrize(
    ("some", "named"),
    [
        (TWELVE, " of all 12 models"),
        (TWELVE[2:], " of all models but m0 and m1"),
        (TWELVE[:3], " of m0, m1 and m2"),
        (TWELVE[:6], " of m0, m1, m2 and 3 others"),
    ],
)
def test_the_exceptions_are_named(some, named):
    assert Claims(TWELVE).whom("of", some) == named


def responses(score, *texts):
    """To one problem. A text that ends in ... was cut off."""
    problem = Problem("", "", tuple("abc"), "", "Paris")
    setting = Setting("s", (problem,), ((0, 1, 2), (1, 0, 2), (2, 1, 0)), score=score)
    rows = [{"text": text, "finished": not text.endswith("...")} for text in texts]
    for row in rows:
        row |= (mark_contained if score == "contains" else mark)(problem, **row)
    return Answers(setting, rows, False, [])


@pytest.mark.parametrize(
    ("score", "texts", "disagreement", "unanswered"),
    [
        ("auto", ["Answer: Paris", "Let me see...", "Answer: Paris"], 0, 1 / 3),
        ("auto", ["Answer: Rome", "Answer: it is Rome", "Answer: Paris"], 2 / 3, 0),
        ("contains", ["Rome", "It is Rome.", "Rome\nand then..."], 0, 0),
        ("contains", ["Paris", "It is in...", "Rome"], 1, 1 / 3),
        ("contains", ["Rome", "Not Paris, but...", "Rome"], 0, 1 / 3),
    ],
)
def test_only_another_answer_is_a_change(score, texts, disagreement, unanswered):
    found = changes.compute(responses(score, *texts))
    assert (1 - found.agreement.value, found.unanswered) == pytest.approx(
        (disagreement, unanswered)
    )
    assert found.changing.value == (disagreement > 0)


def test_responses_without_any_answer_give_no_share_of_changes():
    answers = responses("auto", "Hm...", "Hm...", "Hm")
    assert changes.MEASURE.rows(changes.compute(answers)) == [
        {"answer_changes": None, "no_answer": 1}
    ]
    results = {Who.of("m", answers.setting): answers}
    (text,) = on_missing(results)
    assert "without an answer is 100%. They were most often cut off" in text
    assert verdict(results).startswith("Too few answers came to tell whether the order")


def verdict(results):
    return " ".join(on_verdicts(judge(results), Claims(results)))


def test_an_order_that_takes_the_answer_away_is_a_finding():
    answers = responses("auto", "Answer: Paris", "I cannot tell.", "Answer: Paris")
    assert verdict({Who.of("m", answers.setting): answers}) == (
        "The order of the items changes whether an answer comes, but is not shown to change "
        "which one."
    )


@pytest.mark.parametrize(
    ("count", "figures"),
    [
        (1, "0% for m0"),
        (3, "0% for m0, 10% for m1 and 20% for m2"),
        (5, "0% (m0) to 40% (m4)"),
    ],
)
def test_figures_name_their_models(count, figures):
    values = {who: [number / 10] for number, who in enumerate(TWELVE[:count])}
    assert Claims(TWELVE).figures(values) == f"{figures}, over 20 problems in 100 orderings"


def test_a_shuffle_leaves_a_missing_answer_in_its_place():
    """With half the orderings nearly empty, a free shuffle would reject far too often."""
    rng, samples = np.random.default_rng(0), Samples(range(40))
    grids = (
        np.where(rng.random((40, 6)) < [0.9] * 3 + [0] * 3, np.nan, rng.integers(2, size=(40, 6)))
        for _ in range(100)
    )
    assert np.mean([behaviour.spread(hits, samples).spread_p <= 0.05 for hits in grids]) <= 0.08


def test_a_split_file_has_one_baseline():
    results = {}
    for lines, key in (("ab", "yes"), ("abc", "no")):
        problems = [Problem("", "", (*lines, f"{n}"), "", key, ("yes", "no")) for n in range(9)]
        setting = Setting(
            f"f-{len(lines) + 1}lines", tuple(problems), (tuple(range(len(lines) + 1)),)
        )
        results[Who.of("m", setting)] = answers_of(setting, np.full((9, 1), key == "yes"), False)
    assert "Always giving one answer would score 50%," in " ".join(on_accuracy(results))


def test_a_letter_is_found_in_a_small_sample():
    setting, rng = setting_of("mmlu", problems=21), np.random.default_rng(0)
    said = rng.choice(list("ABCD"), (21, 4), p=[0.55, 0.3, 0.1, 0.05])
    assert "The letter A is favoured" in sentences(answers_of(setting, said == "?", False, said))


def test_the_leading_figure_does_not_grow_with_the_orderings():
    rng = np.random.default_rng(0)
    for orderings in (4, 30):
        setting = setting_of("d2m4", problems=400, orderings=orderings)
        found = changes.compute(answers_of(setting, rng.random((400, orderings)) < 0.9, False))
        assert 1 - found.agreement.value == pytest.approx(2 * 0.9 * 0.1, abs=0.03)


@pytest.mark.parametrize(("orderings", "said"), [(20, "clearly lower"), (5, "not shown")])
def test_the_backward_order_is_compared_with_the_orderings_as_the_sample(orderings, said):
    setting = setting_of("premises", orderings=orderings)
    backward = [[line for line in order if line < 4] == [3, 2, 1, 0] for order in setting.orderings]
    text = sentences(answers_of(setting, np.tile(np.logical_not(backward), (40, 1)), False))
    assert "backward and forward, the accuracy is 0% against 100%." in text
    assert f"The former is {said}" in text


def test_the_fixed_problems_have_a_figure_of_their_own():
    moved = setting_of("mmlu")
    pinned = Problem("", "", tuple("wxyz"), "", "A", tuple("ABCD"), items=Items.FIXED_OPTIONS)
    fixed = Setting("test-fixed-4lines", (pinned,) * 40, moved.orderings[:1])
    parts = (
        answers_of(moved, np.ones((40, 4), bool), False),
        answers_of(fixed, np.zeros((40, 1), bool), False),
    )
    first, _, *rest = on_accuracy({Who.of("m", answers.setting): answers for answers in parts})
    assert [first, *rest] == [
        "The accuracy is 100%, over 40 problems in 4 orderings.",
        "In the original order, the accuracy is 100%.",
        "With the fixed problems too, it is 50%, over 80 problems.",
    ]


@pytest.mark.parametrize(("lucky", "claimed"), [(1, False), (6, True)])
def test_one_lucky_fit_among_many_explains_nothing(lucky, claimed):
    shares = {"function_names": 0.5}
    fits = {
        who: Fit(shares, {"function_names": 0.005 if number < lucky else 0.5})
        for number, who in enumerate(TWELVE)
    }
    assert next(on_fits(fits)).startswith("What best predicts") == claimed


def test_states_without_a_shared_shift_still_have_their_share_of_variance():
    text = " ".join(on_states({TWELVE[0]: States(1e-5, None, "by_place", 0.00312, 0.6, -0.01)}))
    assert "variance of the hidden states is 0.31%, over 20 problems in 100 orderings." in text
    assert text.endswith("option stands. The SNR is 0.00001. It is not shown to be beyond noise.")


def test_p_values_match_scipy():
    found = ratio(np.arange(30) < 21, 1, Samples(range(30)))
    assert 1 <= found.p_above(0.4) / stats.binom.sf(20, 30, 0.4) < 1.5, "a little cautious"
    assert found.p_above(found.estimate.low) == pytest.approx(0.025)
    hits, groups = (
        np.random.default_rng(0).random((30, 9)) < np.linspace(0.8, 0.6, 9),
        np.arange(9) < 4,
    )
    values = np.log((hits.sum(0) + 0.5) / ((~hits).sum(0) + 0.5))
    expected = stats.ttest_ind(values[groups], values[~groups], alternative="greater").pvalue
    assert behaviour.p_of_lead(hits, groups, True, False) == pytest.approx(min(2 * expected, 1))


@pytest.mark.slow
@pytest.mark.parametrize("case", null_studies.CASES)
def test_a_claim_is_seldom_false(case):
    """With fewer results, one false claim among them would move the rate at 16 models by points."""
    assert max(null_studies.rates(case, results=3000).values()) <= null_studies.MOST_FALSE
