"""A result's SNR and controls, from its states, by the formulas that its design allows."""

import functools
from dataclasses import dataclass

from permsnr_jax.analysis.by_layer import compute
from permsnr_jax.analysis.columns import SHUFFLES
from permsnr_jax.analysis.controls import pooling_controls, snr_controls
from permsnr_jax.analysis.explained import fitting
from permsnr_jax.analysis.pairs import pair_controls, pair_terms
from permsnr_jax.analysis.snr import SnrTerms, Terms, terms_from
from permsnr_jax.io.layers import States
from permsnr_jax.tasks.features import ordering_features
from permsnr_jax.tasks.positions import key_places
from permsnr_jax.tasks.problem import Setting
from permsnr_jax.workdir import stamp
from permsnr_jax.workdir.records import Controls, Summary
from permsnr_jax.workdir.size import MEAN


def snr_formula(setting: Setting) -> str | None:
    """None is the paper's."""
    if setting.banks:
        return "corrected"
    return None if setting.why_no_snr() or key_places(setting) is None else "by_place"


def has_shuffles(setting: Setting) -> bool:
    """Whether the states are labelled by ordering, with two or more besides the reference."""
    return len(setting.orderings) > 2 and key_places(setting) is None


@dataclass(frozen=True)
class Statistics:
    """Of one pooling."""

    pooling: str
    terms: SnrTerms
    shuffled: SnrTerms | None  # without the reference ordering
    controls: Controls | None

    def added_to(self, summary: Summary) -> Summary:
        """The values that the summary has already stay."""
        ratio = self.terms.ratio
        if self.pooling != MEAN:
            added = {self.pooling: summary.snr_by_pooling.get(self.pooling, ratio.tolist())}
            return summary.changed(snr_by_pooling=summary.snr_by_pooling | added)
        if summary.snr_shuffled is None or not summary.between_by_layer:
            summary = summary.changed(snr_shuffled=self.shuffled and self.shuffled.ratio.mean())
        if summary.between_by_layer:
            return summary
        by_layer = {"snr": ratio} | self.terms._asdict()
        lists = {f"{name}_by_layer": values.tolist() for name, values in by_layer.items()}
        return summary.changed(snr=ratio.mean(), **lists)

    def joined_with(self, stored: Controls | None) -> Controls | None:
        """The mean's controls replace all that are stored, and a further pooling's join them."""
        if self.pooling == MEAN or self.controls is None or stored is None:
            return self.controls if self.pooling == MEAN and self.controls else stored
        added = {
            f"pooled_{self.pooling}_{name}": control
            for name, control in self.controls.values.items()
            if name.startswith(("null_", "snr_"))
        }
        return stored.changed(values=stored.values | added)


def of_pooling(
    setting: Setting, seed: int, pooling: str, states: States, with_controls: bool
) -> Statistics:
    stories = setting.stories
    is_paired = setting.banks and not setting.why_no_snr()
    formula = functools.partial(pair_terms, stories) if is_paired else terms_from
    firsts = (0, 1) if pooling == MEAN and has_shuffles(setting) else (0,)
    snrs = [Terms(functools.partial(formula, first)) for first in firsts]
    controls = None
    if with_controls:
        if setting.banks:
            found = pair_controls(states, seed, stories, snrs)
        elif pooling == MEAN:
            features = fitting(ordering_features(setting))
            found = snr_controls(states, seed, stories, features, has_shuffles(setting), snrs)
        else:
            found = {"values": pooling_controls(states, seed, stories, snrs)}
        found |= {"shuffles": SHUFFLES, "stories": setting.story_count}
        controls = Controls(stamp=stamp.of_controls(setting), **found)
    else:
        compute(states, *snrs)
    return Statistics(pooling, snrs[0].result(), snrs[1].result() if snrs[1:] else None, controls)
