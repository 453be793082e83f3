import pytest
from hypothesis import given
from hypothesis import strategies as st

import permsnr_jax as ps
from permsnr_jax.tasks.answers import strict_answer
from permsnr_jax.tasks.problem import Problem
from permsnr_jax.tasks.scoring import mark

# Model-labelled. {} stands for the answer.
FORMS = [
    "Answer: {}",
    "ANSWER:{}",
    "H(4) = 6, so that is it.\r\n\r\nAnswer: {}\r\n",
    "Answer: u = {}",
    "Answer: H(G(F(12))) = {}",
    "Answer: z = G(31) = {}, because F(8) = 31",
    "Answer: Given x = 8, z = {}",
    "Answer: The value of z is {}.",
    "Answer: So, z is {}",
    "Answer: Based on the rules, the value of z is {}.",
    "Answer: x = 8, y = 31, z = {}",
    "Answer: {}, with y = 31",
    "Answer:\nF(8) = 31\nG(31) = {}",
    "Final Answer:\nThe value of z is {}.\n\nCheck: F(8) = 31.",
    "The answer is therefore {}. That ends step 3",
    "Answer: {}\nAnswer: X, where X is the value",
    "**Answer**: {}",
    "__Final Answer:__ *{}*",
    "Answer: `{}`",
    "Answer: ${}$",
    "Answer:\n\\[\nz = {}\n\\]",
    "## Answer\n\n{}\n\nThat used 2 rules.",
    "Answer: {}.0",
    "Answer: {} (see line 3)",
    "Answer: 500\nNo, I misread.\nAnswer: {}",
    "Answer: {}\nAll 15 rules were read, and this answer is final.",
    "Answer: {}\nThe format was:\nAnswer: X",
    "Answer: {}\n\\boxed{{500}}",
    "Answer: \\boxed{{{}}}",
    "Answer:\n1. F(8) = 31\n2. G(31) = {}",
    "Answer: To find z, we use F(8) = 31.\nThen z = {}.",
    "To get the answer: look up 8, then 31.\n\\boxed{{{}}} in 2 steps",
    "\\boxed{{500}} is wrong; \\boxed{{u = {}}} after 3 steps",
    "$\\boxed{{\\textbf{{{}}}}}$",
    "The final answer is {}, as G(31) shows.",
    "F(8) = 31, and so z equals {}.",
    "<think>Answer: 500</think>It is {}",
    "Answer: 500, maybe.</think>\nAnswer: {}",
    "Answer: {}\n<think>or Answer: 500",
]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("answer", [-73, 0, 9])
def test_each_kind_of_response_is_read(form, answer):
    found = ps.extract_answer(form.format(answer))
    assert (found, type(found)) == (answer, int)


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("Answer: −41", -41),
        ("Answer: - 41", -41),
        ("Answer: +6", 6),
        ("Answer: 12,500", 12500),
        ("Answer: 7.25", 7.25),
        ("Answer: \\frac{1}{4}", 0.25),
        ("Answer: 3 * 4 = 12", 12),
        ("That gives 9-4", 4),
        ("G(5) is not listed.\nAnswer: unknown", None),
        ("F(1) = 5\nAnswer: G(5)", None),
        ("F(1) = 5\nAnswer:", None),
        ("Answer: 1/0", None),
        ("Answer: " + "9" * 5000, None),
        ("<think>it is 5", None),
        ("No idea.", None),
        ("", None),
    ],
)
def test_unusual_numbers_and_no_answer(text, answer):
    assert ps.extract_answer(text) == answer


def test_a_response_that_was_cut_off_has_no_last_number():
    assert ps.extract_answer("First, F(8) = 31", finished=False) is None
    assert ps.extract_answer("Answer: 4\nTo check, F(8) = 31", finished=False) == 4


def test_strict_takes_only_the_exact_line():
    assert strict_answer("Working.\nAnswer: -4\n") == -4
    for text in (
        "answer: 4",
        "Answer: 4.",
        "**Answer:** 4",
        "So Answer: 4",
        "<think>\nAnswer: 4\n</think>",
    ):
        assert strict_answer(text) is None


PIECES = st.sampled_from(
    [
        "Answer",
        ":",
        " ",
        "\n",
        "-",
        "1",
        ",",
        ".",
        "=",
        "(",
        ")",
        "\\boxed{",
        "}",
        "<think>",
        "so",
        "/",
        "e",
        "*",
    ]
)


@given(
    st.one_of(st.text(), st.lists(PIECES, max_size=25).map("".join)), st.sampled_from([3, "oak"])
)
def test_any_text_is_marked(text, answer):
    marked = mark(Problem("", "", (), "", answer, (answer,)), text, True)
    assert (marked["outcome"] == "unparsed") == (marked["extracted"] is None)


@pytest.mark.parametrize(
    ("text", "outcome", "strict"),
    [
        ("Answer: red oak", "correct", True),
        ("**Answer:** Red  Oak.", "correct", False),
        ("Answer: the red oak lamp, since elm is lit", "correct", False),
        ("Not oak. \\boxed{red oak}", "correct", False),
        ("First oak, and at last red oak is lit.", "correct", False),
        ("Answer: oak", "other_chain", False),
        ("Answer: elm", "intermediate", False),
        ("Answer: oak or red oak", "other", False),
        ("Answer: not red oak", "other", False),
        ("Answer: X", "unparsed", False),
    ],
)
def test_text_answers(text, outcome, strict):
    marked = mark(Problem("", "", (), "", "red oak", ("oak", "red oak"), ("elm",)), text, True)
    assert (marked["outcome"], marked["strict_correct"]) == (outcome, strict)
