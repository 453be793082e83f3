import jax.numpy as jnp
import numpy as np
import pytest

import permsnr_jax as ps
from tests.support import tiny
from tests.support.states import simulate


def test_snr_matches_the_formula_despite_a_large_offset():
    rng = np.random.default_rng(0)
    states = simulate(rng, 0.3 * rng.standard_normal((7, 3, 32)), 9) + np.float32(5000)
    np.testing.assert_allclose(ps.permutation_snr(states), tiny.float64_snr(states), rtol=1e-5)
    np.testing.assert_allclose(
        ps.permutation_snr(jnp.asarray(states)), tiny.float64_snr(states), rtol=1e-5
    )
    far = states.astype(np.float64) + 1e9
    np.testing.assert_allclose(ps.permutation_snr(far), tiny.float64_snr(states), rtol=1e-5)


def test_snr_takes_torch_tensors():
    torch = pytest.importorskip("torch")
    states = torch.randn(4, 3, 2, 8, generator=torch.manual_seed(0)).bfloat16().requires_grad_()
    np.testing.assert_allclose(
        ps.permutation_snr(states), tiny.float64_snr(states.detach().float().numpy()), rtol=1e-5
    )


@pytest.mark.parametrize(
    ("states", "message"),
    [
        (np.ones((6, 3, 8)), "reshape"),
        (np.ones((0, 2, 2, 2)), "shape"),
        (np.full((2, 2, 2, 2), np.nan), "not finite"),
        (np.ones((1, 3, 2, 2)), "two or more"),
        ("a", "dtype"),
    ],
)
def test_snr_explains_bad_states(states, message):
    with pytest.raises(ValueError, match=message):
        ps.permutation_snr(states)
