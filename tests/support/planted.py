"""Models whose behaviour is known, for a study of each bundled config."""

import json
import re
import zlib
from pathlib import Path

import numpy as np

import permsnr_jax as ps
from permsnr_jax.backend import Outcome
from permsnr_jax.config.reading import validated
from permsnr_jax.models.sources import locate
from permsnr_jax.study.study import Study
from permsnr_jax.tasks.items import LETTERS, Items
from tests.support import published, tiny
from tests.support.stand_in import StandIn

PROBLEMS = 32
SAMPLED = ("noisy", "half")
LOSSES = ("cut", "unreadable", "filtered")  # blind models, as in cut-random or cut-order
_FACTS = [
    [f"Box {name} holds {n + 50 * i} pens." for i, name in enumerate("ABC")] for n in range(32)
]


def _file(name, folder):
    path, numbers = folder / "test.jsonl", range(PROBLEMS)
    options = [[f"thing {n}-{place}" for place in range(4)] for n in numbers]
    if name == "fewshot":
        return published.labelled(path, PROBLEMS + 4)
    if name == "nq":
        return published.documents(path, PROBLEMS)
    records = {
        "mmlu": lambda n: {"subject": "art", "choices": options[n], "answer": n % 4},
        "arc": lambda n: {"choices": options[n], "answerKey": "ABCD"[n % 4]},
        "judge": lambda n: (
            {"response_A": options[n][0], "response_B": options[n][1], "label": "AB"[n % 2]}
        ),
        "tools": lambda n: {
            "function": [{"name": f"do_{n}_{place}"} for place in range(3)],
            "answer": f"do_{n}_{n % 3}",
        },
        "gsm8k": lambda n: {"question": " ".join([*_FACTS[n], "How many?"]), "answer": f"#### {n}"},
        "folio": lambda n: {"premises": _FACTS[n], "conclusion": "So.", "label": str(n % 2 == 0)},
        "prontoqa": lambda n: {
            "context": " ".join(_FACTS[n]),
            "options": ["A) True", "B) False"],
            "answer": "AB"[n % 2],
        },
    }
    if name not in records:
        return None
    asked = {} if name == "folio" else {"question": "Which is it?"}
    return published.json_lines(path, (asked | records[name](n) for n in numbers))


def small_config(name, folder):
    config = ps.load_config(name)
    config.task.file = (file := _file(name, folder)) and str(file)
    config.task.problems, config.chunk_prompts = PROBLEMS, 9999
    config.task.orderings = min(config.task.orderings, {"premises": 20, "fewshot": 24}.get(name, 8))
    config.task.settings = config.task.settings[:2] if name != "premises" else ((3, 1),)
    config.controls.forced_choice, config.controls.poolings = False, ()
    config.sampling.temperature, config.sampling.preset = None, "checkpoint"
    return config


def places(problem):
    """How many things there are to copy from."""
    return (
        len(problem.lines) // len(problem.needed)
        if problem.items is Items.RULES
        else len(problem.lines)
    )


