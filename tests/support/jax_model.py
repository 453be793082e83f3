"""The engine's side of a loaded model, for tests that look at its weights or its platform."""

import pytest

import permsnr_jax as ps
from permsnr_jax.config.fields import Sampling
from permsnr_jax.engine.backend import JaxBackend
from permsnr_jax.engine.tracing import trace_programs
from permsnr_jax.engine.verify.compare import Sample, compare
from permsnr_jax.engine.verify.experts import expert_outputs
from permsnr_jax.engine.verify.plain_model import Weights


def load_both(*arguments, **options):
    """What `ps.load` returns, and the `JaxModel` that the back end made for it."""
    load, made = JaxBackend.load, []

    def recording(*given):
        made.append(load(*given))
        return made[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(JaxBackend, "load", recording)
        return ps.load(*arguments, **options), *made


def verdicts(runner, read, requests, outcomes, generation):
    """The self-check's, for outcomes in the order of their requests."""
    sample = Sample(list(zip(requests, outcomes, strict=True)), generation, expert_outputs(runner))
    return compare(Weights(runner.arch, read, runner.dtype), sample)


def traced(decoder, mesh, shapes):
    """Each program at its largest, by name."""
    sizes = shapes.extents()[-1:], [shapes.nodes]
    return dict(trace_programs(decoder, mesh, shapes, Sampling(), *sizes))
