"""Prompts as a prefix tree: attention is causal, so equal prefixes have equal states."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from permsnr_jax.backend import Request, common_prefix
from permsnr_jax.engine.pages import Table
from permsnr_jax.engine.shapes import Shapes


class Tree(NamedTuple):
    """Nodes in depth-first order, padded to fixed sizes. Paths are numbered in sorted order."""

    tokens: Int[Table, "nodes"]
    positions: Int[Table, "nodes"]
    first: Int[Table, "nodes"]  # the paths first <= p < last pass through this node
    last: Int[Table, "nodes"]
    paths: Int[Table, "paths length"]  # the node at each position
    path_of: Int[Table, "prompts"]  # the path of the request's prompt and response
    spans: Int[Table, "prompts poolings 2"]  # start and stop; the first is the whole prompt
    predicting: Int[Table, "predicting"]  # the nodes whose logits are needed
    sources: Int[Table, "prompts choices choice_length"]  # an index into `predicting`, or -1
    targets: Int[Table, "prompts choices choice_length"]  # the token predicted there
    used: Int[Table, "2"]  # how many nodes, and predicting nodes, to compute


def _sorted_sharing(sequences: Sequence[np.ndarray]) -> tuple[list[int], list[int]]:
    """The sorted order, and how many tokens each sequence in it shares with the one before."""
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].tolist())
    pairs = itertools.pairwise(order)
    return order, [0, *(common_prefix(sequences[a], sequences[b]) for a, b in pairs)][: len(order)]


def count_nodes(requests: Sequence[Request]) -> int:
    """How many distinct prefixes there are."""
    sequences = [sequence for request in requests for sequence in request.sequences()]
    return sum(map(len, sequences)) - sum(_sorted_sharing(sequences)[1])


def empty_tree(shapes: Shapes) -> Tree:
    """Padding nodes lie on no path, and padding requests pool no token."""

    def zeros(*shape: int) -> np.ndarray:
        return np.zeros(shape, np.int32)

    scored = (shapes.prompts, shapes.choices, shapes.choice_length)
    return Tree(
        tokens=zeros(shapes.nodes),
        positions=zeros(shapes.nodes),
        first=zeros(shapes.nodes),
        last=zeros(shapes.nodes),
        paths=zeros(shapes.prompts * (1 + shapes.choices), shapes.length),
        path_of=zeros(shapes.prompts),
        spans=zeros(shapes.prompts, shapes.poolings, 2),
        predicting=zeros(shapes.predicting),
        sources=zeros(*scored) - 1,
        targets=zeros(*scored),
        used=zeros(2),
    )


def build_tree(requests: Sequence[Request], shapes: Shapes) -> Tree:
    tree = empty_tree(shapes)
    paths = iter(_add_paths(tree, [s for request in requests for s in request.sequences()]))
    predicting: dict[int, int] = {}
    for row, request in enumerate(requests):
        tree.path_of[row] = next(paths)
        tree.spans[row] = [(0, len(request.tokens)), *request.spans]
        for choice, more in enumerate(request.continuations):
            nodes = tree.paths[next(paths), len(request.tokens) - 1 :][: len(more)].tolist()
            sources = [predicting.setdefault(node, len(predicting)) for node in nodes]
            tree.sources[row, choice, : len(more)] = sources
            tree.targets[row, choice, : len(more)] = more
    tree.predicting[: len(predicting)] = list(predicting)
    tree.used[1] = len(predicting)
    return tree


def _add_paths(tree: Tree, sequences: Sequence[np.ndarray]) -> np.ndarray:
    """Fills in the nodes, and returns each sequence's path number."""
    order, sharing = _sorted_sharing(sequences)
    used = 0
    for path, (index, shared) in enumerate(zip(order, sharing, strict=True)):
        sequence = sequences[index]
        new = np.arange(used, used + len(sequence) - shared)
        tree.tokens[new] = sequence[shared:]
        tree.positions[new] = np.arange(shared, len(sequence))
        tree.first[new] = path
        tree.paths[path, :shared] = tree.paths[path - 1, :shared]
        tree.paths[path, shared : len(sequence)] = new
        tree.last[tree.paths[path, : len(sequence)]] = path + 1
        used += len(new)
    tree.tokens[used:] = tree.tokens[0]  # a token that is in use, so its state is finite
    tree.used[0] = used
    return np.argsort(order)
