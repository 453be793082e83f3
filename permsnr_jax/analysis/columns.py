"""Each of the SNR's controls is a column: a value for each layer, and then their average."""

from typing import Any

import numpy as np

SHUFFLES = 199
FEWEST = 4  # stories, or pairs of them, for a corrected value or an interval

# An SNR this close to a relabelled one is a tie: at the embedding both are rounding error.
_TIE = 1e-9

Columns = dict[str, np.ndarray]


def with_average(by_layer: np.ndarray) -> np.ndarray:
    return np.concatenate([by_layer, by_layer.mean(0, keepdims=True)])


def against_null(observed: np.ndarray, null: np.ndarray) -> Columns:
    """From values [layers], and [layers, SHUFFLES]."""
    null = with_average(null)
    observed = with_average(observed)[:, None]
    reached = (null >= observed - 1e-6 * np.abs(observed) - _TIE).sum(-1)
    return {
        "null_mean": null.mean(-1),
        "null_low": np.quantile(null, 0.025, axis=-1),
        "null_high": np.quantile(null, 0.975, axis=-1),
        "null_p": (1 + reached) / (1 + null.shape[-1]),
    }


def as_values(columns: Columns) -> dict[str, Any]:
    return {
        name: {"by_layer": column[:-1].tolist(), "average": float(column[-1])}
        for name, column in columns.items()
    }
