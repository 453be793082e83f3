import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import permsnr_jax as ps
from permsnr_jax.models.chat import Chat
from permsnr_jax.tasks import thinking
from permsnr_jax.tasks.answers import strict_answer
from permsnr_jax.tasks.problem import Problem
from permsnr_jax.tasks.scoring import mark
from tests.support import tiny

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


# Model-labelled, by the kind of mistake that each guards against.
KINDS = {
    "a question of its own": [
        ("Answer: -8\n\nQuestion: Given x = 1, what is z?\nG(2) = 30\nAnswer: 30", -8),
        ("So the answer is 21.\n\nQ: What is 3 + 3?\nA: The answer is 6.", 21),
        ("\\boxed{5}\n\n**Problem 2:** Find y.\n\\boxed{6}", 5),
        ("F(1) = 2 is a rule.\nQuestion: what is z?\nAnswer: 9", 9),
    ],
    "hashes": [
        ("7 + 1 = 8\n#### 8\nThat took 2 lines.", 8),
        ("It packs #### 1,250 jars over 5 days.", 1250),
        ("#### 1. Find y\nF(3) = 4\n#### 2. Find z\nG(4) = 17", 17),
    ],
    "a conclusion, then its setting": [
        ("z is 7 when x = 3", 7),
        ("So z is -6 when x = 12.", -6),
        ("Hence z = 5, given that F(2) = 9.", 5),
        ("F(3) = 11, and since G(11) = 7, z = 7.", 7),
        ("y = 11 and since G(11) = 7 then z = 7", 7),
        ("The train runs 240 km in 3 hours.", 240),
        ("She is done in 3 hours.", 3),
        ("They hire 4 vans (4 vans x 6 seats = 24 seats).", 4),
        ("z = 2 * (31)", 31),
    ],
    "a sentence after the marker": [
        ("Answer: The value of z from the rules above is -15.", -15),
        ("Answer: The value of u from these rules is -7", -7),
        ("Answer: Dr. Lee earns 90 dollars.", 90),
        ("Answer: It can be as long as 12 m.", 12),
        ("Answer: After 2 years the tree is 14 feet tall.", 14),
        ("Final Answer: With 5 helpers she folds 80 shirts.", 80),
        ("Answer: 40 dollars in 2 days", 40),
        ("Answer: unknown. F(1) = 5", None),
    ],
    "a marker that opens the working": [
        ("Answer: 8 + 4 = 12 rows\n12 x 5 = 60 seats\nThe hall has 60 seats.", 60),
        ("Answer: F(8) = 31\nG(31) = -2", -2),
        ("Answer: 3 * 4 = 12\nCheck: 12 / 4 = 3", 12),
        ("Answer: G(F(8)) = 7\nF(8) = 31 is the first step.", 7),
    ],
    "a passing marker": [
        ("One may think the answer is 2. But G(2) = 50.\n\\boxed{50}", 50),
        ("Either way gives the same answer: 10.\nAdding the fee, the bill is $14.", 14),
        ("The answer is 3, but that is y. So z is 18.", 18),
        ("The answer is 7. Check: F(8) = 31.", 7),
        ("The answer is \\boxed{7} after 2 steps", 7),
    ],
    "groups of digits": [
        ("Answer: 18 500", 18500),
        ("\\boxed{2\u202f000\u202f000}", 2000000),
        ("Answer: 9007199254740993", 9007199254740993),
        ("Answer: 123,456,789,012,345,678,901", 123456789012345678901),
    ],
    "an expression": [
        ("The answer is $3^{4}$.", 81),
        ("Answer: 2^10", 1024),
        ("Answer: 2**10", 1024),
        ("Answer: \\sqrt[1/99999999]{99999}", None),
        ("Answer: \\sqrt{144}", 12),
        ("\\boxed{\\frac{\\sqrt{16}}{8}}", 0.5),
        ("Answer: 1.5 \\times 10^{3}", 1500),
        ("Answer: 0.1 + 0.2", 0.3),
        ("Answer: 20 - 26", -6),
        ("Answer: 3.4 billion", 3400000000),
        ("Answer: 45^\\circ", 45),
        ("Answer: 12 (3 + 9)", 12),
        ("Answer: 30 - the value of z", 30),
        ("Answer: 9^{9^{9^{9}}}", None),
        ("Answer: (99^{99})^{99}", None),
        ("Answer: \\sqrt{-4}", None),
    ],
    "a mixed number": [
        ("\\boxed{3\\frac{1}{4}}", 3.25),
        ("The answer is $-1\\tfrac{1}{2}$ degrees.", -1.5),
        ("Answer: 5 1/2 hours", 5.5),
    ],
    "no single number": [
        ("\\boxed{2, 3, 11}", None),
        ("Answer: 4 or 5", None),
        ("The answer is 5y + 2.", None),
        ("Answer: 2\\pi", None),
        ("Answer: 16kg", 16),
        ("Answer: x + 3 = 10", 10),
    ],
    "tags and JSON": [
        ("<answer>-3</answer> after 2 lookups", -3),
        ("<ANSWER>\n70\n</ANSWER> All 10 rules agree.", 70),
        ('{"answer": 19, "steps": 2}', 19),
        ('{"final_answer": "-5", "confidence": 0.9}', -5),
    ],
}


