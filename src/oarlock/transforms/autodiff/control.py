"""The gradient of a branch is a branch, and that of a loop a loop over its trips in reverse.

Each rematerializes the original block, but for its residuals, and then runs a reverse pass on it.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from oarlock.graph import Block, DType, ListType, Node, Symbol, TensorType, Value, sizes
from oarlock.ops import primitives as p
from oarlock.ops.primitives.control import FLAG
from oarlock.transforms.autodiff.activity import gradient_inputs, propagate_activity
from oarlock.transforms.autodiff.cotangents import Cotangent, is_shallow_product
from oarlock.transforms.autodiff.integers import INTEGER
from oarlock.transforms.autodiff.lists import counted_append, is_list, rows_type
from oarlock.transforms.autodiff.residuals import Rematerialization, Residuals
from oarlock.transforms.queries import free_values

if TYPE_CHECKING:
    from oarlock.transforms.autodiff.reverse_pass import Given, ReversePass


def _rematerialize(
    outer: ReversePass, block: Block, copy: Rematerialization
) -> tuple[ReversePass, list[Node]]:
    """Rematerializes a block in the current one. Gives a reverse pass, and its nodes."""
    start = len(outer.builder.block.nodes)
    copy.visit(block)
    nodes = outer.builder.block.nodes[start:]
    sources = [x for x in (*free_values(block), *block.params) if x in outer.active]
    return outer.nested(propagate_activity(nodes, set(copy.mapped(sources)))), nodes


def _varies(size: sizes.Size, symbols: Collection[Symbol]) -> bool:
    return not sizes.symbols_in(size).isdisjoint(symbols)


def _edge_value(value: Value, inner: Collection[Symbol] = ()) -> tuple[Value, list[Symbol]]:
    """The phi for a value's cotangent at the edge of a block, and the new symbols in its shape."""
    fresh = [Symbol(1, low=1)] if is_list(value) else []
    shape = list(rows_type(value, fresh[0].size).shape if fresh else value.shape)
    for axis, size in enumerate(shape):
        if _varies(size, inner):
            fresh.append(Symbol(sizes.hint(size)))
            shape[axis] = fresh[-1].size
    return Value(TensorType(value.dtype, tuple(shape))), fresh


def _absent(value: Value, inner: Collection[Symbol] = ()) -> Cotangent:
    shape = rows_type(value, 1).shape if is_list(value) else value.shape
    type = TensorType(value.dtype, tuple(1 if _varies(size, inner) else size for size in shape))
    return Cotangent(p.zeros(type), p.constant(False, DType.BOOL))


def _add_output(node: Node, value: Value) -> Value:
    value.node = node
    node.outputs.append(value)
    return value


def pull_back_branch(sweep: ReversePass, node: Node, given: Given) -> None:
    builder, stored = sweep.builder, sweep.tapes.of_branch(node).stored
    free = [x for x in gradient_inputs(node) if x in sweep.active]
    arms, arm_grads = [Block(), Block()], []
    for arm, block in zip(arms, node.blocks, strict=True):
        with builder.inside(arm):
            copy = Rematerialization()
            copy.stored.update((x, stored[x]) for x in stored if isinstance(x, Value))
            inner, nodes = _rematerialize(sweep, block, copy)
            for output, result in zip(node.outputs, copy.mapped(block.results), strict=True):
                if output in given:
                    inner.accumulate(result, given[output])
            inner.run(arm, nodes)
            arm_grads.append([inner.total(x) for x in free])
    builder.location = node.location
    new = builder.add(p.branch, node.inputs, [], blocks=arms)
    for value, *pair in zip(free, *arm_grads, strict=True):
        if all(term is None for term in pair):
            continue
        grad, fresh = _edge_value(value)
        new.binds += tuple(fresh)
        _add_output(new, grad)
        is_certain = all(term is not None and term.reached is None for term in pair)
        for arm, term in zip(arms, pair, strict=True):
            with builder.inside(arm):
                term = term or _absent(value)
                arm.results += [term.value] if is_certain else [term.value, term.flag]
        sweep.accumulate(
            value, Cotangent(grad, None if is_certain else _add_output(new, Value(FLAG)))
        )


def pull_back_loop(sweep: ReversePass, node: Node, around: Block, given: Given) -> None:
    (body,), tape = node.blocks, sweep.tapes.of_loop(node, around)
    count = len(body.params)
    # A result of the last trip that is also carried is better taken as carried.
    seeds = {i: given[x] for i, x in enumerate(node.outputs) if x in given}
    for i in [i for i in seeds if i >= count]:
        twin = body.results.index(body.results[1 + i], 1) - 1
        if twin < count and twin not in seeds:
            seeds[twin] = seeds.pop(i)
    # Which carried values get a gradient, and whether on every trip, shows by trying.
    certain = {i: seed.reached is None for i, seed in seeds.items() if i < count}
    while True:
        reverse = _ReverseLoop(sweep, node, tape, seeds, certain)
        observed = reverse.certain
        widened = {i: certain.get(i, False) and observed.get(i, False) for i in certain | observed}
        if widened == certain:
            break
        certain = widened
    reverse.add()


