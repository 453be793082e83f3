"""Our checks on the SNR, and what it measures. docs/controls.md explains them."""

import itertools
from typing import Any

import numpy as np

from permsnr_jax.analysis.explained import shuffles_needed
from permsnr_jax.analysis.intervals import quotient_interval
from permsnr_jax.report.entries import Collection, Entry
from permsnr_jax.report.render.table import Table, Term
from permsnr_jax.tasks.features import ordering_features

GROUPS = {  # of features of an ordering
    "needed_positions": "the positions of the needed items",
    "item_positions": "the positions of the items",
    "function_names": "the pattern of function names",
    "rule_distances": "the distances between dependent rules",
    "all": "all of them together",
}


def _null(entry: Entry, prefix: str) -> dict[str, Any]:
    return {
        "null": entry.ranged(f"{prefix}null", entry.control(f"{prefix}null_mean")),
        "null_p": entry.control(f"{prefix}null_p"),
    }


def _against_null(entry: Entry, prefix: str) -> dict[str, Any]:
    corrected = entry.ranged(f"{prefix}corrected", entry.control(f"{prefix}corrected"))
    return _null(entry, prefix) | {"corrected": corrected}


def snr_tables(collection: Collection) -> list[Table]:
    checks = []
    shuffled = []
    variants = []
    poolings = []
    by_layer = []
    for entry in (entry for entry in collection.entries if entry.has_snr):
        who = entry.who
        summary = entry.summary
        shares = {
            n: entry.control(n) for n in ("problem_share", "ordering_share", "interaction_share")
        }
        if entry.controls:
            checks.append(
                who | {"snr": entry.ranged("snr", summary.snr)} | _against_null(entry, "") | shares
            )
        if (snr := summary.snr_shuffled) is not None:
            shuffled.append(who | {"snr_shuffled": snr} | _against_null(entry, "shuffled_"))
        variants.append(who | entry.snr_variants())
        for name, pooled_snr in summary.snr_by_pooling.items():
            estimate = entry.ranged(f"pooled_{name}_snr", float(np.mean(pooled_snr)))
            poolings.append(
                who | {"pooling": Term(name), "snr": estimate} | _null(entry, f"pooled_{name}_")
            )
        columns = {
            name: getattr(summary, f"{name}_by_layer") for name in ("snr", "between", "within")
        }
        columns |= {name: control.by_layer for name, control in entry.control_values.items()}
        columns |= {f"pooled_{name}": snr for name, snr in summary.snr_by_pooling.items()}
        for layer in range(len(columns["snr"])):
            by_layer.append(who | {"layer": layer} | {n: c[layer] for n, c in columns.items()})
    return [
        Table(
            "snr_checks",
            "SNR against its null",
            checks,
            "The null is the SNR after shuffling which prompt counts as which ordering; 95% of it "
            "lies in its brackets. The corrected value is free of the bias of a small sample. The "
            f"shares split the states' variance. {collection.scope}",
        ),
        Table(
            "snr_shuffled",
            "SNR without the reference ordering",
            shuffled,
            "Among few orderings, much of the SNR can be the reference against all the shuffles.",
        ),
        Table("snr_poolings", "SNR of other parts of the prompt", poolings),
        Table(
            "snr_by_pair",
            "The SNR of one model over that of another",
            _ratios(collection),
            "Both saw the same prompts, so this tells them apart better than their own intervals.",
            is_long=True,
        ),
        Table("snr_variants", "SNR measured in other ways", variants),
        Table("snr_by_layer", "Every SNR control by layer", by_layer, is_shown=False, is_long=True),
    ]


def _ratios(collection: Collection) -> list[dict[str, Any]]:
    rows = []
    for entries in collection.by_setting().values():
        known = [
            (e, e.controls.left_out) for e in entries if e.controls and len(e.controls.left_out) > 3
        ]
        for (first, first_left_out), (second, second_left_out) in itertools.combinations(known, 2):
            values = [first.summary.snr or 0, second.summary.snr or 0]
            if ratio := quotient_interval(values, np.array([first_left_out, second_left_out])):
                rows.append(first.who | {"over": second.model, "ratio": ratio})
    return rows


def explained_shares(entry: Entry) -> dict[str, float]:
    """By group, where the states have a signal to explain."""
    shares = {name: entry.control(f"explained_{name}") for name in GROUPS}
    return {name: share for name, share in shares.items() if share is not None}


def too_few_shuffles(entry: Entry) -> dict[str, int]:
    """By group: how many shuffles it takes, where that is more than there are."""
    needed = {
        n: shuffles_needed(features) for n, features in ordering_features(entry.setting).items()
    }
    return {name: count for name, count in needed.items() if count >= entry.extent[1]}


def explained_table(collection: Collection) -> Table:
    rows = [
        entry.who
        | {"features": Term(name), "share": share, "share_p": entry.control(f"explained_{name}_p")}
        for entries in collection.by_setting(twins=True).values()
        for entry in entries
        for name, share in explained_shares(entry).items()
    ]
    note = (
        "The share of the variance between shuffles that each group of features predicts in a "
        "shuffle that the fit has not seen. Groups overlap, so shares do not add up. Few shuffles "
        "make a share too low. The p-value is against features that are dealt out at random."
    )
    return Table("snr_explained", "What the SNR measures", rows, note)
