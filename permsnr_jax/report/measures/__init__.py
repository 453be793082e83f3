"""The measures of how answers depend on the order. To add one, write its file and name it here."""

import importlib
from typing import Any

from permsnr_jax.report.measures.measure import Measure

# In the order of their tables, figures and sentences.
_FILES = (
    "verdicts",
    "changes",
    "arguments",
    "missing",
    "noise",
    "ends",
    "examples",
    "spread",
    "tau",
    "picks",
    "position",
    "reference",
    "orderings",
    "remedies",
)

MEASURES: tuple[Measure[Any], ...] = tuple(
    importlib.import_module(f"{__name__}.{name}").MEASURE for name in _FILES
)
