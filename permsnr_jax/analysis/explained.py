"""How much of the variance between orderings a few named features of them explain."""

import numpy as np

from permsnr_jax.analysis.columns import SHUFFLES, Columns, against_null, with_average

Features = dict[str, np.ndarray]  # by group: [shuffles, features]

MOST_SHUFFLES = 400  # further ones would add time, and little else

_FEWEST_SHUFFLES = 16
_PENALTIES = (1e-3, 0.03, 0.1, 0.3, 1, 3)  # for each shuffle, on features of unit variance
_CLEAR = 0.01  # the p-value at which a layer has a signal to explain


def shuffles_needed(features: np.ndarray) -> int:
    """0 where the features never vary."""
    varying = _standardised(features)
    rank = np.linalg.matrix_rank(varying) if varying.size else 0
    # With few orderings the rank is limited by their number, so count the features instead.
    count = varying.shape[1] if rank >= len(features) // 2 else rank
    return int(count and max(2 * count + 4, _FEWEST_SHUFFLES))


def fitting(features: Features) -> Features:
    """The groups that there are enough shuffles for, and then `all` of those together."""

    def fits(group: np.ndarray) -> bool:
        return 0 < shuffles_needed(group[:MOST_SHUFFLES]) <= len(group[:MOST_SHUFFLES])

    found = {name: group for name, group in features.items() if fits(group)}
    if len(found) > 1 and fits(together := np.hstack(list(found.values()))):
        found["all"] = together
    return {name: group[:MOST_SHUFFLES] for name, group in found.items()}


def explained(
    products: np.ndarray, signal: Columns, features: Features, rng: np.random.Generator
) -> Columns:
    """From the products [layers, shuffles, shuffles] of the centres, and the shuffles' controls.

    A ridge fit without one ordering predicts it by a fixed mixture of the others. So its error is
    a sum of these products, and the noise that has cancelled in them does not count.
    """
    count = products.shape[1]
    flat = products.reshape(len(products), -1)
    total = flat @ _errors(np.zeros((count, 0)), 1).ravel()
    is_clear = (signal["null_p"][:-1] <= _CLEAR) & (signal["corrected_low"][:-1] > 0) & (total > 0)
    snr = np.where(is_clear, signal["corrected"][:-1], 0)
    orders = [np.arange(count), *(rng.permutation(count) for _ in range(SHUFFLES))]
    found: Columns = {}
    for name, group in features.items():
        errors = np.array([_errors(_standardised(group), penalty) for penalty in _PENALTIES])
        left = [(errors[:, o][:, :, o].reshape(len(errors), -1) @ flat.T).min(0) for o in orders]
        parts = snr * (1 - np.array(left) / np.where(is_clear, total, 1))
        explained_snr = with_average(np.clip(parts[0], 0, snr))
        found[f"explained_{name}"] = explained_snr / np.maximum(with_average(snr), 1e-300)
        found[f"explained_{name}_p"] = against_null(parts[0], parts[1:].T)["null_p"]
        if (
            "explained_snr" not in found
            or name == "all"
            or explained_snr[-1] > found["explained_snr"][-1]
        ):
            found["explained_snr"] = explained_snr
    return found | {"remaining_snr": signal["corrected"] - found["explained_snr"]}


def _standardised(features: np.ndarray) -> np.ndarray:
    varying = features[:, np.ptp(features, axis=0) > 1e-12]
    return (varying - varying.mean(0)) / varying.std(0)


def _errors(features: np.ndarray, penalty: float) -> np.ndarray:
    """The weights on products of centres that give the squared error of held-out predictions."""
    count, width = features.shape
    inverse = np.linalg.inv(features.T @ features + penalty * count * np.eye(width))
    residual = np.eye(count) - 1 / count - features @ inverse @ features.T
    held_out = residual / np.diag(residual)[:, None]
    return held_out.T @ held_out
