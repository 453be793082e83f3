"""The engine's side of a loaded model, for tests that look at its weights or its platform."""

import pytest

import permsnr_jax as ps
from permsnr_jax.engine.backend import JaxBackend


def load_both(*arguments, **options):
    """What `ps.load` returns, and the `JaxModel` that the back end made for it."""
    load, made = JaxBackend.load, []

    def recording(*given):
        made.append(load(*given))
        return made[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(JaxBackend, "load", recording)
        return ps.load(*arguments, **options), *made