class _ReverseLoop:
    """A loop's gradient. It carries the trip, the carried values' cotangents, and other sums."""

    def __init__(
        self,
        sweep: ReversePass,
        node: Node,
        tape: Residuals,
        seeds: dict[int, Cotangent],
        certain: dict[int, bool],
    ) -> None:
        assert tape.trips is not None
        self.sweep, self.node, self.seeds = sweep, node, seeds
        self.body, self.tape, self.trips = node.blocks[0], tape, tape.trips
        self.block = Block([Value(INTEGER)])
        self.carried = {i: self._param(self.body.params[i], not certain[i]) for i in certain}
        self.sums: dict[Value, Cotangent] = {}
        self.products: list[tuple[Value, list[Value]]] = []  # For a value, two lists of operands.
        with sweep.builder.inside(self.block):
            self.certain = self._trip()

    def _param(self, value: Value, has_flag: bool) -> Cotangent:
        grad, fresh = _edge_value(value, self.body.binds)
        self.block.binds += tuple(fresh)
        cotangent = Cotangent(grad, Value(FLAG) if has_flag else None)
        self.block.params += _parts(cotangent, cotangent)
        return cotangent

    def _trip(self) -> dict[int, bool]:
        sweep, body, block, trip = self.sweep, self.body, self.block, self.block.params[0]
        copy = Rematerialization()
        copy.read_trip(body, self.tape, trip)
        inner, nodes = _rematerialize(sweep, body, copy)
        results = copy.mapped(body.results[1:])
        for i, grad in self.carried.items():
            inner.accumulate(results[i], grad)
        for i, seed in self.seeds.items():
            if i >= len(body.params):
                is_last = p.equal(trip + 1, self.trips)
                inner.accumulate(results[i], Cotangent(seed.value, is_last & seed.flag))
        inner.run(block, nodes)
        block.results = [trip > 0, trip - 1]
        totals = [inner.total(x) for x in copy.mapped(body.params)]
        for i, param in self.carried.items():
            block.results += _parts(totals[i] or _absent(body.params[i]), param)
        free = [value for value in free_values(body) if value in inner.terms]
        for value in free:
            inner.terms[value] = [x for x in inner.terms[value] if not self._defers(value, x)]
        for value in free:
            if terms := inner.terms[value]:
                param = self._param(value, all(term.reached is not None for term in terms))
                inner.accumulate(value, param)
                total = inner.total(value)
                assert total is not None
                self.sums[value] = param
                block.results += _parts(total, param)
        return {i: grad.reached is None for i, grad in enumerate(totals) if grad is not None}

    def _defers(self, value: Value, term: Cotangent) -> bool:
        """Collects the operands of a weight's gradient, for one product in the place of many."""
        node = term.value.node
        if node is None or term.reached is not None or not is_shallow_product(term.value):
            return False
        inner = [symbol for child in self.block.nodes for symbol in child.binds]
        if _varies(node.inputs[1].shape[0], [*inner, *self.block.binds]):
            return False
        lists, position = [], self.trips - 1 - self.block.params[0]
        for operand in (p.transpose(node.inputs[0], [1, 0]), node.inputs[1]):
            type = ListType(operand.dtype, operand.shape)
            lists.append(Value(type))
            self.block.results.append(counted_append(lists[-1], operand, position, type))
        self.block.params += lists
        self.products.append((value, lists))
        return True

    def add(self) -> None:
        sweep, node, body = self.sweep, self.node, self.body
        sweep.builder.location = node.location
        starts = [self.trips - 1]
        for i, param in self.carried.items():
            starts += _parts(self.seeds.get(i) or _absent(body.params[i], body.binds), param)
        for _, lists in self.products:
            starts += [p.empty_list(ListType(x.dtype, x.type.shape)) for x in lists]
        for value, param in self.sums.items():
            starts += _parts(_absent(value), param)
        new = sweep.builder.add(p.loop, starts, [INTEGER], blocks=[self.block])
        for i, param in self.carried.items():
            sweep.accumulate(node.inputs[i], self._output(new, body.params[i], param))
        for value, lists in self.products:
            left, right = (p.list_join(_add_output(new, Value(x.type)), 0, False) for x in lists)
            right = p.broadcast.emit(right, shape=(left.shape[0], right.shape[1]))
            sweep.accumulate(value, Cotangent(p.matmul.emit(p.transpose(left, [1, 0]), right)))
        for value, param in self.sums.items():
            sweep.accumulate(value, self._output(new, value, param))

    def _output(self, node: Node, model: Value, param: Cotangent) -> Cotangent:
        grad, fresh = _edge_value(model, self.body.binds)
        node.binds += tuple(fresh)
        _add_output(node, grad)
        return Cotangent(grad, None if param.reached is None else _add_output(node, Value(FLAG)))


def _parts(cotangent: Cotangent, model: Cotangent) -> Sequence[Value]:
    return [cotangent.value] if model.reached is None else [cotangent.value, cotangent.flag]
