"""Measure how language models represent the order of their premises.

The names in `__all__` are public; submodules are internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from permsnr_jax.analysis.correlation import partial_spearman
    from permsnr_jax.analysis.snr import permutation_snr
    from permsnr_jax.api import Model, Reply, load
    from permsnr_jax.commands.run import run
    from permsnr_jax.config.reading import default_config, load_config
    from permsnr_jax.errors import ModelError, UsageError
    from permsnr_jax.tasks.answers import extract_answer
    from permsnr_jax.workdir.results import Results, open_workdir

__version__ = "0.5.0"
__all__ = [
    "Model",
    "ModelError",
    "Reply",
    "Results",
    "UsageError",
    "default_config",
    "extract_answer",
    "load",
    "load_config",
    "open_workdir",
    "partial_spearman",
    "permutation_snr",
    "run",
]

# Imported on first use, so that importing the package is instant and starts no JAX backend.
_HOMES = {
    "Model": "api",
    "ModelError": "errors",
    "Reply": "api",
    "Results": "workdir.results",
    "UsageError": "errors",
    "default_config": "config.reading",
    "extract_answer": "tasks.answers",
    "load": "api",
    "load_config": "config.reading",
    "open_workdir": "workdir.results",
    "partial_spearman": "analysis.correlation",
    "permutation_snr": "analysis.snr",
    "run": "commands.run",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
