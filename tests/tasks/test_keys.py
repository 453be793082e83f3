"""The right key and the right prompt, from files in the layouts that are published."""

import csv
import gzip
import io
import itertools
import json
import re
from dataclasses import replace

import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

import permsnr_jax as ps
from permsnr_jax.config.fields import PromptOptions, TaskOptions
from permsnr_jax.tasks.items import Items
from permsnr_jax.tasks.problem_file import read_problems
from permsnr_jax.tasks.scoring import mark
from permsnr_jax.tasks.settings import make_settings
from tests.support import tiny


def table(records, delimiter=",", header=True):
    text = io.StringIO()
    rows = csv.DictWriter(text, records[0], delimiter=delimiter)
    if header:
        rows.writeheader()
    rows.writerows(records)
    return text.getvalue()


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")

    def call(content, columns="", name="a.jsonl", skipped=None, **options):
        if isinstance(content, list):
            content = table(content) if ".csv" in name else "\n".join(map(json.dumps, content))
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        pairs = tuple(tuple(pair.split("=")) for pair in columns.split(",") if pair)
        task = TaskOptions(file=str(folder / name), columns=pairs, **options)
        return read_problems(task.file, task, skipped=skipped)

    return call


@pytest.fixture(scope="module")
def keyed(read):
    """The text of each problem's right option, which must be the same in every ordering."""

    def call(*arguments, **options):
        found = []
        for problem in read(*arguments, reorder="choices", **options):
            texts = set()
            for order in itertools.permutations(range(len(problem.lines))):
                shown = dict(re.findall(r"^([A-Z])\) (.*)", problem.user_text(order), re.M))
                texts.add(shown[problem.under(order).answer])
            (text,) = texts
            found.append(text)
        return found

    return call


def quiz(*rows):
    return [{"before": "Pick one.", "choices": options, "answer": key} for options, key in rows]


COUNTS = (["2", "3", "1", "0"], 2)


@pytest.mark.parametrize("rows", [[COUNTS], [COUNTS, (["fox", "owl"], 1)], [(["fox", "owl"], 1)]])
def test_a_number_is_an_index_or_a_text_only_where_the_setting_says_so(rows, keyed):
    with pytest.raises(ps.UsageError, match=r"set task\.columns=answer_index=answer, "):
        keyed(quiz(*rows))
    assert keyed(quiz(*rows), "answer_index=answer") == [options[key] for options, key in rows]


def test_a_number_that_can_be_no_index_is_a_text(keyed):
    assert keyed(quiz(COUNTS), "answer_text=answer") == ["2"]
    assert keyed(quiz(COUNTS, (["7.0", "8"], 7))) == ["2", "7.0"]


def test_the_whole_file_decides_however_few_problems_are_used(read, tmp_path):
    rows = quiz((["O", "AB", "A", "B"], "A"), (["x", "y", "z", "w"], "D"))
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = TaskOptions(file=str(path), reorder="choices", problems=1)
    drawn = [make_settings(task, seed)[0].problems[0] for seed in range(8)]
    assert {(problem.lines[0], problem.answer) for problem in drawn} == {("O", "A"), ("x", "D")}
    rows = quiz(*[(["fox", "owl"], 1)] * 9, (["fox", "owl"], 2))
    path.write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(ps.UsageError, match=r"line 10: .*from 1, set task.columns=answer_number="):
        make_settings(replace(task, columns=(("answer_index", "answer"),)), 0)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([(["O", "AB", "A", "B"], "A")], ["O"]),
        ([(["O", "AB", "A", "B"], "A"), (["O", "AB", "A", "B"], "AB")], ["A", "AB"]),
        ([(["fox", "owl", "", None], "(B)")], ["owl"]),
        ([(["A)12", "B)18", "C)30"], "C"), (["A)A)1", "B)B)2"], "b.")], ["30", "2"]),
        ([(["1) fox", "2) owl"], 2), (["1.5", "2.5"], "2.5")], ["owl", "2.5"]),
        ([(["AA", "Aa", "aa"], "Aa"), (["g", "g'", "g''"], "g'")], ["Aa", "g'"]),
        ([({"text": ["fox", "owl"], "label": ["1", "2"]}, "1")], ["fox"]),
        ([([{"text": "fox", "label": "Y"}, {"text": "Y", "label": "N"}], "Y")], ["fox"]),
        ([({"A": "fox", "B": "owl"}, "B"), (["fox", "owl"], ["owl"])], ["owl", "owl"]),
    ],
)
@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_the_key_names_the_option_that_the_file_means(rows, expected, name, keyed):
    assert keyed(quiz(*rows), name=name) == expected


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([(["fox", "", "owl", "elk"], "C")], "an empty option"),
        ([(["O", "AB", "A"], "A"), (["x", "y"], "x"), (["x", "y"], "B")], "letter and another's"),
        ([(["fox", "owl"], "C")], "names none of them"),
    ],
)
def test_a_key_in_doubt_is_refused(rows, cause, keyed):
    with pytest.raises(ps.UsageError, match=f"line 1: .*{cause}"):
        keyed(quiz(*rows))


