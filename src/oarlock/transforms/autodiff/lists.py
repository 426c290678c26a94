"""Gradients of lists. That of a list is one tensor with a row for each item, or for the first few.

An append has to know which row is its own, so the length of each list is first made a number
that travels beside it.
"""

from collections.abc import Sequence
from functools import reduce

from oarlock.graph import (
    Block,
    DType,
    Graph,
    ListType,
    Node,
    Op,
    Size,
    Symbol,
    TensorType,
    Value,
    current_builder,
    sizes,
)
from oarlock.ops import primitives as p
from oarlock.ops.formulas.idioms import move_axis, replaced
from oarlock.transforms.autodiff.activity import NotDifferentiable
from oarlock.transforms.autodiff.cotangents import INTEGER, Cotangent, either
from oarlock.transforms.queries import is_control
from oarlock.transforms.rewriting import Rewriter


class CountedAppend(Op):
    """`list_append`, with the length of the list before it as a third input."""

    def __call__(self, items: Value, item: Value, position: Value, type: ListType) -> Value:
        return current_builder().add(self, [items, item, position], [type]).output


counted_append = CountedAppend("counted_append")


def is_list(value: Value) -> bool:
    return isinstance(value.type, ListType)


class ListCounting(Rewriter):
    def __init__(self, source: Graph) -> None:
        super().__init__(source)
        self.lengths: dict[Value, Value] = {}

    def rewrite(self, node: Node) -> Sequence[Value]:
        if node.op is p.list_length:
            return [self.lengths[node.inputs[0]]]
        if node.op is p.list_append:
            length, type = self.lengths[node.inputs[0]], node.output.type
            assert isinstance(type, ListType)
            self.lengths[node.output] = length + 1
            items, item = self.mapped(node.inputs)
            return [counted_append(items, item, length, type)]
        if is_control(node):
            return self._control(node)
        self.lengths.update((x, p.constant(0, DType.INT64)) for x in node.outputs if is_list(x))
        return self.copy(node)

    def _counted(self, values: Sequence[Value]) -> list[Value]:
        return [
            part
            for x in values
            for part in ([self.values[x], self.lengths[x]] if is_list(x) else [self.values[x]])
        ]

    def _declare(self, values: Sequence[Value]) -> list[Value]:
        self.declare(values)
        self.lengths.update((x, Value(INTEGER)) for x in values if is_list(x))
        return self._counted(values)

    def _control(self, node: Node) -> Sequence[Value]:
        blocks = []
        for block in node.blocks:
            with self.builder.inside(Block(self._declare(block.params), binds=block.binds)) as new:
                self.visit(block)
                new.results = self._counted(block.results)
            blocks.append(new)
        self.builder.location = node.location
        new_node = self.builder.add(node.op, self._counted(node.inputs), [], {}, blocks, node.binds)
        new_node.outputs = self._declare(node.outputs)
        for output in new_node.outputs:
            output.node = new_node
        return self.mapped(node.outputs)


def rows_type(items: Value, count: Size) -> TensorType:
    shape = [size for size in items.type.shape if size is not None]
    if len(shape) < items.rank:
        raise NotDifferentiable("the tensors of a list differ in shape")
    return TensorType(items.dtype, (count, *shape))


def pull_back(node: Node, grad: Value, position: int) -> Value:
    items = node.inputs[0]
    if node.op is counted_append:
        if position == 0:
            return grad
        _, item, row = node.inputs
        row_grad = p.gather(grad, [p.minimum(row, grad.shape[0] - 1)])
        row_grad = p.select(row < grad.shape[0], row_grad, 0)
        return p.broadcast.emit(row_grad, shape=item.shape)
    if node.op is p.list_item:
        count = Symbol(1, low=1)
        p.bind_size(node.inputs[1] + 1, count)
        return p.scatter(p.zeros(rows_type(items, count.size)), grad, node.inputs[1:], True)
    axis, shape = node.attrs["axis"], rows_type(items, 1).shape[1:]
    if not node.attrs["stack"]:
        count_of_rows = grad.shape[axis] // sizes.maximum(shape[axis], 1)
        grad = p.reshape.emit(grad, shape=replaced(shape, axis, count_of_rows, shape[axis]))
        if not sizes.at_least(shape[axis], 1).decided():
            raise NotDifferentiable("the tensors of a list may be empty")
    rows = move_axis(grad, axis, 0)
    return p.broadcast.emit(rows, shape=(rows.shape[0], *shape))


def total_of_rows(items: Value, terms: Sequence[Cotangent]) -> Cotangent:
    if len(terms) == 1:
        return terms[0]
    type = rows_type(items, reduce(sizes.maximum, [term.value.shape[0] for term in terms]))
    starts, steps = [0] * len(type.shape), [1] * len(type.shape)
    padded = [p.update_slice(p.zeros(type), term.or_zeros(), starts, steps) for term in terms]
    return Cotangent(reduce(p.add, padded), either(terms))
