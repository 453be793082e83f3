"""The report's sections. To add one, write its file and name it here."""

import importlib

from permsnr_jax.report.sections.section import Section

# In the order of the page.
_FILES = (
    *("comparison", "order", "remedies", "paper", "statuses", "accuracy"),
    *("snr", "explained", "sets", "interventions", "correlation", "training", "seeds"),
)

SECTIONS: tuple[Section, ...] = tuple(
    importlib.import_module(f"{__name__}.{name}").SECTION for name in _FILES
)
