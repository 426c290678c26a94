"""The reverse pass: walks blocks backwards, and adds the nodes that compute their cotangents.

The gradient of a branch is a branch, and that of a loop a loop over its trips in reverse. Each
rematerializes the original block, but for its residuals, and then runs a reverse pass on it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import TypeAlias

from oarlock.graph import (
    Block,
    DType,
    ListType,
    Node,
    Symbol,
    TensorType,
    Value,
    current_builder,
    sizes,
)
from oarlock.ops import primitives as p
from oarlock.ops.autograd import custom_gradient, grad_defined, optimization_barrier, snapshot
from oarlock.ops.calls import call, communicates
from oarlock.ops.primitives.control import FLAG
from oarlock.ops.primitives.elementwise import COMPUTABLE, NUMBERS
from oarlock.ops.taping import integer_edges, is_inexact
from oarlock.transforms.autodiff import host_calls, lists
from oarlock.transforms.autodiff.activity import (
    NotDifferentiable,
    ancestors,
    gradient_inputs,
    propagate_activity,
)
from oarlock.transforms.autodiff.cotangents import (
    INTEGER,
    Cotangent,
    cast_cotangent,
    either,
    is_shallow_product,
    total,
    where_reached,
)
from oarlock.transforms.autodiff.lists import counted_append, is_list, rows_type
from oarlock.transforms.autodiff.residuals import (
    Rematerialization,
    Residuals,
    ResidualTable,
    saved_or_recomputed,
)
from oarlock.transforms.queries import free_values, made_by, viewed

Given: TypeAlias = dict[Value, Cotangent]


def _expect(dtypes: Collection[DType], values: Iterable[Value]) -> None:
    """Refuses gradients of other dtypes, which only pass from one host call to the next."""
    for value in values:
        if value.dtype not in dtypes:
            raise NotDifferentiable(f"gradients of {value.dtype} would have to be added")


def _as_read_later(node: Node) -> Node:
    """The node as its gradient reads it. As in eager, that sees what overwrites a parameter."""

    def present(value: Value) -> Value:
        assert value.node is not None
        op, operand = value.node.op, value.node.inputs[0]
        if op is snapshot:
            return operand
        assert isinstance(op, p.Primitive)
        return op.emit(present(operand), **value.node.attrs)

    inputs = [present(x) if made_by(viewed(x), snapshot) else x for x in node.inputs]
    return replace(node, inputs=inputs)


class ReversePass:
    """One reverse pass. Gradients flow through the `active` values, and end at the `stops`.

    Branches and loops are given their residuals in place. Passes over one graph share `tapes`.
    """

    def __init__(
        self, active: set[Value], tapes: ResidualTable, stops: Collection[Value] = ()
    ) -> None:
        self.active, self.tapes, self.stops = active, tapes, stops
        self.terms: dict[Value, list[Cotangent]] = {}
        self.hooked: dict[Value, Value] = {}  # For a value, the result of its last hook.
        self.builder = current_builder()
        self.is_nested = False
        self.last_to_communicate: Node | None = None

    def nested(self, active: set[Value]) -> ReversePass:
        inner = ReversePass(active, self.tapes)
        inner.is_nested = True
        return inner

    def accumulate(self, value: Value, cotangent: Cotangent) -> None:
        if value not in self.active:
            return
        if self.is_nested and not is_inexact(value):
            _expect(COMPUTABLE, [value])
        if isinstance(value.type, TensorType):
            cotangent = cast_cotangent(cotangent, value.type)
        else:
            cotangent = cast_cotangent(cotangent, lists.rows_type(value, cotangent.value.shape[0]))
        self.terms.setdefault(value, []).append(cotangent)

    def total(self, value: Value) -> Cotangent | None:
        terms = self.terms.get(value)
        if terms is None:
            return None
        if len(terms) > 1 or terms[0].reached is not None:
            _expect(NUMBERS if len(terms) > 1 else COMPUTABLE, [value])
        terms[:] = [lists.total_of_rows(value, terms) if is_list(value) else total(terms)]
        return terms[0]

    def run(self, block: Block, nodes: Sequence[Node] | None = None) -> None:
        """Goes back over some nodes of a block, by default all."""
        for node in reversed(list(block.nodes if nodes is None else nodes)):
            outputs = [x for x in node.outputs if x in self.terms and x not in self.stops]
            if not outputs or self.active.isdisjoint(gradient_inputs(node)):
                continue
            self.builder.location = node.location
            given = {x: grad for x in outputs if (grad := self.total(x)) is not None}
            if node.blocks:
                edges = self.active.intersection([*gradient_inputs(node), *node.outputs])
                _expect(NUMBERS, filter(is_inexact, edges))
            if node.op is p.branch:
                _pull_back_branch(self, node, given)
            elif node.op is p.loop:
                _pull_back_loop(self, node, block, given)
            elif node.op is call:
                self._host_call(node, given)
            elif node.op is custom_gradient:
                self._custom(node, given)
            else:
                self._primitive(node, given[node.output])

    def _primitive(self, node: Node, given: Cotangent) -> None:
        if node.op is p.select and (mask := made_by(viewed(node.inputs[0]), grad_defined)):
            given = Cotangent(given.value, given.flag & mask.inputs[0])
        sources = self.active.intersection(gradient_inputs(node))
        for position, operand in enumerate(node.inputs):
            if operand not in sources or (node.op is saved_or_recomputed and position):
                continue
            if node.op in (optimization_barrier, snapshot, saved_or_recomputed):
                grad = given.value
            elif isinstance(node.op, p.Primitive):
                grad = node.op.pull_back(self._as_saved(node), given.value, position)
            else:
                grad = lists.pull_back(node, given.value, position)
            self.accumulate(operand, Cotangent(grad, given.reached))

    def _as_saved(self, node: Node) -> Node:
        """What a higher derivative sends to a saved result passes through the result's hooks."""
        return replace(_as_read_later(node), outputs=[self.hooked.get(x, x) for x in node.outputs])

    def _merged(self, given: Given) -> tuple[Given, Value | None]:
        """The gradients of several results under one flag."""
        reached = either(list(given.values()))
        return {
            x: grad if grad.reached is reached else Cotangent(grad.or_zeros(), reached)
            for x, grad in given.items()
        }, reached

    def _host_call(self, node: Node, given: Given) -> None:
        given, reached = self._merged(given)
        grads = {i: given[x].value for i, x in enumerate(node.outputs) if x in given}
        integers = edges.inputs if (edges := integer_edges(node)) else ()
        wanted = [i for i, x in enumerate(node.inputs) if is_inexact(x) or i in integers]
        wanted = [i for i in wanted if node.inputs[i] in self.active]
        results = host_calls.pull_back(self._as_saved(node), grads, wanted)
        for i, grad in zip(wanted, results, strict=True):
            self.accumulate(node.inputs[i], Cotangent(grad, reached))

    def _custom(self, node: Node, given: Given) -> None:
        is_settled = len({grad.reached for grad in given.values()}) == 1
        backward = custom_gradient.backward(node, tuple(x in given for x in node.outputs))
        if backward is None or not (is_settled or node.attrs["fills_zeros"]):
            raise NotDifferentiable("a PyLayer asks which of its results have a gradient")
        given, reached = self._merged(given)
        pairs = zip(node.outputs, backward.given, strict=True)
        grads = [given[x].value if x in given else p.zeros(x.type) for x, takes in pairs if takes]
        copy = Rematerialization(is_backward=True)
        copy.values.update(zip(backward.block.params, [*node.outputs, *grads], strict=True))
        sources = custom_gradient.sources(node)
        if custom_gradient.is_hook(node):
            self.hooked[sources[0]] = self.hooked.get(node.output, node.output)
        if communicates(backward.block.nodes):
            self._expect_eager_order(node)
            source_grads = where_reached(reached, lambda: copy.inline(backward.block))
        else:
            source_grads = copy.inline(backward.block)
        for position, grad in zip(backward.yields, source_grads, strict=True):
            self.accumulate(sources[position], Cotangent(grad, reached))

    def _expect_eager_order(self, node: Node) -> None:
        """Refuses unordered collectives: another rank may follow the order of Paddle's tape."""
        later, self.last_to_communicate = self.last_to_communicate, node
        if later is None or gradient_inputs(later) == gradient_inputs(node):
            return
        if ancestors(gradient_inputs(later)).isdisjoint(node.outputs):
            raise NotDifferentiable("two backwards with collectives may run in either order")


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


