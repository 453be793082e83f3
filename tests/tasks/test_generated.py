import math
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import permsnr_jax as ps
from permsnr_jax.config.fields import TaskOptions
from permsnr_jax.tasks.orderings import ordering_bank
from permsnr_jax.tasks.settings import make_settings


def setting(depth, distractors, problems=3, orderings=5, seed=0, kind="composition"):
    return make_settings(
        TaskOptions(((depth, distractors),), problems, orderings, kind=kind), seed
    )[0]


def test_the_prompt_is_the_papers():
    record = setting(2, 1).records()[0]
    assert record["system"] == (
        "You are solving rule-based reasoning problems. Give your final answer on its own line in "
        "exactly this format:\n\nAnswer: X\n\nwhere X is the numeric value only, with no units or "
        "extra text after it."
    )
    assert re.sub(r"-?\d+", "N", record["user"]) == (
        "Question: Below is a set of rules defining F(x) = y, G(y) = z:\n\n"
        "F(N) = N\nG(N) = N\nF(N) = N\nG(N) = N\n\n"
        "Given x = N, based on these rules, what is the value of z?"
    )
    deeper = setting(3, 1).records()[0]["user"]
    assert "F(x) = y, G(y) = z, H(z) = u:" in deeper
    assert deeper.endswith("value of u?")


@given(
    st.integers(1, 22),
    st.integers(3, 9),
    st.integers(0, 99),
    st.sampled_from(["composition", "question_first", "fixed_functions"]),
)
def test_following_the_rules_in_the_text_gives_the_answer(depth, distractors, seed, kind):
    for record in setting(depth, distractors, 1, 3, seed, kind).records():
        rules = re.findall(r"^(\w+)\((-?\d+)\) = (-?\d+)$", record["user"], re.M)
        assert (
            len(rules) == len({(f, x) for f, x, _ in rules}) == len({(f, y) for f, _, y in rules})
        )
        assert len(rules) == depth * (distractors + 1)
        assert all(-100 <= int(value) <= 100 for rule in rules for value in rule[1:])
        table, known = (
            {(f, x): y for f, x, y in rules},
            {"x": re.search(r"x = (-?\d+)", record["user"])[1]},
        )
        for function, source, target in re.findall(r"(\w+)\(([a-z]\d*)\) = (\w+)", record["user"]):
            assert target not in known
            known[target] = table[function, known[source]]
        assert int(known[re.search(r"value of (\w+)", record["user"])[1]]) == record["answer"]


@pytest.mark.parametrize(("depth", "distractors"), [(1, 4), (2, 4), (3, 4), (6, 9)])
def test_forward_chaining_confirms_each_deduction(depth, distractors):
    for record in setting(depth, distractors, 100, 50, kind="deduction").records():
        rules = re.findall(r"^If (\w+) is lit, then (\w+) is lit\.$", record["user"], re.M)
        lit = {re.search(r"We know that (\w+)", record["user"])[1]}
        while new := {then for given_, then in rules if given_ in lit} - lit:
            lit |= new
        offered = record["user"].rpartition(": ")[2].rstrip("?").split(", ")
        assert len(offered) == distractors + 1
        assert lit & set(offered) == {record["answer"]}


def test_a_small_study_is_a_subset_of_a_larger_one():
    small, large = setting(2, 4, 3, 5), setting(2, 4, 9, 50)
    assert (small.problems, small.orderings) == (large.problems[:3], large.orderings[:5])
    other = setting(2, 4, 3, 5, seed=1)
    assert other.problems != small.problems
    assert other.orderings != small.orderings


def test_a_seed_keeps_its_prompts():
    assert setting(2, 4).problems[0].lines[:3] == ("F(5) = 55", "G(55) = 90", "F(13) = -39")


def test_a_bank_is_distinct_and_starts_with_the_reference():
    bank = ordering_bank(4, math.factorial(4), 0)
    assert bank[0] == (0, 1, 2, 3)
    assert len(set(bank)) == 24
    assert {tuple(sorted(ordering)) for ordering in bank} == {bank[0]}


def test_values_and_orderings_are_uniform():
    values = [
        int(v)
        for p in setting(1, 9, 400, 1).problems
        for v in re.findall(r"-?\d+", "".join(p.lines))
    ]
    assert (min(values), max(values)) == (-100, 100)
    assert stats.chisquare(np.bincount(np.add(values, 100))).pvalue > 1e-3
    assert stats.chisquare(np.bincount([o[0] for o in ordering_bank(10, 2000, 0)])).pvalue > 1e-3


def test_the_variants_change_the_layout_alone():
    plain, first, fixed = (
        setting(3, 2, 2, 30, kind=k) for k in ("composition", "question_first", "fixed_functions")
    )
    assert [p.lines for p in first.problems] == [p.lines for p in plain.problems]
    assert fixed.problems == plain.problems
    text = first.records()[1]["user"]
    assert text.index("Given x") < text.index(first.problems[0].lines[0])
    assert len(set(fixed.orderings)) == 30
    assert {"".join(re.findall(r"^(\w)\(", r["user"], re.M)) for r in fixed.records()} == {
        "FGH" * 3
    }
    with pytest.raises(ps.UsageError, match="only 4 orderings"):
        setting(2, 1, 1, 5, kind="fixed_functions")
