"""Prompts as a prefix tree: attention is causal, so equal prefixes have equal states."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from permsnr_jax.backend import TOKEN_BITS, Request, own_tokens, sort_key
from permsnr_jax.engine.pages import Table
from permsnr_jax.engine.shapes import Shapes


class Sets(NamedTuple):
    """For set attention. A node in an item does not see the items above it on its path."""

    positions: Int[Table, "nodes"]  # rotary ones, in which windows are measured too
    item: Int[Table, "nodes"]  # its number in the prompt, or NO_ITEM
    # A prompt's depths, sorted by position. Pages are filled in this order to keep a window
    # contiguous.
    by_position: Int[Table, "prompts length"]


class Tree(NamedTuple):
    """Nodes in depth-first order, padded to fixed sizes. Paths are numbered in sorted order."""

    tokens: Int[Table, "nodes"]
    depths: Int[Table, "nodes"]
    first: Int[Table, "nodes"]  # the paths first <= p < last pass through this node
    last: Int[Table, "nodes"]
    paths: Int[Table, "paths length"]  # the node at each depth
    path_of: Int[Table, "prompts"]  # the path of the request's prompt and response
    spans: Int[Table, "prompts poolings 2"]  # start and stop; the first is the whole prompt
    predicting: Int[Table, "predicting"]  # the nodes whose logits are needed
    sources: Int[Table, "prompts choices choice_length"]  # an index into `predicting`, or -1
    targets: Int[Table, "prompts choices choice_length"]  # the token predicted there
    used: Int[Table, "2"]  # how many nodes, and predicting nodes, to compute
    sets: Sets | None

    @property
    def positions(self) -> Table:
        return self.depths if self.sets is None else self.sets.positions

    def cut(self, nodes: int) -> "Tree":
        """With room for so many nodes."""
        per_node = {name: getattr(self, name)[:nodes] for name in self._fields[:4]}
        sets = self.sets and Sets(self.sets[0][:nodes], self.sets[1][:nodes], self.sets.by_position)
        return self._replace(**per_node, sets=sets)


def _paths(request: Request) -> list[np.ndarray]:
    """A continuation of one token is read off the prompt's own path."""
    sampled, *extended = request.sequences()
    return [*map(request.keyed, [sampled, *(e for e in extended if len(e) > len(request.tokens))])]


def count_nodes(requests: Sequence[Request]) -> int:
    """How many distinct prefixes there are."""
    return sum(
        own_tokens(sorted((path for request in requests for path in _paths(request)), key=sort_key))
    )


def empty_tree(shapes: Shapes) -> Tree:
    """Padding nodes lie on no path, and padding requests pool no token."""

    def zeros(*shape: int) -> np.ndarray:
        return np.zeros(shape, np.int32)

    scored = (shapes.prompts, shapes.choices, shapes.choice_length)
    nodes = shapes.nodes
    branches = shapes.choices if shapes.choice_length > 1 else 0
    sets = Sets(zeros(nodes), zeros(nodes), zeros(shapes.prompts, shapes.length))
    return Tree(
        tokens=zeros(nodes),
        depths=zeros(nodes),
        first=zeros(nodes),
        last=zeros(nodes),
        paths=zeros(shapes.prompts * (1 + branches), shapes.length),
        path_of=zeros(shapes.prompts),
        spans=zeros(shapes.prompts, shapes.poolings, 2),
        predicting=zeros(shapes.predicting),
        sources=zeros(*scored) - 1,
        targets=zeros(*scored),
        used=zeros(2),
        sets=sets if shapes.sets else None,
    )


def build_tree(requests: Sequence[Request], shapes: Shapes) -> Tree:
    tree = empty_tree(shapes)
    by_request = list(map(_paths, requests))
    numbers = iter(_add_paths(tree, [path for sequences in by_request for path in sequences]))
    predicting: dict[int, int] = {}
    for row, (request, sequences) in enumerate(zip(requests, by_request, strict=True)):
        paths = [tree.paths[number := next(numbers)][: len(sequences[0])]]
        paths += [tree.paths[next(numbers)][: len(sequence)] for sequence in sequences[1:]]
        tree.path_of[row] = number
        tree.spans[row] = [(0, len(request.tokens)), *request.spans]
        branches = iter(paths[1:])
        for choice, more in enumerate(request.continuations):
            nodes = (next(branches) if len(more) > 1 else paths[0])[len(request.tokens) - 1 :]
            sources = [
                predicting.setdefault(n, len(predicting)) for n in nodes[: len(more)].tolist()
            ]
            tree.sources[row, choice, : len(more)] = sources
            tree.targets[row, choice, : len(more)] = more
        if tree.sets is not None:
            positions, items = request.positions(shapes.length)
            tree.sets.by_position[row] = np.argsort(positions, kind="stable")
            for nodes in paths:
                tree.sets.positions[nodes] = positions[: len(nodes)]
                tree.sets.item[nodes] = items[: len(nodes)]
    tree.predicting[: len(predicting)] = list(predicting)
    tree.used[1] = len(predicting)
    return tree


def _add_paths(tree: Tree, sequences: Sequence[np.ndarray]) -> np.ndarray:
    """Fills in the nodes, and returns each sequence's path number."""
    order = sorted(range(len(sequences)), key=lambda index: sort_key(sequences[index]))
    in_order = [sequences[index] for index in order]
    used = 0
    for path, (sequence, new_count) in enumerate(zip(in_order, own_tokens(in_order), strict=True)):
        new = np.arange(used, used + new_count)
        shared = len(sequence) - new_count
        tree.tokens[new] = sequence[shared:] % (1 << TOKEN_BITS)
        tree.depths[new] = np.arange(shared, len(sequence))
        tree.first[new] = path
        tree.paths[path, :shared] = tree.paths[path - 1, :shared]
        tree.paths[path, shared : len(sequence)] = new
        tree.last[tree.paths[path, : len(sequence)]] = path + 1
        used += new_count
    tree.tokens[used:] = tree.tokens[0]  # a token that is in use, so its state is finite
    tree.used[0] = used
    return np.argsort(order)