def copied(place, problem, ordering):
    """What the option, example, final rule, document or line at that place says."""
    if problem.items.are_lettered:
        return LETTERS[place]
    if problem.items is Items.TOOLS:
        return problem.choices[ordering[place]]
    if problem.items is Items.EXAMPLES:
        return json.loads(problem.line_values[ordering[place]])["answer"]
    if problem.items is Items.RULES:
        depth = len(problem.needed)
        line = problem.lines[[line for line in ordering if line % depth == depth - 1][place]]
        return next(c for c in problem.choices if line.endswith((f"= {c}", f" {c} is lit.")))
    if problem.needed:
        return problem.answer if ordering[place] in problem.needed else f"Nowhere {ordering[place]}"
    number = int(re.search(r"\d+", problem.lines[ordering[place]])[0])
    return problem.choices[number // 50 % 2] if problem.choices else number


def _blind(number, problem, ordering):
    """Right in three problems of four, and else always gives the same wrong answer."""
    if number % 8 < 6:
        return problem.under(ordering).answer
    if problem.items.are_lettered:
        return LETTERS[ordering.index((LETTERS.index(problem.answer) - 1) % len(ordering))]
    wrong = (choice for choice in problem.choices if choice != problem.answer)
    return next(wrong, "Nowhere" if problem.accepted else 999)


def loses(model, number, ordering):
    """Whether it gives no answer: in 30% of the prompts, or mostly in the reference."""
    kind, _, how = model.partition("-")
    draw = np.random.default_rng([number, len(kind), *ordering]).random()
    is_reference = list(ordering) == sorted(ordering)
    return kind in LOSSES and draw < (0.3 if how == "random" else 0.8 * is_reference)


def spelt(said, problem):
    if said is None:
        return "..."
    if problem.items is Items.TOOLS:
        return f"[{said}()]"
    return said if problem.accepted else f"Answer: {said}"


def answer(model, number, problem, ordering):
    """None is no answer. `number` counts the problems."""
    if loses(model, number, ordering):
        return None
    kind, _, place = model.partition("-")
    rng = np.random.default_rng([number, zlib.crc32(model.encode()), *ordering])
    if kind == "copier":
        return copied(int(place), problem, ordering)
    if kind == "lover":  # of one letter, label or number
        return "Nowhere" if problem.accepted else problem.choices[1] if problem.choices else 7
    if kind == "half" and number % 2:  # a sampled copier of the first place
        return copied(0, problem, ordering)
    if kind in SAMPLED:  # sampled, and blind to the order
        return _blind(rng.integers(8), problem, ordering)
    return _blind(number, problem, ordering) if kind in ("blind", *LOSSES) else None


def run(config, models, folder, monkeypatch):
    """Returns the study's settings. Only a copier's states depend on the order."""
    base = tiny.write(folder / "base", "llama", max_position_embeddings=4096)
    config.models = tuple(str(folder / name) for name in models)
    for seed, name in enumerate(models):  # equal weights would count once
        tiny.write(folder / name, "llama", seed, max_position_embeddings=4096)
        tiny.edit_json(folder / name / "generation_config.json", do_sample=name in SAMPLED)
    for model in (base, *config.models) if config.task.reorder == "tools" else ():
        tiny.write_tokenizer(Path(model), tiny.TOOL_TEMPLATE)
    study = Study.of(validated(config))
    chat, prompts = study.chat(locate(str(base)), study.settings), {}
    for setting in study.settings:
        encoded = zip(chat.encode(setting.conversations()), setting.prompts(), strict=True)
        for index, (tokens, prompt) in enumerate(encoded):
            prompts[tokens.tobytes()] = index // len(setting.orderings), *prompt

    class Planted(StandIn):
        def load(self, checkpoint, work, dtype, aids):
            self.model = checkpoint.folder.name
            return super().load(checkpoint, work, dtype, aids)

        def run(self, requests, generation, on_work=None):
            for index, request in enumerate(requests):
                number, problem, ordering = prompts[request.tokens.tobytes()]
                said = answer(self.model, number, problem, ordering)
                states = normal_states(number, zlib.crc32(self.model.encode()))
                if self.model.startswith("copier"):
                    key = (
                        [ord(problem.under(ordering).answer)]
                        if problem.items.are_lettered
                        else ordering
                    )
                    if problem.items is Items.TOOLS:
                        key = [ordering.index(problem.choices.index(problem.answer))]
                    states += 0.5 * normal_states(*key, 0, 0)
                scores = [-9.0 * (choice != said) for choice in problem.choices]
                tokens = chat.following_tokens("", spelt(said, problem)) if generation else []
                is_cut_off = said is None and self.model.startswith("cut")
                if is_cut_off:
                    tokens = tokens[:1] * generation.sampling.max_new_tokens
                scores = scores if request.continuations else []
                yield Outcome(index, states, scores, tokens, not is_cut_off)

    monkeypatch.setattr("permsnr_jax.commands.backends.JaxBackend", Planted)
    monkeypatch.setattr("permsnr_jax.commands.run.write_report", lambda *_: None)
    assert not ps.run(config, folder / "run").failures
    return study.settings


def normal_states(*seed):
    return np.random.default_rng(seed).standard_normal((1, *StandIn.shape), np.float32)
