"""How a server's answers differ when it is asked again, and whether the order does more."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import scipy

from permsnr_jax.analysis.intervals import Estimate, ratio
from permsnr_jax.report.measures.measure import ORDER_EFFECTS, Measure
from permsnr_jax.report.phrases import Claims, Who, per_file, span
from permsnr_jax.workdir.answers import Answers


class Noise(NamedTuple):
    prompts: int  # that were asked twice
    changes: Estimate
    p: float


def compute(answers: Answers) -> Noise | None:
    """Two orderings that are each asked twice give four answers.

    If just two of those are equal, or two and two, and the order plays no part, then the equal
    ones come from one ordering a third of the time.
    """
    compared, differing = np.zeros((2, len(answers.given)))
    telling = by_ordering = 0
    for problem, repeats in answers.repeated.items():
        twice = [(answers.given[problem][ordering], again) for ordering, again in repeats.items()]
        compared[problem] = len(twice)
        differing[problem] = sum(first != again for first, again in twice)
        for one, other in zip(twice[::2], twice[1::2], strict=True):
            counts = Counter([*one, *other])
            if None not in counts and max(counts.values()) == 2:
                telling += 1
                by_ordering += one[0] == one[1] or other[0] == other[1]
    if not compared.any():
        return None
    p = float(scipy.special.bdtrc(by_ordering - 1, telling, 1 / 3)) if telling else 1
    return Noise(int(compared.sum()), ratio(differing, compared, answers.samples).estimate, p)


def sentences(found: Mapping[Who, Noise], claims: Claims) -> Iterator[str]:
    shares = {who._replace(problems=n.prompts): [n.changes.value] for who, n in found.items()}
    totals = Counter[tuple[str, str]]()
    for who, noise in found.items():
        totals[who.model, who.file] += noise.prompts
    yield (
        f"The server was asked {span([*totals.values()], '{:,}'.format)} prompts twice"
        f"{claims.whom('for', found)}. The share that got another answer, or lost or gained one, "
        f"is {per_file(shares, with_scope=False)}."
    )


MEASURE = Measure(
    ORDER_EFFECTS,
    compute,
    lambda noise: [{"repeat_changes": noise.changes, "beyond_noise_p": noise.p}],
    {
        "repeat_changes": "Repeat changes is the share of prompts that get another answer when a "
        "server is asked again. The p-value beside it tests whether the order changes more."
    },
    sentences=sentences,
    p=lambda noise: noise.p,
    needs_keys=False,
)
