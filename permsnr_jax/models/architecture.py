"""What distinguishes one decoder from another."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Rotary:
    base: float
    scaling: str = "default"
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 1.0
    original_max_position_embeddings: int = 0

    def frequencies(self, head_width: int) -> np.ndarray:
        plain = self.base ** -(np.arange(0, head_width, 2) / head_width)
        unscaled = np.zeros_like(plain)
        if self.scaling == "llama3":  # short waves keep their frequency, long ones are slowed
            turns = self.original_max_position_embeddings * plain / (2 * math.pi)
            unscaled = np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [0, 1])
        return (plain * (unscaled + (1 - unscaled) / self.factor)).astype(np.float32)


@dataclass(frozen=True)
class Architecture:
    family: str
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_width: int
    hidden_width: int
    vocabulary: int
    context: int
    norm_epsilon: float
    activation: str
    attention_scale: float
    tied: bool
    windows: tuple[int, ...]  # per layer: how many positions a token sees; 0 is all
    rotaries: tuple[Rotary, ...]  # per layer; empty where positions are learned
    gated: bool = True
    centred_norm: bool = False  # LayerNorm with a bias, not RMSNorm
    gain_offset: float = 0.0  # a norm multiplies by gain_offset + gain
    output_norms: bool = False  # norms after attention and the MLP as well as before
    qk_norm: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    embedding_scale: float = 1.0
