"""The ways in which a result can grow."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from permsnr_jax.config.fields import Config
from permsnr_jax.tasks.problem import Setting

MEAN = "mean"  # the paper's pooling

_FIELDS = (
    *("task.problems", "task.orderings", "sampling.max_new_tokens"),
    *("controls.poolings", "controls.forced_choice"),
)


@dataclass(frozen=True, order=True)
class Size:
    """A larger result holds all that a smaller one was made from."""

    problems: int
    orderings: int
    new_tokens: int
    poolings: tuple[str, ...]  # MEAN, then the others in sorted order
    forced_choice: bool

    @classmethod
    def asked(cls, config: Config, setting: Setting) -> "Size":
        return cls(
            len(setting.problems),
            len(setting.orderings),
            config.sampling.max_new_tokens,
            (MEAN, *sorted(set(config.controls.poolings))),
            config.forced_choice,
        )

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> "Size":
        problems, orderings, new_tokens, poolings, forced_choice = map(fields.__getitem__, _FIELDS)
        return cls(problems, orderings, new_tokens, (MEAN, *poolings), forced_choice)

    @property
    def extent(self) -> tuple[int, int, int]:
        """What an SNR and an accuracy depend on."""
        return self.problems, self.orderings, self.new_tokens

    def fields(self) -> dict[str, Any]:
        """By the config's names."""
        values = *self.extent, list(self.poolings[1:]), self.forced_choice
        return dict(zip(_FIELDS, values, strict=True))

    def __or__(self, other: "Size") -> "Size":
        """The smallest size that holds both."""
        return Size(
            max(self.problems, other.problems),
            max(self.orderings, other.orderings),
            max(self.new_tokens, other.new_tokens),
            (MEAN, *sorted({*self.poolings[1:], *other.poolings[1:]})),
            self.forced_choice or other.forced_choice,
        )