@pytest.mark.parametrize(("text", "answer"), [case for cases in KINDS.values() for case in cases])
@pytest.mark.lowest
def test_each_kind_of_mistake_is_avoided(text, answer):
    found = ps.extract_answer(text)
    assert (found, type(found)) == (answer, type(answer))


@pytest.mark.parametrize(
    ("choices", "text", "chosen"),
    [
        ("ABC", "B. Oslo is a city in Norway.", "b"),
        ("ABC", "The answer is a town called Oslo.", None),
        ("ABC", "B. Rome is a city in Italy.", "b"),
        ("ABC", "The answer is a city called Rome.", None),
        ("ABC", "A town lies there.", None),
        ("ABC", "Answer: B) the second one", "b"),
        ("ABC", "The correct answer is (C), a river.", "c"),
        ("ABC", "answer: c", "c"),
        ("ABC", "I would pick option B, as A is wrong.", "b"),
        ("ABC", "A) no\nB) no\nC) yes\nSo it must be C.", "c"),
        ("ABC", "Answer: A) or B)", None),
        ("ABC", "Answer: B\n\nQuestion: And next?\nAnswer: C", "b"),
        (("True", "False"), "The statement is not true.", "false"),
        (("True", "False"), "Answer: It isn't false", "true"),
        (("True", "False", "Unknown"), "Is it true? It is not true.", None),
        (("True", "False", "Unknown"), "It is false, not true.", "false"),
        (
            ("True", "False", "Unknown"),
            "The answer is true at first sight. \\boxed{False}",
            "false",
        ),
    ],
)
def test_a_choice_is_read_as_it_is_meant(choices, text, chosen):
    problem = Problem("", "", (), "", choices[0], tuple(choices))
    assert mark(problem, text, True)["extracted"] == chosen


def test_results_of_earlier_rules_are_marked_again(stand_in, cli, llama, tmp_path, monkeypatch):
    def lenient(*arguments):
        return mark(*arguments) | {"correct": True}

    for command in (tiny.flags(llama, tmp_path), ["--mode=report", f"--workdir={tmp_path}"]):
        with monkeypatch.context() as patch:
            patch.setattr("permsnr_jax.workdir.marking.mark", lenient)
            patch.setattr("permsnr_jax.workdir.stamp.RULES", 1)
            cli(*command)
        assert ps.open_workdir(tmp_path).summary()["accuracy"] == 1
        log = cli(*command)[2]
        wrong = sum(not row["correct"] for row in ps.open_workdir(tmp_path).responses())
        assert wrong > 20
        assert f"{wrong} mark(s) changed" in log
    assert "rescored" not in cli(*tiny.flags(llama, tmp_path))[2]


def test_a_response_that_was_cut_off_has_no_last_number():
    assert ps.extract_answer("First, F(8) = 31", finished=False) is None
    assert ps.extract_answer("Answer: 4\nTo check, F(8) = 31", finished=False) == 4


def test_strict_takes_only_the_exact_line():
    assert strict_answer("Working.\nAnswer: -4\n") == -4
    assert strict_answer("Answer: -4\nQuestion: And then?\nAnswer: 5") == -4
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
        *("^", "\\sqrt{", "\\frac{", "####", "\nQ:", "+", "9", " when ", "<answer>"),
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
        ("First oak, and at last red oak is lit.", "unparsed", False),
        ("Not oak, but red oak is lit.", "correct", False),
        ("Answer: oak", "other_chain", False),
        ("Answer: elm", "intermediate", False),
        ("Answer: oak or red oak", "unparsed", False),
        ("Answer: not red oak", "other", False),
        ("Answer: X", "unparsed", False),
    ],
)
def test_text_answers(text, outcome, strict):
    marked = mark(Problem("", "", (), "", "red oak", ("oak", "red oak"), ("elm",)), text, True)
    assert (marked["outcome"], marked["strict_correct"]) == (outcome, strict)