@pytest.mark.parametrize(
    "option",
    ["Both A and B", "None of the above", "all of the above.", "(a) or (b)", "A, B", "Option A"],
)
def test_an_option_that_refers_to_places_is_not_moved(option, keyed, read):
    kept = ["None of the pups", "Above 100 degrees", "I and II", "A cat or a dog"]
    rows, skipped = quiz((["fox", "owl", option], "C"), (kept, "D")), {}
    assert keyed(rows, skipped=skipped) == kept[3:]
    assert skipped == {"with an option that refers to others by their place": ["line 1"]}
    assert read([rows[0] | {"lines": ["a", "b"]}])[0].after.endswith(f"C) {option}")


# Model-labelled.
REFERRING = """
a. and c. above | All of these | Both. | Neither | None of these options are correct
None of the others | All of the given options | None of the mentioned | Both 2 and 3. | Either AB
Any 2 of the above values | All of the options given | 上記のすべて | 上記のAとC | AとBの両方
いずれでもない。 | 以上都是 | 以上皆非 | 위의 모든 것
Todas las anteriores | Ninguna de las anteriores
Toutes les réponses ci-dessus | Aucune de ces réponses | Alle oben genannten | Keines davon
Tutte le precedenti | Nenhuma das anteriores | Semua jawaban di atas | جميع ما سبق | उपरोक्त सभी
উপরের সবগুলো | Yote yaliyo hapo juu | Gbogbo èyí tó wà lókè | Все перечисленное | A y C | A和B
"""
STANDING = """
None | Both the length and area | These plants need light | 98% or above | Vitamin A | a*(c + d)
DNAとRNAの化学的性質 | 世界のすべての国に感染する | Todos los mamíferos
Alle Vögel fliegen | 18岁以上
"""


@pytest.mark.parametrize(("texts", "is_fixed"), [(REFERRING, True), (STANDING, False)])
def test_options_that_refer_to_others_are_fixed_in_each_language(texts, is_fixed, read):
    rows = quiz(*((["x", "y", "z", text], "A") for text in re.split(r" \| |\n", texts.strip())))
    problems = read(rows, reorder="choices", score="loglik")
    assert [
        problem.lines[3]
        for problem in problems
        if (problem.items is Items.FIXED_OPTIONS) != is_fixed
    ] == []


@pytest.mark.parametrize(("fixed", "expected"), [(None, "110"), ("", "000"), ("^se", "011")])
def test_task_fixed_says_which_options_stay(fixed, expected, read):
    rows = quiz((["x", "All of these"], "A"), (["x", "x"], "A"), (["x", "see left"], "A"))
    problems = read(rows, reorder="choices", score="loglik", fixed=fixed)
    assert (
        "".join(str(int(problem.items is Items.FIXED_OPTIONS)) for problem in problems) == expected
    )


@pytest.mark.parametrize("item", [None, "{{ letter }}) {{ text }}"])
def test_a_files_own_letters_key_its_options_wherever_they_stand(item, tmp_path):
    rows = quiz(
        *[(["(A)fox", "(B)owl", "(C)elk"], "B")] * 3,
        (["(A)fox", "(C)elk", "(B)owl"], "B"),
        (["A? fox", "(C)elk", "B owl"], "B"),
        (["(A)fox", "owl B.", "(C)elk"], "B"),
        (["(A)fox", "(C)Both A and B", "(B)owl"], "B"),
    )
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task, skipped = TaskOptions(file=str(path), reorder="choices", score="loglik"), {}
    problems = read_problems(str(path), task, skipped, PromptOptions(item=item))
    assert [problem.answer for problem in problems] == list("BBBCC")
    assert {problem.lines_text((0, 1, 2)) for problem in problems} == {
        "A) fox\nB) owl\nC) elk",
        "A) fox\nB) elk\nC) owl",
    }
    assert list(skipped.values()) == [["line 6"], ["line 7"]]


