"""Residuals of branches and loops: what they save so that their gradients can rerun their blocks.

All that could be needed is saved, and dead code elimination prunes it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from oarlock.graph import (
    Block,
    DType,
    Graph,
    ListType,
    Node,
    Op,
    Symbol,
    Value,
    current_builder,
    sizes,
)
from oarlock.ops import primitives as p
from oarlock.ops.autograd import custom_gradient, optimization_barrier
from oarlock.ops.calls import call, is_collective
from oarlock.ops.formulas.idioms import flat
from oarlock.ops.primitives.elementwise import COMPUTABLE
from oarlock.transforms.autodiff.cotangents import INTEGER
from oarlock.transforms.autodiff.lists import counted_append, is_list
from oarlock.transforms.rewriting import Rewriter

unavailable = Op("unavailable")
"""Stands for a value that can be neither read back nor computed again. It must end up dead."""

saved_or_recomputed = Op("saved_or_recomputed")
"""A rematerialized value, and the same one as a residual. Only the first has a history.

A reverse pass goes back over the first. Then `resolve_residuals` leaves the second, and the
first is dead.
"""

_KEPT = (call, p.matmul, p.list_item, p.list_join)


@dataclass
class Residuals:
    """The residuals of a node. `stored` maps a block's values and symbols to holders outside it.

    After a branch that is the value itself. After a loop it has a row for each trip, or, if the
    size changes from trip to trip, all the elements in one vector, with the start of each trip's.
    """

    stored: dict[Value | Symbol, Value] = field(default_factory=dict)
    starts: dict[Value, Value] = field(default_factory=dict)
    counter: Value | None = None  # The parameter of a loop that counts the trips before this one.
    trips: Value | None = None


class ResidualTable:
    """The residuals of each branch and loop, which are added at most once."""

    def __init__(self) -> None:
        self.made: dict[Node, Residuals] = {}

    def of_branch(self, node: Node) -> Residuals:
        if node not in self.made:
            tape = self.made[node] = Residuals()
            for arm in node.blocks:
                for value, holder in self.worth_keeping(arm).items():
                    for block in node.blocks:
                        block.results.append(holder if block is arm else _filler(value, block))
                    tape.stored[value] = Value(value.type, node)
                    node.outputs.append(tape.stored[value])
        return self.made[node]

    def of_loop(self, node: Node, around: Block) -> Residuals:
        if node not in self.made:
            taping = _LoopResiduals(node)
            taping.run(self.worth_keeping(node.blocks[0]))
            place = around.nodes.index(node)
            around.nodes[place : place + 1] = [*taping.before.nodes, node, *taping.after.nodes]
            self.made[node] = taping.tape
        return self.made[node]

    def worth_keeping(self, block: Block) -> dict[Value, Value]:
        """The costly values of a block and of the branches in it, and what holds each in it."""
        inner = {*block.binds, *(symbol for node in block.nodes for symbol in node.binds)}
        held: dict[Value | Symbol, Value] = {}
        for node in block.nodes:
            if node.op is p.branch:
                held |= self.of_branch(node).stored
            elif node.op in _KEPT:
                held.update(zip(node.outputs, node.outputs, strict=True))
        return {x: held[x] for x in held if isinstance(x, Value) and _is_plain(x, inner)}


def _filler(value: Value, block: Block) -> Value:
    with current_builder().inside(block):
        return p.undefined(value.type)


def _is_plain(value: Value, inner: set[Symbol]) -> bool:
    return value.dtype in COMPUTABLE and inner.isdisjoint(sizes.symbols_in(value.shape))


class _LoopResiduals:
    def __init__(self, node: Node) -> None:
        self.node, (self.body,) = node, node.blocks
        self.before, self.after = Block(), Block()
        self.builder, self.tape = current_builder(), Residuals()

    def run(self, kept: dict[Value, Value]) -> None:
        body, tape = self.body, self.tape
        values = {x: x for x in body.params if not is_list(x) and x.dtype in COMPUTABLE} | kept
        with self.builder.inside(body):
            tape.counter = counter = Value(INTEGER)
            tape.trips = self._carry(counter, counter + 1)
            for symbol in body.binds:
                tape.stored[symbol] = self._stack(p.size_value(symbol.size))
            for value, holder in values.items():
                if _is_plain(value, set(body.binds)):
                    tape.stored[value] = self._stack(holder)
                    continue
                start = Value(INTEGER)
                self._carry(start, start + sizes.product(value.shape))
                tape.starts[value] = self._stack(start)
                tape.stored[value] = self._stack(flat(value), is_ragged=True)

    def _carry(self, param: Value, following: Value) -> Value:
        """Adds a loop-carried value, which starts as 0 or empty, and gives its final value."""
        node, count = self.node, len(self.body.params)
        with self.builder.inside(self.before):
            type = param.type
            start = p.empty_list(type) if isinstance(type, ListType) else p.constant(0, DType.INT64)
            node.inputs.append(start)
        self.body.params.append(param)
        self.body.results.insert(1 + count, following)
        node.outputs.insert(count, Value(param.type, node))
        return node.outputs[count]

    def _stack(self, value: Value, is_ragged: bool = False) -> Value:
        assert self.tape.counter is not None
        type = ListType(value.dtype, (None,) if is_ragged else value.shape)
        items = Value(type)
        items = self._carry(items, counted_append(items, value, self.tape.counter, type))
        with self.builder.inside(self.after):
            return p.list_join(items, 0, stack=not is_ragged)


def resolve_residuals(block: Block) -> None:
    for node in block.walk():
        if node.op is saved_or_recomputed:
            node.op, node.inputs = optimization_barrier, node.inputs[1:]


class Rematerialization(Rewriter):
    """Rematerializes blocks in the current one. `stored` has the values that residuals give.

    Checks and collectives have run already, unless the block `is_backward`.
    """

    def __init__(self, is_backward: bool = False) -> None:
        super().__init__(Graph())
        self.is_backward = is_backward
        self.stored: dict[Value, Value] = {}
        self.builder = current_builder()

    def mapped(self, values: Sequence[Value]) -> list[Value]:
        return [self.values.get(value, value) for value in values]

    def rewrite(self, node: Node) -> Sequence[Value]:
        return [
            self.builder.add(saved_or_recomputed, [new, self.stored[old]], [new.type]).output
            if old in self.stored
            else new
            for old, new in zip(node.outputs, self._again(node), strict=False)
        ]

    def _again(self, node: Node) -> Sequence[Value]:
        if node.op is p.check and not self.is_backward:
            return ()
        if node.op is custom_gradient and not self.is_backward:
            self.is_backward = True
            outputs = self.copy(node)
            self.is_backward = False
            return outputs
        is_due = self.is_backward and is_collective(node)
        if node.op is call and node.op.is_ordered(node) and not is_due:
            types = [output.type for output in node.outputs]
            return self.builder.add(unavailable, [], types, binds=node.binds).outputs
        return self.copy(node)

    def read_trip(self, body: Block, tape: Residuals, trip: Value) -> None:
        """Reads the residuals of one trip of a loop."""
        for key, stack in tape.stored.items():
            if isinstance(key, Symbol):
                p.bind_size(p.gather(stack, [trip]), key)
            elif key in tape.starts:
                start = Symbol(0)
                p.bind_size(p.gather(tape.starts[key], [trip]), start)
                elements = p.strided_slice(stack, [start.size], [1], [sizes.product(key.shape)])
                self.values[key] = p.reshape.emit(elements, shape=key.shape)
            else:
                (self.stored if key.node else self.values)[key] = p.gather(stack, [trip])
        for param in body.params:
            if param is tape.counter:
                self.values[param] = trip
            elif param not in self.values:
                self.values[param] = self.builder.add(unavailable, [], [param.type]).output
