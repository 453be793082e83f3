"""Named properties of a setting's shuffles, which may explain what the SNR measures."""

import numpy as np

from permsnr_jax.tasks.items import Items
from permsnr_jax.tasks.positions import key_places
from permsnr_jax.tasks.problem import Setting


def ordering_features(setting: Setting) -> dict[str, np.ndarray]:
    """By group: [shuffles, features]. They need a bank that all problems share."""
    if setting.banks or len(setting.orderings) < 3 or key_places(setting) is not None:
        return {}
    bank = np.array(setting.orderings[1:])
    first = setting.problems[0]
    places = np.argsort(bank, axis=1)
    last = bank.shape[1] - 1
    is_known = first.needed and all(p.needed == first.needed for p in setting.problems)
    tracked = places[:, list(first.needed)] if is_known else places
    shapes = np.hstack([tracked, np.square(tracked - last / 2), tracked == 0, tracked == last])
    found = {"needed_positions" if is_known else "item_positions": shapes}
    if first.items is Items.RULES and (depth := len(first.needed)) > 1:
        if not isinstance(first.answer, str):  # deduction's rules have no names
            names = bank % depth
            ends = [names[:, end, None] == np.arange(1, depth) for end in (0, -1)]
            alternation = (np.diff(names) != 0).mean(1)
            found["function_names"] = np.column_stack([*ends, alternation])
        # From each rule to the one that uses its value: in the needed chain, and in all chains.
        steps = np.diff(places.reshape(len(bank), -1, depth))
        kinds = [kind for gaps in (steps[:, :1], steps) for kind in (np.abs(gaps), gaps > 0)]
        found["rule_distances"] = np.column_stack([kind.mean((1, 2)) for kind in kinds])
    return {name: group.astype(float) for name, group in found.items()}