def test_initials_are_no_labels_in_a_file_that_has_none(keyed):
    rows = quiz((["C. elegans", "A. thaliana", "B. subtilis"], "A"), *[(["x", "y"], "A")] * 2)
    assert keyed(rows)[0] == "C. elegans"


@pytest.mark.parametrize("label", [-1, "-1", "-", None, "", float("nan"), ...])
@pytest.mark.parametrize("place", [0, 2])
def test_a_record_without_a_label_is_skipped(label, place, read):
    for classes, options, columns in (
        ([0, 1], {}, ""),
        (["no", "yes"], {}, ""),
        (["A", "B"], {"choices": ["x", "y"]}, ""),
        ([0, 1], {"choices": ["x", "-1"]}, "answer_index=answer"),
    ):
        rows = [{"lines": ["a", "b"], "answer": key} | options for key in classes]
        rows.insert(place, rows[0] | {"answer": label})
        if label is ...:
            del rows[place]["answer"]
        skipped = {}
        problems = read(rows, columns, skipped=skipped, score="loglik")
        assert [len(problem.choices) for problem in problems] == [2, 2]
        assert skipped == {"whose answer is missing": [f"line {place + 1}"]}


def test_minus_one_stays_where_it_is_a_result_or_a_listed_class(read):
    def answers(keys, columns="", **options):
        rows = [{"lines": ["a", "b"], "answer": key} for key in keys]
        return [problem.answer for problem in read(rows, columns, **options)]

    assert answers([-1, 7]) == [-1, 7]
    assert answers([-1, 0, 1], "choices=-1|0|1", score="loglik") == [-1, 0, 1]
    assert answers(["-", "+"], score="loglik") == ["-", "+"]
    assert answers([-1, "yes"]) == ["yes"]


@pytest.mark.parametrize(
    "texts",
    [
        ['"Go," he said.', 'A 5" nail'],
        ['"An open quotation', "plain", 'that closes here"'],
        ['"Whole."', 'He said "no" twice'],
    ],
)
def test_quotation_marks_in_a_tsv_file_are_text_unless_a_writer_put_them(texts, read):
    rows = [{"before": text, "lines": '["a", "b"]', "answer": 1} for text in texts]
    bare = "\n".join("\t".join(map(str, row)) for row in [rows[0], *map(dict.values, rows)])
    assert [problem.before for problem in read(bare, name="a.tsv")] == texts
    rows.append(rows[0] | {"before": "two\tcells\nand lines"})
    quoted = read(table(rows, "\t"), name="a.tsv")
    assert [problem.before for problem in quoted] == [row["before"] for row in rows]


def test_a_tsv_file_with_two_readings_is_refused(read):
    text = 'before\tanswer\tnote\n"a\t1\nb"\t2\ta 5" nail\n'
    with pytest.raises(ps.UsageError, match="may be text or may join its lines"):
        read(text, name="a.tsv")


def test_choices_that_are_only_letters_are_not_shown(read):
    (problem,) = read([{"lines": ["a", "b"], "choices": ["A", "B", "C"], "answer": "B"}])
    assert (problem.after, problem.answer, problem.choices) == ("", "B", ("A", "B", "C"))


@pytest.mark.parametrize("columns", ["", "choices=A|B|C|D", "choices=A+B+C+D"])
def test_columns_a_to_d_are_the_options(columns, keyed):
    row = {"before": "Pick.", "A": "fox", "B": "owl", "C": "7", "D": "", "answer": "C"}
    assert keyed([row], columns, "a.csv") == ["7"]


@pytest.mark.parametrize(
    ("name", "role"),
    [
        *((name, "after") for name in ("question", "Query", "prompt", "messages")),
        *[("instruction", "before"), ("system_prompt", "system"), ("options", "choices")],
    ],
)
def test_a_part_of_the_prompt_is_never_dropped_unasked(name, role, read):
    text = ["fox", "Zebra"] if role == "choices" else "Zebra"
    rows = [{"lines": ["a", "b"], name: text, "answer": "B"}]
    with pytest.raises(ps.UsageError, match=rf"use it with task\.columns={role}={name}, or"):
        read(rows)
    seen = (read(rows, f"{role}={column}")[0].messages((0, 1)) for column in (name, ""))
    assert ["Zebra" in str(messages) for messages in seen] == [True, False]


