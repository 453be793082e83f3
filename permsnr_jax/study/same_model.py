"""Whether a server still has the model behind a workdir's answers. Its name does not show that."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

import numpy as np
import scipy

from permsnr_jax.study.errands import Errand
from permsnr_jax.tasks.orderings import shuffled
from permsnr_jax.tasks.problem import Setting
from permsnr_jax.tasks.status import Status, status_of
from permsnr_jax.workdir.answers import meaning_of
from permsnr_jax.workdir.chunks import Held, Row
from permsnr_jax.workdir.folder import ResultFolder
from permsnr_jax.workdir.marking import forced_choices, with_marks

_SAMPLE = 24  # prompts that are asked again
_RISK = 0.005  # of refusing the same model
_ALLOWANCE = 0.2  # of the answers, which other hardware may change beyond the noise


class Known(NamedTuple):
    errand: Errand
    row: Row
    repeat: Row | None


def known_answers(folder: ResultFolder, setting: Setting, limit: int) -> Iterator[Known]:
    repeats = folder.repeats.chunks.held()
    for prompt, held in folder.chunks.held().items():
        again = repeats.get(prompt, Held())
        if held.choice_scores:
            first, second = (
                Row(problem=prompt[0], ordering=prompt[1], choice_scores=h.choice_scores)
                for h in (held, again)
            )
            yield Known(
                Errand(folder, setting, prompt, 0), first, second if again.choice_scores else None
            )
        elif held.responses:
            row = max(
                held.responses, key=lambda response: (response["finished"], response["tokens"])
            )
            tokens = max(limit, row["tokens"] + 1) if row["finished"] else row["tokens"]
            yield Known(Errand(folder, setting, prompt, tokens), row, again.response(tokens))


def difference_from(
    known: Sequence[Known], ask_all: Callable[[list[Errand]], Sequence[Row | None]], label: str
) -> str | None:
    """Asks a sample again. Says how it differs, if that is more than the server's noise."""
    repeated = [one for one in known if one.repeat]
    population = repeated if len(repeated) >= _SAMPLE else known
    sample = [population[index] for index in shuffled(len(population), label)[:_SAMPLE]]
    now = ask_all([one.errand for one in sample])
    changes = _changes((one.errand, one.row, row) for one, row in zip(sample, now, strict=True))
    if sum(changes) <= _ALLOWANCE * len(changes):
        return None
    noise = _changes(repeated)
    if population is not repeated:
        errands = [replace(one.errand, is_repeat=True) for one in sample]
        noise += _changes(zip(errands, now, ask_all(errands), strict=True))
    counts = [[sum(some), len(some) - sum(some)] for some in (changes, noise)]
    p = scipy.stats.fisher_exact(np.array(counts), alternative="greater").pvalue
    if p > _RISK or fmean(changes) <= fmean(noise) + _ALLOWANCE:
        return None
    return (
        f"it answers {sum(changes)} of {len(changes)} stored prompts differently, where its own "
        f"noise changes {fmean(noise):.0%}"
    )


def _changes(pairs: Iterable[tuple[Errand, Row | None, Row | None]]) -> list[bool]:
    """For each pair of rows that can be compared, whether their answers differ."""
    meanings = (
        (_meaning(errand, first), _meaning(errand, second)) for errand, first, second in pairs
    )
    return [first != second for first, second in meanings if None not in (first, second)]


def _meaning(errand: Errand, row: Row | None) -> Hashable:
    if row is None:
        return None
    setting = errand.setting
    mark = with_marks if errand.new_tokens else forced_choices
    (marked,) = mark(setting, [dict(row)])
    if (status := status_of(marked, setting.items)) in (Status.CUT_OFF, Status.UNREADABLE):
        return (status,)  # a tuple, so that no answer equals it
    return meaning_of(setting, marked, *errand.prompt)
