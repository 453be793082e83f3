"""The one way from a result's chunks to its marks, its SNR and its controls. It writes nothing."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from permsnr_jax.analysis.rounding import rounding_share
from permsnr_jax.io.layers import States
from permsnr_jax.tasks.positions import key_places
from permsnr_jax.tasks.problem import Setting
from permsnr_jax.workdir import stamp
from permsnr_jax.workdir.chunks import prompt_id
from permsnr_jax.workdir.folder import ResultFolder
from permsnr_jax.workdir.marking import Final, part_with_states
from permsnr_jax.workdir.records import Controls, Summary
from permsnr_jax.workdir.size import MEAN
from permsnr_jax.workdir.statistics import has_shuffles, of_pooling, snr_formula


class Derived(NamedTuple):
    final: Final
    controls: Controls | None  # None where the stored ones stay


def derive(folder: ResultFolder, setting: Setting, final: Final, wants_controls: bool) -> Derived:
    """Marks the rows, and reads those states from which something is lacking or stale.

    An SNR that the summary has stays as it is, because it may have been published.
    """
    summary = final.summary
    measured = part_with_states(setting, summary)
    if not measured.problems:
        return Derived(final.marked(setting), None)
    stored = controls = folder.controls(measured) if summary.between_by_layer else None
    wants_controls = wants_controls and not measured.why_no_snr()
    lacking = lacking_from_states(folder, measured, summary, wants_controls)
    if lacking and _can_relabel(folder, summary) and summary.snr_formula != snr_formula(measured):
        summary = _relabelled(summary, measured)
    labels = key_places(measured) if summary.snr_formula else None
    is_labelled_right = labels is not None or key_places(measured) is None
    for pooling in lacking:
        states = folder.chunks.by_layer(
            pooling, summary.problems_with_states, summary.orderings, labels
        )
        with_controls = wants_controls and is_labelled_right
        found = of_pooling(measured, summary.seed, pooling, states, with_controls)
        if (
            pooling == MEAN
            and (share := _rounding_share(folder, final, states, labels)) is not None
        ):
            summary = summary.changed(rounding_share=share)
        del states
        summary = found.added_to(summary)
        controls = found.joined_with(controls)
    marked = replace(final, summary=summary).marked(setting)
    return Derived(marked, None if controls is stored else controls)


def _rounding_share(
    folder: ResultFolder, final: Final, states: States, labels: np.ndarray | None
) -> float | None:
    rows = (row for row in final.measurements if "repeat" in row and "withheld" not in row)
    repeated = list(map(prompt_id, rows))
    again = folder.repeats.chunks.vectors(MEAN)
    if not repeated or not again.keys() >= set(repeated):
        return None
    places = np.array(repeated)
    places[:, 0] = np.searchsorted(final.summary.problems_with_states, places[:, 0])
    if labels is not None:
        places[:, 1] = labels[tuple(places.T)]
    return rounding_share(states, places, np.stack([again[prompt] for prompt in repeated]))


def lacking_from_states(
    folder: ResultFolder, measured: Setting, summary: Summary, wants_controls: bool
) -> list[str]:
    """The poolings whose states `derive` would read."""
    if not measured.problems:
        return []
    known = [MEAN, *summary.snr_by_pooling] if summary.between_by_layer else []
    if measured.why_no_snr():
        return [name for name in summary.poolings[:1] if name not in known]
    stale: list[str] = []
    if known and folder.has_states(summary):
        lacks_shuffled = summary.snr_shuffled is None and has_shuffles(measured)
        if lacks_shuffled or summary.snr_formula != snr_formula(measured):
            stale = known
        elif wants_controls:
            stale = _without_controls(folder.controls(measured), measured, known)
    return [name for name in summary.poolings if name in stale or name not in known]


def _without_controls(stored: Controls | None, measured: Setting, poolings: list[str]) -> list[str]:
    if stored is None or stored.stamp != stamp.of_controls(measured):
        return poolings
    return [name for name in poolings[1:] if f"pooled_{name}_null_p" not in stored.values]


def _can_relabel(folder: ResultFolder, summary: Summary) -> bool:
    return not summary.between_by_layer or folder.has_states(summary)


def _relabelled(summary: Summary, measured: Setting) -> Summary:
    """An SNR by the number of a rotation is of no use, so it goes."""
    if key_places(measured) is not None:
        summary = summary.changed(between_by_layer=[], snr_by_pooling={})
    return summary.changed(snr_formula=snr_formula(measured))