def test_a_message_has_the_users_column_and_the_whole_setting(keyed):
    rows = [{"question": "Pick.", "choices": COUNTS[0], "gold": 2}]
    with pytest.raises(ps.UsageError, match=r"columns=answer=gold,after=question, or"):
        keyed(rows, "answer=gold")
    with pytest.raises(
        ps.UsageError, match=r'"gold" \(the answer\).*=after=question,answer_index=gold'
    ):
        keyed(rows, "after=question,answer=gold")


@pytest.mark.parametrize("missing", ["NA", "n/a", "NaN", "NULL", "None"])
def test_a_missing_answer_is_skipped_and_counted(missing, read):
    rows, skipped = [{"lines": "a\nb", "answer": key} for key in (missing, 3)], {}
    assert [problem.answer for problem in read(rows, name="a.csv", skipped=skipped)] == [3]
    assert skipped == {"whose answer is missing": ["line 3"]}


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_any_answer_of_a_list_is_right(name, read):
    rows = [{"lines": ["a", "b"], "answer": key} for key in (["oak", "an oak"], ["3", "4"], True)]
    tree, number, truth = read(rows, name=name)
    for problem, right in {tree: ["oak", "An oak."], number: [3, 4], truth: ["true"]}.items():
        marks = [mark(problem, f"Answer: {text}", True)["correct"] for text in (*right, "5")]
        assert marks == [True] * len(right) + [False]
    assert read([tree.stored()])[0] == tree, "an export reads back"


def test_a_class_label_is_its_name(read, keyed):
    def parquet(rows, names):
        features = {"answer": {"names": names, "_type": "ClassLabel"}}
        about = {"huggingface": json.dumps({"info": {"features": features}})}
        with_classes, sink = (
            pyarrow.Table.from_pylist(rows).replace_schema_metadata(about),
            io.BytesIO(),
        )
        pyarrow.parquet.write_table(with_classes, sink)
        return sink.getvalue()

    data = parquet([{"lines": ["a", "b"], "answer": n} for n in (2, 0)], ["yes", "maybe", "no"])
    assert [problem.answer for problem in read(data, name="a.parquet")] == ["no", "yes"]
    for columns in ("", "answer_index=answer"):
        assert keyed(parquet(quiz(COUNTS), list("ABCD")), columns, "a.parquet") == ["1"]


@pytest.mark.parametrize(
    "text",
    [
        "Tom has 1.|Ann has 2.||How many?",
        "b is twice a.|c is 3.||What is b?",
        "A beats B.|B beats C.||Who wins?",
        "Mr. Ode has 3.5 lbs. of tea.|He wakes at 5 a.m.||How much is left? (Round down.)",
        'Bo says "Go. Now."|Al pays $4!||Find the sum. Round to a whole number.',
        "1. Ann is in.|2. Bo is out (he left. Really).||Who is in?",
    ],
)
def test_sentences_stay_whole_and_the_question_stays_last(text, read):
    moved, question = text.split("||")
    (problem,) = read([{"lines": re.sub(r"\|+", " ", text), "answer": 1}], split="sentences")
    assert (problem.lines, problem.after) == (tuple(moved.split("|")), question)


@pytest.mark.parametrize("doubtful", ["Ann met J. Smith.", "It ends at 5 p.m. Monday.", 'Say "hi.'])
def test_a_cut_in_doubt_skips_the_record(doubtful, read):
    rows, skipped = [{"lines": f"{t} Bo ran. Who won?", "answer": 1} for t in (doubtful, "Go.")], {}
    assert len(read(rows, split="sentences", skipped=skipped)) == 1
    assert skipped == {"whose sentences cannot be told apart for certain": ["line 1"]}


ROWS = [
    {"before": "Facts; all, true", "lines": ["It's a, b", "c; d"], "answer": 3, "note": "x" * size}
    for size in (1, 140_000)
]


