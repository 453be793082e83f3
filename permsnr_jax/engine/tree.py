"""Prompts as a prefix tree: attention is causal, so tokens with equal prefixes have equal states."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class Tree(NamedTuple):
    """Nodes in depth-first order, padded to fixed sizes. Prompts are numbered in sorted order."""

    tokens: Any  # [nodes]
    positions: Any  # [nodes]
    first: Any  # [nodes]: the prompts first <= p < last pass through this node
    last: Any  # [nodes]
    paths: Any  # [prompts, length]: the node at each position of each prompt
    lengths: Any  # [prompts]
    used: Any  # [1]: the nodes to compute


def common_prefix(a: np.ndarray, b: np.ndarray) -> int:
    shorter = min(len(a), len(b))
    differs = np.flatnonzero(a[:shorter] != b[:shorter])
    return int(differs[0]) if len(differs) else shorter


def _shared_with_previous(prompts: Sequence[np.ndarray]) -> list[int]:
    return [common_prefix(prompts[i - 1], prompts[i]) if i else 0 for i in range(len(prompts))]


def count_nodes(prompts: Sequence[np.ndarray]) -> int:
    """How many distinct prefixes the prompts have."""
    ordered = sorted(prompts, key=np.ndarray.tolist)
    return sum(map(len, ordered)) - sum(_shared_with_previous(ordered))


def deal(prompts: Sequence[np.ndarray], trees: int, paths: int, nodes: int) -> list[list[int]]:
    """Sorts prompts and cuts them into runs with equal numbers of nodes, one run a tree."""
    order = np.array(sorted(range(len(prompts)), key=lambda index: prompts[index].tolist()))
    ordered = [prompts[index] for index in order]
    own = np.array(list(map(len, ordered))) - _shared_with_previous(ordered)
    midpoints = np.cumsum(own) - own / 2
    runs = np.split(order, np.searchsorted(midpoints, own.sum() * np.arange(1, trees) / trees))
    if any(len(run) > paths or count_nodes([prompts[i] for i in run]) > nodes for run in runs):
        runs = np.array_split(order, trees)  # equal numbers of prompts always fit
    return [run.tolist() for run in runs]


def build_tree(prompts: Sequence[np.ndarray], paths: int, nodes: int, length: int) -> Tree:
    """The tree of sorted prompts. Padding nodes lie on no prompt's path."""
    tree = Tree(
        *(np.zeros(nodes, np.int32) for _ in range(4)),
        paths=np.zeros((paths, length), np.int32),
        lengths=np.zeros(paths, np.int32),
        used=np.zeros(1, np.int32),
    )
    used = 0
    for row, shared in enumerate(_shared_with_previous(prompts)):
        prompt = prompts[row]
        new = np.arange(used, used + len(prompt) - shared)
        tree.tokens[new] = prompt[shared:]
        tree.positions[new] = np.arange(shared, len(prompt))
        tree.first[new] = row
        tree.paths[row, :shared] = tree.paths[row - 1, :shared]
        tree.paths[row, shared : len(prompt)] = new
        tree.last[tree.paths[row, : len(prompt)]] = row + 1
        tree.lengths[row] = len(prompt)
        used += len(new)
    tree.tokens[used:] = tree.tokens[0]  # a token that is in use, so its state is finite
    tree.used[0] = used
    return tree
