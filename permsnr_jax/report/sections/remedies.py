"""What removes an order effect. docs/remedies.md explains the remedies."""

import functools

from permsnr_jax.report.measures.presenting import (
    figure_names,
    measure_drawings,
    measure_tables,
    table_names,
)
from permsnr_jax.report.sections.section import Section

SECTION = Section(
    "remedies",
    "What removes the effect?",
    table_names("remedies"),
    figure_names("remedies"),
    tables=functools.partial(measure_tables, section="remedies"),
    drawings=functools.partial(measure_drawings, section="remedies"),
)
