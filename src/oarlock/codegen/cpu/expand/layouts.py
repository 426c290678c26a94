"""Layout propagation: keeps channels last from one convolution or pooling to the next.

Each ends by transposing back to the user's layout. This pass moves that transposition past the
ops that follow, until the next convolution or pooling undoes it or something else needs it.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from operator import mul
from typing import NamedTuple

from oarlock.graph import Graph, Node, Shape, Value
from oarlock.ops import primitives as p
from oarlock.transforms.queries import made_by
from oarlock.transforms.rewriting import Rewriter

_MOVEMENTS = (p.broadcast, p.strided_slice, p.update_slice, p.concat, p.detach)


def propagate_layouts(graph: Graph) -> Graph:
    if not any(node.op is p.contiguous for node in graph.body.walk()):
        return graph
    return _LayoutPropagation(graph).run()


class _Stored(NamedTuple):
    """A value in its physical layout. Its axis `i` is axis `axes[i]` of the logical value."""

    value: Value
    axes: list[int]


class _LayoutPropagation(Rewriter):
    def __init__(self, source: Graph) -> None:
        super().__init__(source)
        self.stored: dict[Value, _Stored] = {}
        self.before_images: set[Value] = set()
        for node in reversed(list(source.body.walk())):
            if node.op is p.contiguous or not self.before_images.isdisjoint(node.outputs):
                self.before_images.update(node.inputs)

    def rewrite(self, node: Node) -> Sequence[Value]:
        op, inputs = node.op, self.mapped(node.inputs)
        lead = next((self.stored[value] for value in inputs if value in self.stored), None)
        if lead is None and op is p.transpose and made_by(inputs[0], p.contiguous):
            lead = _Stored(inputs[0], list(range(inputs[0].rank)))
        if lead is None:
            return self.copy(node)
        if op is p.transpose:
            return self.meant(lead.value, [node.attrs["order"].index(axis) for axis in lead.axes])
        if op is p.reshape:
            return self.reshaped(inputs[0], lead.axes, node.output.shape)
        if op in (p.gather, p.scatter) and node.output in self.before_images:
            return self.indexed(node, inputs)
        if not (isinstance(op, p.Lanewise | p.Reduce) or op in _MOVEMENTS):
            return self.copy(node)
        assert isinstance(op, p.Primitive)
        attrs = dict(node.attrs)
        for name in attrs.keys() & {"shape", "starts", "steps"}:
            attrs[name] = tuple(attrs[name][axis] for axis in lead.axes)
        if "axis" in attrs:
            attrs["axis"] = lead.axes.index(attrs["axis"])
        if "axes" in attrs:
            attrs["axes"] = tuple(sorted(map(lead.axes.index, attrs["axes"])))
        return self.meant(op.emit(*(self.turned(x, lead.axes) for x in inputs), **attrs), lead.axes)

    def indexed(self, node: Node, inputs: list[Value]) -> Sequence[Value]:
        """Rewrites a gather or scatter. Unindexed axes keep their physical order, around others."""
        count = 1 if node.op is p.gather else 2
        tensors, indices = inputs[:count], inputs[count:]
        if (lead := self.stored.get(tensors[-1])) is None:
            return self.copy(node)
        kept = tensors[0].rank - len(indices)
        first = lead.value.rank - kept
        rest = [axis - first for axis in lead.axes if axis >= first]

        def order(rank: int) -> list[int]:
            return [*range(rank - kept), *(rank - kept + axis for axis in rest)]

        assert isinstance(node.op, p.Primitive)
        result = node.op.emit(
            *(self.turned(x, order(x.rank)) for x in tensors), *indices, **node.attrs
        )
        picked, axes = result.rank - kept, order(result.rank)
        outer = next((at for at, axis in enumerate(lead.axes) if axis < first), 0)
        moves = [
            *range(picked, picked + outer),
            *range(picked),
            *range(picked + outer, result.rank),
        ]
        return self.meant(p.transpose(result, moves), [axes[at] for at in moves])

    def meant(self, value: Value, axes: list[int]) -> list[Value]:
        """The logical value, given the physical one."""
        result = p.transpose(value, [axes.index(axis) for axis in range(value.rank)])
        if result is not value:
            self.stored[result] = _Stored(value, axes)
        return [result]

    def turned(self, value: Value, axes: list[int]) -> Value:
        """The value as it would be stored with these axes."""
        if (stored := self.stored.get(value)) is not None:
            return p.transpose(stored.value, [stored.axes.index(axis) for axis in axes])
        if broadcast := made_by(value, p.broadcast):
            source = p.transpose(broadcast.inputs[0], axes)
            return p.broadcast.emit(source, shape=tuple(value.shape[axis] for axis in axes))
        return p.transpose(value, axes)

    def reshaped(self, value: Value, axes: list[int], shape: Shape) -> list[Value]:
        """Rewrites a reshape. Each split or joined run of axes goes where its innermost was."""

        def place(run: tuple[range, range]) -> int:
            return max((axes.index(axis) for axis in run[0] if value.shape[axis] != 1), default=-1)

        runs = sorted(_runs(value.shape, shape), key=place)
        old, new = ([axis for run in runs for axis in run[side]] for side in (0, 1))
        result = p.reshape.emit(self.turned(value, old), shape=tuple(shape[axis] for axis in new))
        return self.meant(result, new)


def _runs(old: Shape, new: Shape) -> list[tuple[range, range]]:
    """Cuts both shapes wherever they have covered the same number of elements."""
    first, second = (
        {total: end for end, total in enumerate(accumulate(shape, mul), 1)} for shape in (old, new)
    )
    cuts = [(0, 0), *((first[n], second[n]) for n in first if n in second), (len(old), len(new))]
    return [(range(a, c), range(b, d)) for (a, b), (c, d) in pairwise(cuts)]