PLANETS = Problem("", "", (), "", "A", tuple("ABC"), options=("Mercury", "Venus", "Mars"))
GENES = Problem("", "", (), "", "B", tuple("ABC"), options=("AA", "Aa", "aa"))
SUMS = Problem("", "", (), "", "A", tuple("ABC"), options=("4", "8", "1/2"))
VITAMINS = Problem("", "", (), "", "A", tuple("ABC"), options=("K", "A or C", "none"))
LAMPS = Problem("", "", (), "", "moon", ("moon", "kite"))
RATINGS = Problem("", "", (), "", 1, (1, 2, 3))
BRACKETED = Problem("", "", (), "", "(B)")
YES_NO, TRUTH = (
    Problem("", "", (), "", choices[0], choices) for choices in [("Yes", "No"), ("True", "False")]
)
UNDECIDABLE = Problem("", "", (), "", "True", ("True", "False", "Unknown"))


# Model-labelled. The choice that a reader would take, if there is one.
@pytest.mark.parametrize(
    ("problem", "text", "finished", "chosen"),
    [
        (PLANETS, "A) Mercury\n\nIt lies closest, at about", False, "a"),
        (PLANETS, "B. Venus is the hottest, because its", False, "b"),
        (PLANETS, "C) Mars\nWhy not the others?\nA) Mercury is too", False, "c"),
        (PLANETS, "A) Mercury\nB) Venus\nC) Ma", False, None),
        (PLANETS, "A planet such as Venus has", False, None),
        (PLANETS, "A", False, None),
        (TRUTH, "False\nThe second rule says that", False, "false"),
        (PLANETS, "Answer: A, C", True, None),
        (PLANETS, "A, C", True, None),
        (PLANETS, "The answer is A and C.", True, None),
        (PLANETS, "Answer: (A)/(B)", True, None),
        (PLANETS, "Answer: B, A is wrong", True, "b"),
        (PLANETS, "Answer: Mercury, Mars", True, None),
        (YES_NO, "So the answer (Yes or No) is unknown.", True, None),
        (YES_NO, "Answer: Yes, no rule forbids it.", True, "yes"),
        (YES_NO, "No, no.", True, "no"),
        (PLANETS, "Answer: B, I think.", True, "b"),
        (PLANETS, "Answer: A, C are right.", True, None),
        (PLANETS, "A", True, "a"),
        (YES_NO, "Is it yes or no? I say yes.", True, "yes"),
        (TRUTH, "It is false: none of the rules makes it true.", True, "false"),
        (UNDECIDABLE, "It is false: no rule shows that it is true.", True, "false"),
        (TRUTH, "As none of the rules apply, it is false.", True, "false"),
        (PLANETS, '{"answer": "B", "why": "A is cold"}', True, "b"),
        (PLANETS, "{'answer': 'Mars'}", True, "c"),
        (PLANETS, '{"answer":"C) Mars"}', True, "c"),
        (TRUTH, '{"answer": false}', True, "false"),
        (Problem("", "", (), "", "red oak"), '{"answer": "red oak", "sure": 1}', True, "red oak"),
        (PLANETS, "Answer: [B]", True, "b"),
        (PLANETS, "[[C]]", True, "c"),
        (YES_NO, "Answer: (No)", True, "no"),
        (BRACKETED, "Answer: B", True, "b"),
        (BRACKETED, "Answer: (B) Venus", True, "b"),
        (BRACKETED, "Answer: B) Venus", True, "b"),
        (PLANETS, "Answer: B Venus", True, "b"),
        (PLANETS, "Output (B) is better than Output (A).", True, None),
        (PLANETS, "Assistant A is vague. [[B]]", True, None),
        (PLANETS, "Assistant B is better than Assistant A in every way.", True, None),
        (PLANETS, "(A) is worse than (B), as Mars shows.", True, None),
        (PLANETS, "(A) is worse than (B), because", False, None),
        (PLANETS, "My view:\nA: vague.\nI prefer B", True, None),
        (PLANETS, "Mars is farther out than Venus.", True, None),
        (PLANETS, "A good choice is (B). I like it.", True, "b"),
        (PLANETS, "(A) is wrong, so it must be (C).", True, "c"),
        (SUMS, "The ratio comes to 1/4. The answer is not listed.", True, None),
        (SUMS, "The sum comes to 4. The answer is none of them.", True, None),
        (SUMS, "It comes to 0.4, or to -8.", True, None),
        (SUMS, "It comes to 1/2.", True, "c"),
        (PLANETS, "Answer:\nA) Mercury\nB) Venus\nC) Mars", True, None),
        (PLANETS, "Answer: B) Venus\nA) Mercury is too cold.", True, "b"),
        (PLANETS, "Answer: B) Venus or C) Mars", True, None),
        (PLANETS, "Answer: (B) Venus and (C) Mars", True, None),
        (PLANETS, "Answer: B, or maybe C", True, None),
        (PLANETS, "Answer: B, not A or C", True, "b"),
        (PLANETS, "\\boxed{B} or \\boxed{C}", True, None),
        (PLANETS, "\\boxed{B}\nNo, it is \\boxed{C}", True, "c"),
        (VITAMINS, "Answer: (B) A or C, as the text says", True, "b"),
        (TRUTH, "Answer: True (or False)", True, None),
        (LAMPS, "Answer: the moon, the kite", True, None),
        (LAMPS, "Answer:\n- moon\n- kite", True, None),
        (LAMPS, "Answer: moon, and the kite is dark", True, "moon"),
        (RATINGS, "It could be 1, 2 or 3.", True, None),
        (RATINGS, "Output 1 is better than Output 2", True, None),
        (RATINGS, "The answer is not 2.", True, None),
        (RATINGS, "Of the 12 lines, I take 2.", True, 2),
        (RATINGS, "1 is vague, and 3 too.\nAnswer: 2", True, 2),
        (GENES, "Answer: Aa", True, "b"),
        (GENES, "Answer: aa.", True, "c"),
    ],
)
def test_a_response_gets_a_choice_only_where_it_makes_one(problem, text, finished, chosen):
    found = mark(problem, text, finished)
    is_a_choice = found["outcome"] in ("correct", "other_chain")
    assert (found["extracted"] if is_a_choice else None) == chosen


