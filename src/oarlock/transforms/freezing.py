"""Freezing: turns a graph's inputs into constants, and folds all that follows from them."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from oarlock.graph import Graph, Node, Value, sizes
from oarlock.ops import primitives as p
from oarlock.transforms.dead_code import remove_dead_code
from oarlock.transforms.queries import may_fail
from oarlock.transforms.rewriting import Rewriter

_MOST_GROWTH = 8
"""A result that is so many times larger than its operands costs more to read than to compute."""


def with_constants(graph: Graph, arrays: Mapping[int, p.Array]) -> Graph:
    """The graph with constants for these inputs, which are still passed and checked.

    The graph takes the arrays over, so nothing may write to them.
    """
    return _Substitution(graph, arrays).run()


def fold_constants(graph: Graph) -> Graph:
    return remove_dead_code(_Folding(graph).run())


def _uncopied(array: p.Array) -> Value:
    """A constant of an array that is ours already."""
    return p.constant.emit(value=np.asarray(array, order="C"))


class _Substitution(Rewriter):
    def __init__(self, source: Graph, arrays: Mapping[int, p.Array]) -> None:
        super().__init__(source)
        self.arrays = arrays

    def begin(self) -> None:
        for position, array in self.arrays.items():
            self.values[self.source.body.params[position]] = _uncopied(array)


def _stored(array: p.Array) -> int:
    """How many elements it has in memory, which is fewer than its size if an axis repeats."""
    return math.prod(n for n, stride in zip(array.shape, array.strides, strict=True) if stride)


def _computed(node: Node, known: Mapping[Value, p.Array]) -> p.Array | None:
    if may_fail(node) or node.used_symbols() or any(x not in known for x in node.inputs):
        return None
    assert isinstance(node.op, p.Primitive)
    operands = [known[value] for value in node.inputs]
    limit = _MOST_GROWTH * sum(map(_stored, operands))
    is_free = node.op in (p.constant, p.broadcast)
    if not is_free and sizes.hint(sizes.product(node.output.shape)) > limit:
        return None
    return np.asarray(node.op.evaluate(*operands, **node.attrs), node.output.dtype.value)


class _Folding(Rewriter):
    def __init__(self, source: Graph) -> None:
        super().__init__(source)
        self.known: dict[Value, p.Array] = {}
        self.needed = set(source.body.results)
        for node in source.body.walk():
            if (array := _computed(node, self.known)) is not None:
                self.known[node.output] = array
            if array is None or _stored(array) < array.size:
                self.needed.update(node.inputs, *(block.results for block in node.blocks))

    def rewrite(self, node: Node) -> Sequence[Value]:
        if node.inputs and node.outputs and (value := node.outputs[0]) in self.needed:
            array = self.known.get(value)
            if array is not None and _stored(array) == array.size:  # What repeats stays a view.
                return [_uncopied(array)]
        return self.copy(node)
