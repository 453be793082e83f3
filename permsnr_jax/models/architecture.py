"""What distinguishes one decoder from another."""

from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True)
class Rotary:
    base: float
    speeds: tuple[float, ...] = (1.0,)  # scale the frequencies: one for all, or one for each
    gain: float = 1.0  # scales the cosines and sines

    def frequencies(self, width: int) -> np.ndarray:
        return (self.base ** -(np.arange(0, width, 2) / width) * self.speeds).astype(np.float32)


@dataclass(frozen=True)
class Outline:
    """What a study knows of a model, whichever back end runs it."""

    family: str
    layers: int
    width: int
    vocabulary: int
    context: int


@dataclass(frozen=True)
class Architecture(Outline):
    heads: int
    kv_heads: int
    head_width: int
    hidden_width: int
    norm_epsilon: float
    activation: str
    attention_scale: float
    tied: bool
    windows: tuple[int, ...]  # per layer: how many positions a token sees; 0 is all
    rotaries: tuple[Rotary, ...]  # per layer; empty where positions are learned
    gated: bool = True
    centred_norm: bool = False  # LayerNorm with a bias, not RMSNorm
    gain_offset: float = 0.0  # a norm multiplies by gain_offset + gain
    input_norms: bool = True  # before attention and the MLP
    output_norms: bool = False  # after them
    parallel: bool = False  # the MLP reads the layer's input, beside attention
    qk_norm: bool = False
    qk_norm_spans_heads: bool = False
    unrotated: int = 0  # so many of a head's last features take no part in the rotation
    score_cap: float = 0.0  # attention's scores become cap * tanh(score / cap); 0 leaves them
    logit_cap: float = 0.0
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # of what attention and the MLP add
    logit_scale: float = 1.0
    sinks: bool = False
    # A rate and a stretch: queries are scaled by 1 + rate * log(1 + position // stretch).
    query_growth: tuple[float, int] | None = None
    experts: int = 0  # in place of the MLP, each of `hidden_width`
    active_experts: int = 0  # for each token
    shares_sum_to_one: bool = True  # otherwise the router's softmax is over all experts
    clamped_gate: tuple[float, float] | None = None  # gpt-oss's: its sigmoid's slope, and a limit

    @property
    def rotary_kinds(self) -> list[Rotary]:
        return list(dict.fromkeys(self.rotaries))

    def frequencies(self) -> np.ndarray:
        """[kinds, half the rotated width]"""
        rotated = self.head_width - self.unrotated
        return np.stack([kind.frequencies(rotated) for kind in self.rotary_kinds])

    def as_compiled(self) -> "Architecture":
        """Blanks the rotary frequencies and the context, so that models share compiled programs."""
        if not (kinds := self.rotary_kinds):
            return self
        rotaries = tuple(
            Rotary(1 + kinds.index(rotary), gain=rotary.gain) for rotary in self.rotaries
        )
        return replace(self, rotaries=rotaries, context=1 << 30)