@pytest.mark.parametrize(
    ("name", "content", "columns"),
    [
        ("a.csv", table(ROWS, ";"), ""),
        ("a.csv", table(ROWS, "\t"), ""),
        ("a.csv", "My data, as of May\n\n" + table(ROWS, ";"), ""),
        ("a.csv", "My data,,,\nwith an answer each\n" + table(ROWS), ""),
        ("a.csv", table(ROWS, header=False), "before=0,lines=1,answer=2"),
        ("a.csv", table(ROWS, ";", header=False), "before=0,lines=1,answer=2"),
        ("a.txt", table(ROWS, "\t").encode("utf-16"), ""),
        ("a.csv.gz", gzip.compress(table(ROWS).encode()), ""),
        ("a.json.gz", gzip.compress(json.dumps(ROWS).encode()), ""),
        ("a.json", json.dumps({"version": 1, "data": ROWS}, indent=1), ""),
        ("a.json", "".join(json.dumps(row, indent=1) for row in ROWS), ""),
        ("a.jsonl", [{"x": row} for row in ROWS], "before=x.before,lines=x.lines,answer=x.answer"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_each_way_of_saving_reads_like_the_clean_file(name, content, columns, read):
    assert read(content, columns, name) == read(ROWS)


def test_documents_and_nested_keys(read, keyed):
    documents = [{"title": "Oaks", "text": "They grow.", "score": 1}, {"text": "Elms fall."}]
    (problem,) = read([{"lines": documents, "answer": "oak"}])
    assert problem.lines == ("Oaks: They grow.", "Elms fall.")
    options = [{"text": "fox", "label": "1"}, {"text": "owl", "label": "2"}]
    rows = [{"question": {"stem": "Pick.", "choices": options}, "answerKey": "1"}]
    columns = "after=question.stem,choices=question.choices.text,answer=answerKey"
    assert keyed(rows, columns) == keyed(rows, columns, "a.csv") == ["fox"]
    with pytest.raises(ps.UsageError, match="under each of 'train', 'test'"):
        read(json.dumps({"train": ROWS, "test": ROWS}))


OPTIONS = st.lists(
    st.sampled_from(["0", "1", "2", "3", "1.5", "A", "B", "C", "a", "AB", "Aa", "fox", "it's, so"]),
    min_size=2,
    max_size=4,
    unique=True,
).filter(lambda texts: not all(re.fullmatch("[A-Ca]", text) for text in texts))


def labelled(texts, labels):
    return {"text": texts, "label": list(labels[: len(texts)])}


LAYOUTS = {  # the columns, and a record from the options and the right one's index
    "index": ("answer_index=answer", lambda texts, i: {"choices": texts, "answer": i}),
    "number": ("answer_number=answer", lambda texts, i: {"choices": texts, "answer": i + 1}),
    "text": ("answer_text=answer", lambda texts, i: {"choices": texts, "answer": texts[i]}),
    "letter": ("", lambda texts, i: {"choices": texts, "answer": "ABCD"[i]}),
    "bracketed": ("", lambda texts, i: {"choices": texts, "answer": f"({'ABCD'[i]})"}),
    "prefixed": (
        "",
        lambda texts, i: {"choices": list(map("{}){}".format, "ABCD", texts)), "answer": "ABCD"[i]},
    ),
    "labels": ("", lambda texts, i: {"choices": labelled(texts, "1234"), "answer": i + 1}),
    "dotted": (
        "choices=own.text",
        lambda texts, i: {"own": labelled(texts, "DCBA"), "answer": "DCBA"[i]},
    ),
    "columns": (
        "",
        lambda texts, i: dict(zip("ABCD", [*texts, "", ""], strict=False), answer="ABCD"[i]),
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@given(
    sets=st.lists(st.tuples(OPTIONS, st.integers(0, 11)), min_size=1, max_size=3),
    name=st.sampled_from(["a.jsonl", "a.csv"]),
)
def test_the_key_stays_on_its_option_in_every_layout(layout, keyed, sets, name):
    columns, record = LAYOUTS[layout]
    rows = [{"before": "Pick."} | record(texts, i % len(texts)) for texts, i in sets]
    expected = [texts[i % len(texts)] for texts, i in sets]
    assert keyed(rows, columns, name) == expected
    if layout == "index":  # without the setting, it is right or it is refused
        try:
            assert keyed(rows, "", name) == expected
        except ps.UsageError as error:
            assert "answer_index=answer" in str(error)


def test_a_dry_run_shows_what_the_model_reads(cli, llama, tmp_path):
    rows = quiz((["fox", "owl\x1b"], "A"), (["x", "All of the above"], "B"), (["y", "z"], "B"))
    (file := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = tiny.flags(llama, tmp_path / "run", task__file=file, task__reorder="choices")
    status, output, log = cli("--dry-run", *flags)
    assert status == 0, log
    assert not (tmp_path / "run").exists()
    for shown in (
        "user\nPick one.\n\nA) fox\nB) owl\\x1b<end>\nassistant\n\n--- The key is A) fox",
        "user\nPick one.\n\nA) owl\\x1b\nB) fox<end>\nassistant\n\n--- The key is B) fox",
        "Problems used: 2 in a.\nAlso skipped 1 record(s) with an option that refers",
    ):
        assert shown in output
