"""A workdir of made-up results, for testing reports."""

import dataclasses
import re

import numpy as np

from permsnr_jax.config.fields import Config, Sampling, TaskOptions
from permsnr_jax.models.catalog import run_and_step
from permsnr_jax.tasks.settings import make_settings
from permsnr_jax.workdir.admission import Admitted
from permsnr_jax.workdir.marking import Final
from permsnr_jax.workdir.records import Summary
from permsnr_jax.workdir.size import Size
from permsnr_jax.workdir.statistics import of_pooling
from permsnr_jax.workdir.store import locked


def parameters(model):
    """A tenth more than the name's last size."""
    sizes = re.findall(r"([\d.]+)[Bb]\b", model)
    return int(float(sizes[-1]) * 1.1e9) if sizes else 1000


def write_workdir(path, *arguments, **options):
    with locked(path) as store:
        _fill(store, *arguments, **options)
    return path


def _fill(
    workdir, models, pairs=((2, 4),), problems=6, orderings=6, seed=0, preamble="", forced=True
):
    settings = make_settings(TaskOptions(pairs, problems, orderings), seed)
    rng = np.random.default_rng(len(models[0]) + seed)
    sizes = {setting.name: Size.asked(Config(), setting) for setting in settings}
    about = {"fixed": {"seed": seed}, "config": dataclasses.asdict(Config())}
    workdir.claim(Admitted(settings, {}, []), sizes, **about)
    for model in models:
        workdir.register(model, None, model, "jax")
        skill = rng.beta(0.7, 0.9)
        for setting in settings:
            strength = np.sin(np.linspace(0, 2.6, 9))[:, None] * (
                0.2 + 0.2 * skill + 0.1 * rng.random()
            )
            states = strength * rng.standard_normal((orderings, 9, 16)) + rng.standard_normal(
                (problems, orderings, 9, 16)
            )
            states, rows = states.astype(np.float32), []
            for index in range(problems * orderings):
                problem, ordering = divmod(index, orderings)
                asked = setting.problems[problem]
                value = (
                    asked.answer
                    if rng.random() < skill
                    else rng.choice([*asked.choices, *asked.intermediates, 500])
                )
                rows.append(
                    {"problem": problem, "ordering": ordering, "prompt_tokens": 200, "tokens": 4}
                    | {"text": f"{preamble}Answer: {value}", "finished": True}
                    | {
                        "choice_scores": [
                            rng.random() + skill * (c == asked.answer)
                            for c in asked.choices
                            if forced
                        ]
                    }
                )
            found = of_pooling(setting, 0, "mean", states, with_controls=True)
            summary = {"model": model, "source": model, "setting": setting.name}
            summary |= {
                "problems": problems,
                "orderings": orderings,
                "problem_range": [0, problems],
                "poolings": ["mean"],
                "sampling": Sampling(max_new_tokens=9).values(),
                "seed": seed,
                "parameters": parameters(model),
                "dtype": "float32",
            }
            summary |= {
                "revision": None,
                "twin": False,
                "opens_thinking": False,
                "pooled_kept": False,
            }
            summary |= dict.fromkeys(("weights", "device")) | {"step": run_and_step(model)[1]}
            texts = "architecture", "tokenizer", "prompt_style", "template_date", "tokens_digest"
            summary |= dict.fromkeys(texts, "") | {"backend": "jax", "stop_tokens": []}
            final = Final.of(found.added_to(Summary(**summary)), rows).marked(setting)
            workdir.writer(workdir.result(setting.name, model)).finish(final, found.controls)
    workdir.update()
