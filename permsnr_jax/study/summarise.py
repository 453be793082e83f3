"""From a result's chunks to its SNR, its controls and its summary."""

import contextlib

import numpy as np

from permsnr_jax.analysis.controls import snr_controls
from permsnr_jax.analysis.on_cpu import on_cpu
from permsnr_jax.analysis.snr import shuffled_snr, snr_terms
from permsnr_jax.config.fields import Config
from permsnr_jax.errors import DamagedError, ModelError, UsageError
from permsnr_jax.study.job import Job
from permsnr_jax.workdir.chunks import Row
from permsnr_jax.workdir.folder import Json
from permsnr_jax.workdir.size import MEAN

_TERMS = ("snr", "snr_by_layer", "between_by_layer", "within_by_layer")


def summarise(job: Job, config: Config) -> None:
    # On a GPU, JAX's first program would take the memory that torch needs.
    device = contextlib.nullcontext() if job.provenance.backend == "jax" else on_cpu()
    try:
        with device:
            _summarise(job, config)
    except DamagedError:  # in files that kept their size and time
        job.target.folder.chunks.sweep(trust_stamps=False)
        raise
    except UsageError as error:  # states so large that their squares overflow
        raise ModelError(f"its SNR cannot be computed: {error}") from error


def _summarise(job: Job, config: Config) -> None:
    """Reads only the states whose SNR is not known already, and each of those once."""
    target, folder, size = job.target, job.target.folder, job.target.size
    if target.gaps(job.checkpoint):
        raise DamagedError(f"{folder.path} has lost chunks; run the same command again")
    rows, earlier = _rows(job), target.same_prompts() or {}
    kept = not earlier or folder.has_states(earlier)
    controls = folder.read("controls.json") if earlier and folder.summary(scored=False) else None
    has_snr = not target.setting.why_no_snr()
    lacks_controls = config.controls.snr and has_snr and kept and not controls

    def states(pooling: str) -> np.ndarray:
        return folder.chunks.states(pooling, target.problems, size.orderings)

    measured: Json = {name: earlier[name] for name in (*_TERMS, "snr_shuffled") if name in earlier}
    if not measured or lacks_controls:
        pooled = states(MEAN)
        terms = snr_terms(pooled)
        by_layer = [each.tolist() for each in (terms.ratio, terms.between, terms.within)]
        measured = dict(zip(_TERMS, [float(terms.ratio.mean()), *by_layer], strict=True))
        measured["snr_shuffled"] = shuffled_snr(pooled)
        if lacks_controls:
            controls = snr_controls(pooled, config.seed, target.setting.stories[target.first :])
        del pooled
    known = earlier.get("snr_by_pooling", {})
    summary = (
        {"snr": measured["snr"], "problems": len(target.problems)} | job.described() | measured
    )
    summary["snr_by_pooling"] = {
        name: known.get(name) or snr_terms(states(name)).ratio.tolist()
        for name in size.poolings[1:]
        if has_snr
    }
    summary["pooled_kept"] = config.keep_pooled and kept
    folder.write_final(target.setting, summary, rows, controls)
    if not config.keep_pooled:
        folder.drop_states(summary)


def _rows(job: Job) -> list[Row]:
    target, held, rows = job.target, job.target.folder.chunks.held(), []
    for problem, ordering in target.prompts():
        own = held[problem, ordering]
        response = own.response(target.token_limit(job.checkpoint, own.prompt_tokens)) or Row()
        row = response | Row(problem=problem, ordering=ordering, prompt_tokens=own.prompt_tokens)
        row["choice_scores"] = own.choice_scores if target.size.forced_choice else []
        rows.append(row)
    return rows