def _pull_back_branch(sweep: ReversePass, node: Node, given: Given) -> None:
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


def _pull_back_loop(sweep: ReversePass, node: Node, around: Block, given: Given) -> None:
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
        operands, position = [], self.trips - 1 - self.block.params[0]
        for operand in (p.transpose(node.inputs[0], [1, 0]), node.inputs[1]):
            type = ListType(operand.dtype, operand.shape)
            operands.append(Value(type))
            self.block.results.append(counted_append(operands[-1], operand, position, type))
        self.block.params += operands
        self.products.append((value, operands))
        return True

    def add(self) -> None:
        sweep, node, body = self.sweep, self.node, self.body
        sweep.builder.location = node.location
        starts = [self.trips - 1]
        for i, param in self.carried.items():
            starts += _parts(self.seeds.get(i) or _absent(body.params[i], body.binds), param)
        for _, operands in self.products:
            starts += [p.empty_list(ListType(x.dtype, x.type.shape)) for x in operands]
        for value, param in self.sums.items():
            starts += _parts(_absent(value), param)
        new = sweep.builder.add(p.loop, starts, [INTEGER], blocks=[self.block])
        for i, param in self.carried.items():
            sweep.accumulate(node.inputs[i], self._output(new, body.params[i], param))
        for value, operands in self.products:
            left, right = (p.list_join(_add_output(new, Value(x.type)), 0, False) for x in operands)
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
