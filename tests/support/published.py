"""Small files of our own, in the layouts in which the benchmarks are published."""

import csv
import gzip
import json

import pyarrow
import pyarrow.parquet

QUESTIONS = [
    ("anatomy", "Which bone is the longest?", ["Femur", "Tibia", "Ulna", "Radius"], 0),
    ("anatomy", ' Say "when",\nand {{ 7 * 7 }} or {x}? ', [" one", "two ", "1, 2", "N/A"], 3),
    ("anatomy", "Which holds?", ["Bone", "Skin", "Both A and B", "None of the above"], 2),
    ("anatomy", "How many ribs has a side?", ["12", "10", "12", "7"], 0),
    (
        "world_religions",
        "Which is a worm?",
        ["A. thaliana", "B. subtilis", "C. elegans", "D. rerio"],
        2,
    ),
    ("world_religions", "What is 1 + 1?", ["3", "2", "1", "0"], 1),
    ("world_religions", "Which café is naïve’s?", ["é", "None", "NA", "<b>"], 1),
]
FIXED = (2, 3)


def mmlu_parquet(path, questions=QUESTIONS):
    names = ("subject", "question", "choices", "answer")
    table = pyarrow.Table.from_pylist(
        [dict(zip(names, question, strict=True)) for question in questions]
    )
    features = {"answer": {"names": list("ABCD"), "_type": "ClassLabel"}}
    about = {"huggingface": json.dumps({"info": {"features": features}})}
    pyarrow.parquet.write_table(table.replace_schema_metadata(about), path)
    return path


def mmlu_csv(folder, questions=QUESTIONS, split="test"):
    folder.mkdir(exist_ok=True)
    for subject in {question[0] for question in questions}:
        with (folder / f"{subject}_{split}.csv").open("w", newline="", encoding="utf-8") as file:
            rows = ([q, *options, "ABCD"[key]] for s, q, options, key in questions if s == subject)
            csv.writer(file).writerows(rows)
    return folder / "*.csv"


def json_lines(path, records):
    data = "".join(json.dumps(record) + "\n" for record in records).encode()
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return path


def arc(path, ai2=False, count=6):
    records = []
    for index in range(count):
        labels = ["ABCD", "1234", "ABC"][index % 3]
        stem, texts = (
            f"Which is {index}?",
            [f"thing {index}-{label}" for label in range(len(labels))],
        )
        record = {"question": stem, "choices": {"text": texts, "label": list(labels)}}
        if ai2:
            choices = [{"text": t, "label": label} for t, label in zip(texts, labels, strict=True)]
            record = {"question": {"stem": stem, "choices": choices}}
        records.append({"id": f"Mercury_{index}", **record, "answerKey": labels[index % 2]})
    return json_lines(path, records)


def labelled(path, count=10):
    texts = ({"text": f"film number {n}", "label": ("pos", "neg")[n % 2]} for n in range(count))
    return json_lines(path, texts)


def documents(path, count=4, gold=lambda n: f"It is in Town{n}.", other="Nothing.", answers=None):
    def record(n):
        texts = [gold(n) if place == n % 5 else other for place in range(5)]
        ctxs = [
            {
                "id": str(i),
                "title": f"T{n}{i}",
                "text": text,
                "hasanswer": False,
                "isgold": i == n % 5,
            }
            for i, text in enumerate(texts)
        ]
        return {
            "question": f"where is {n}",
            "answers": answers or [f"Town{n}", "1,024"],
            "ctxs": ctxs,
        }

    return json_lines(path, map(record, range(count)))
