"""What removes an order effect. docs/remedies.md explains the remedies."""

import functools
from collections.abc import Iterator

from permsnr_jax.report.entries import Collection
from permsnr_jax.report.measures import remedies
from permsnr_jax.report.measures.presenting import (
    figure_names,
    measure_drawings,
    measure_tables,
    table_names,
)
from permsnr_jax.report.phrases import Claims, by_kind
from permsnr_jax.report.sections.order import judged_answers
from permsnr_jax.report.sections.section import Section


def sentences(collection: Collection) -> Iterator[str]:
    results, kind = judged_answers(collection)
    for text in remedies.sentences(remedies.MEASURE.of_all(results), Claims(results)):
        yield by_kind(kind, text)


SECTION = Section(
    "remedies",
    "What removes the effect?",
    table_names("remedies"),
    figure_names("remedies"),
    tables=functools.partial(measure_tables, section="remedies"),
    drawings=functools.partial(measure_drawings, section="remedies"),
    sentences=sentences,
)
