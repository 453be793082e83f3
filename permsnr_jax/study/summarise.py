"""From a result's chunks to its SNR, its controls and its summary."""

import math

import numpy as np

from permsnr_jax.analysis.controls import SnrControls
from permsnr_jax.analysis.snr import SnrTerms, snr_terms
from permsnr_jax.config.fields import Config
from permsnr_jax.io import files
from permsnr_jax.models.architecture import Architecture
from permsnr_jax.study.job import Job
from permsnr_jax.workdir.folder import MEAN, ResultFolder

# Large states are reduced in parts, which leaves room for the reduction's own arrays.
_PART_BYTES, _MOST_PARTS = 1 << 26, 4


def finalise(job: Job, folder: ResultFolder, config: Config, arch: Architecture) -> None:
    rows = [row for record in folder.chunks.records() for row in record["rows"]]
    rows.sort(key=lambda row: (row["problem"], row["ordering"]))
    lengths = np.reshape([row["prompt_tokens"] for row in rows], (len(job.problems), -1))
    controls = SnrControls(lengths, config.seed) if config.controls.snr else None
    terms = _reduce(job, folder, arch, MEAN, controls)
    if controls:
        files.write_json(folder.path / "controls.json", controls.result())
    summary = {
        "snr": float(terms.ratio.mean()),
        "problems": len(job.problems),
        **job.details,
        "snr_by_layer": terms.ratio.tolist(),
        "between_by_layer": terms.between.tolist(),
        "within_by_layer": terms.within.tolist(),
        "snr_by_pooling": {
            pooling: _reduce(job, folder, arch, pooling).ratio.tolist()
            for pooling in job.details["poolings"][1:]
        },
        "pooled_kept": config.keep_pooled,
    }
    folder.write_final(job.setting, summary, rows)
    if not config.keep_pooled:
        folder.chunks.drop()


def _reduce(
    job: Job,
    folder: ResultFolder,
    arch: Architecture,
    pooling: str,
    controls: SnrControls | None = None,
) -> SnrTerms:
    levels = arch.layers + 1
    size = 4 * len(job.problems) * len(job.setting.orderings) * levels * arch.width
    # Each part reads every chunk again, which is cheap on a disk only.
    parts = 1 if files.is_remote(folder.path) else min(math.ceil(size / _PART_BYTES), _MOST_PARTS)
    step, terms = math.ceil(levels / parts), []
    for start in range(0, levels, step):
        states = folder.chunks.states(pooling, job.problems, slice(start, start + step))
        terms.append(snr_terms(states))
        if controls:
            controls.add(states)
        del states
    return SnrTerms(
        np.concatenate([t.between for t in terms]), np.concatenate([t.within for t in terms])
    )