@pytest.mark.parametrize(
    ("problem", "pattern", "text", "extracted"),
    [
        (PLANETS, r"Output \((a|b)\) is better", "Output (b) is better than Output (a).", "b"),
        (PLANETS, r"\[\[(.+?)\]\]", "[[A]]? No, A is vague. [[B]]", "b"),
        (PLANETS, r"\[\[(.+?)\]\]", "<think>[[A]]</think>Answer: A", None),
        (PLANETS, r"\[\[(A)\]\]|\[\[(B)\]\]", "[[B]]", "b"),
        (PLANETS, r"pick (\w+)|none", "I pick Mars", "c"),
        (PLANETS, r"pick (\w+)|none", "I pick Mars, or none", None),
        (Problem("", "", (), "", 3), r"total=(\S+)", "total=-1,250 in 3 steps", -1250),
        (Problem("", "", (), "", "oak"), r"(?s)<(.+)>", "Answer: elm <Red\nOak>", "red oak"),
    ],
)
def test_a_pattern_says_how_to_read_a_response(problem, pattern, text, extracted):
    assert mark(problem, text, True, pattern)["extracted"] == extracted


def test_a_new_pattern_marks_the_saved_responses_again(stand_in, cli, llama, tmp_path, monkeypatch):
    decode = Chat.decode
    monkeypatch.setattr(Chat, "decode", lambda *given: decode(*given) + "\n")  # a finished line
    assert cli(*tiny.flags(llama, tmp_path))[0] == 0
    monkeypatch.delattr("tests.support.stand_in.StandIn.run")
    assert cli(f"--workdir={tmp_path}", r"--config.task.pattern=^\D*([0-9])")[0] == 0
    assert cli("--mode=report", f"--workdir={tmp_path}")[0] == 0
    rows = ps.open_workdir(tmp_path).responses()
    digits = [re.findall(r"^\D*([0-9])", row["text"]) for row in rows]
    assert [row["extracted"] for row in rows] == [int(d[0]) if d else None for d in digits]
    assert any(digits)
    for pattern, message in {"(": "does not compile", "a": "has no group"}.items():
        assert message in cli(f"--workdir={tmp_path}", f"--config.task.pattern={pattern}")[2]


@pytest.mark.parametrize(
    ("opens", "closes"),
    [
        ("[THINK]", "[/THINK]"),
        ("<seed:think>", "</seed:think>"),
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    ],
)
def test_thinking_is_no_answer_in_any_spelling(opens, closes):
    assert ps.extract_answer(f"{opens}Answer: 5{closes}It is 7.") == 7
    assert ps.extract_answer(f"{opens}Answer: 5") is None
    assert thinking.closing(f"assistant\n{opens}\n") == closes
    assert not thinking.closing(f"assistant\n{opens}\n{closes}\n")


def test_a_final_channel_may_name_its_format():
    response = "<|channel|>analysis<|message|>Answer: 4<|end|><|start|>assistant"
    response += "<|channel|>final <|constrain|>json<|message|>Answer: 5"
    assert ps.extract_answer(response, True) == 5
