"""A result's SNR and controls, from its states, by the formulas that its design allows."""

from collections.abc import Sequence

from permsnr_jax.analysis.columns import SHUFFLES
from permsnr_jax.analysis.controls import RULES, pooling_controls, snr_controls
from permsnr_jax.analysis.explained import fitting
from permsnr_jax.analysis.pairs import pair_controls, pair_terms
from permsnr_jax.analysis.snr import SnrTerms, snr_terms
from permsnr_jax.io.layers import States
from permsnr_jax.tasks.features import ordering_features
from permsnr_jax.tasks.positions import key_places
from permsnr_jax.tasks.problem import Setting
from permsnr_jax.workdir.chunks import checksum
from permsnr_jax.workdir.records import Controls, Json
from permsnr_jax.workdir.size import MEAN


def terms_of(setting: Setting, states: States, first: int = 0) -> SnrTerms:
    """Of the orderings from `first` on."""
    if setting.banks and not setting.why_no_snr():
        return pair_terms(states, setting.stories, first)
    return snr_terms(states, first)


def snr_formula(setting: Setting) -> str | None:
    """None is the paper's."""
    if setting.banks:
        return "corrected"
    return None if setting.why_no_snr() or key_places(setting) is None else "by_place"


def has_shuffles(setting: Setting) -> bool:
    """Whether the states are labelled by ordering, with two or more besides the reference."""
    return len(setting.orderings) > 2 and key_places(setting) is None


def snr_fields(setting: Setting, pooling: str, states: States) -> Json:
    """A summary's SNR fields. Those of a further pooling belong under `snr_by_pooling`."""
    terms = terms_of(setting, states)
    if pooling != MEAN:
        return {pooling: terms.ratio.tolist()}
    by_layer = {"snr": terms.ratio} | terms._asdict()
    found = {"snr": float(terms.ratio.mean()), "snr_shuffled": shuffled_snr(setting, states)}
    return found | {f"{name}_by_layer": values.tolist() for name, values in by_layer.items()}


def shuffled_snr(setting: Setting, states: States) -> float | None:
    """The SNR without the reference ordering."""
    return float(terms_of(setting, states, 1).ratio.mean()) if has_shuffles(setting) else None


def controls_digests(setting: Setting) -> dict[str, int]:
    """Checksums of the prompts behind the states, and of the inputs of the orderings' features."""
    places = key_places(setting)
    labels = [] if places is None else [places.tolist()]
    return {
        "prompts": checksum([setting.stories, len(setting.orderings), *labels]),
        "needed": checksum(
            [(problem.needed, problem.names_needed) for problem in setting.problems]
        ),
    }


def lacking_controls(stored: Controls | None, poolings: Sequence[str]) -> list[str]:
    """The poolings that have no controls by the current rules."""
    if stored is None or stored.outdated:
        return list(poolings)
    return [name for name in poolings[1:] if f"pooled_{name}_null_p" not in stored.values]


def with_controls(
    stored: Controls | None, setting: Setting, seed: int, pooling: str, states: States
) -> Controls | None:
    """The mean's controls replace all that are stored, and a further pooling's join them."""
    stories = setting.stories
    if pooling == MEAN:
        if setting.banks:
            found = pair_controls(states, seed, stories)
        else:
            features = fitting(ordering_features(setting))
            found = snr_controls(states, seed, stories, features, has_shuffles(setting))
        found |= {"stories": setting.story_count, "digests": controls_digests(setting)}
        return Controls(rules=RULES, shuffles=SHUFFLES, **found)
    if stored is None:
        return None
    if setting.banks:
        values = pair_controls(states, seed, stories)["values"]
    else:
        values = pooling_controls(states, seed, stories)
    added = {
        f"pooled_{pooling}_{n}": v for n, v in values.items() if n.startswith(("null_", "snr_"))
    }
    return stored.changed(values=stored.values | added)
