"""Writes a graph as a Paddle program."""

from collections.abc import Sequence
from typing import Any

from oarlock.formats.errors import not_exportable
from oarlock.formats.export.preparing import Traced, prepared
from oarlock.formats.files.program import Operation, PaddleProgram, Var, nesting_problem, walk
from oarlock.formats.to_paddle.ops import var_of
from oarlock.formats.to_paddle.writer import PaddleWriter, has_form
from oarlock.graph import Block, ListType, Node, Value
from oarlock.ops import primitives as p

_EFFECTS = ("assert", "array_write_", "assign_out_")


def to_paddle(
    traced: Traced, label: str, prunes: bool = True
) -> tuple[PaddleProgram, dict[str, Any]]:
    """The program, and the tensor for each of its weights. `label` starts the names of new ones.

    Unless it `prunes`, it keeps the weights that the code read and the outputs do not need.
    """
    graph = prepared(traced, has_form, is_imperative=True)
    writer = PaddleWriter(traced, label, _shared_lists(graph.body))
    program, params = PaddleProgram(), graph.body.params
    for name, position in traced.inputs.items():
        var = program.inputs[name] = var_of(params[position].type)
        var.stop_gradient = not var.dtype.is_float or name in traced.written
        writer.define(params[position], var)
    weights = {}
    for name, (position, tensor) in traced.weights.items():
        var = var_of(params[position].type)
        var.stop_gradient, weights[name] = tensor.stop_gradient, (var, tensor)
        if name in traced.states:  # Paddle Inference folds whatever reads a weight directly.
            var = writer.add("assign_out_", [var, var], [Var(var.dtype, var.shape)]).outputs[0]
            var = writer.copy(var)
        writer.define(params[position], var)
    results = writer.owned(writer.body(graph))
    targets = [weights[name][0] for name in traced.states]
    for state in reversed([*targets, *(program.inputs[name] for name in traced.written)]):
        writer.add("assign_out_", [results.pop(), state], [Var(state.dtype, state.shape)])
    program.outputs = list(zip(traced.outputs, results, strict=True))
    needed = {*results, *(var for var, _ in weights.values() if not prunes)}
    program.operations = _without_dead_ops(writer.operations, needed)
    if problem := nesting_problem(program.operations):
        raise not_exportable(problem, None)
    kept = {name: pair for name, pair in (weights | writer.constants).items() if pair[0] in needed}
    program.weights = {name: var for name, (var, _) in kept.items()}
    return program, {name: tensor for name, (_, tensor) in kept.items()}


def _without_dead_ops(operations: list[Operation], needed: set[Var]) -> list[Operation]:
    kept = []
    for operation in reversed(operations):
        if needed.intersection(operation.outputs) or any(
            inner.name in _EFFECTS for inner in walk([operation])
        ):
            for region in operation.regions:
                needed.update(region.results)
                region.operations = _without_dead_ops(region.operations, needed)
            needed.update(filter(None, operation.inputs))
            kept.append(operation)
    return kept[::-1]


def _shared_lists(block: Block, later: frozenset[Value] = frozenset()) -> set[Node]:
    """The nodes that must copy a list, since it is read again and Paddle changes it in place."""
    shared: set[Node] = set()
    live = later | _lists(block.results)
    for node in reversed(block.nodes):
        inner = [x for nested in node.blocks for x in _lists_read(nested)]
        # A loop reads what comes from outside it again on the next trip.
        again = _lists(inner) - _lists_made(node) if node.op is p.loop else frozenset()
        if (live | again).intersection(node.inputs):
            shared.add(node)
        for nested in node.blocks:
            shared |= _shared_lists(nested, live | again)
        live |= _lists([*node.inputs, *inner])
    return shared


def _lists(values: Sequence[Value]) -> frozenset[Value]:
    return frozenset(value for value in values if isinstance(value.type, ListType))


def _lists_read(block: Block) -> list[Value]:
    inner = (x for node in block.walk() for nested in node.blocks for x in nested.results)
    return [*block.results, *inner, *(x for node in block.walk() for x in node.inputs)]


def _lists_made(loop: Node) -> frozenset[Value]:
    nodes = [loop, *loop.blocks[0].walk()]
    params = (x for node in nodes for block in node.blocks for x in block.params)
    return _lists([*params, *(x for node in nodes for x in node.outputs)])
