"""Writes the new contents of inputs into their own memory.

A graph that fails must have changed nothing. So the elementwise work that leads to such contents
is put off until all else is done, and its kernels store them as the last thing at each point.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TypeAlias

from oarlock.graph import Block, Graph, Value
from oarlock.native.planning.fusion import Group, Operation
from oarlock.native.planning.steps import Action
from oarlock.native.planning.views import Kind, Storage, View
from oarlock.ops import primitives as p
from oarlock.transforms.queries import may_fail, reads

_VIEWS = (p.detach, p.reshape, p.broadcast, p.transpose)

Lenders: TypeAlias = dict[Storage, set[Storage]]
"""For the output of an action, the inputs whose very memory it may be."""


def overwritten(graph: Graph) -> dict[int, Value]:
    """The input that each result is written over, by the position of the result."""
    results = graph.body.results
    return {
        passed.new_contents: param
        for param, passed in zip(graph.body.params, graph.inputs, strict=True)
        if passed.new_contents is not None
        and passed.strides is None
        and results[passed.new_contents].type == param.type
        and 0 not in param.shape
    }


def put_off(body: Block, positions: Collection[int]) -> tuple[Block, Block]:
    """Splits off the nodes that cannot fail and serve only the results at these positions."""
    early = replace(body, nodes=[])
    late = Block(results=[body.results[i] for i in positions])
    needed = {value for i, value in enumerate(body.results) if i not in positions}
    for node in reversed(body.nodes):
        is_pointwise = isinstance(node.op, p.Lanewise) or node.op in _VIEWS
        if positions and is_pointwise and not may_fail(node) and node.output not in needed:
            late.nodes.append(node)
        else:
            early.nodes.append(node)
            needed.update(reads(node))
    early.nodes.reverse()
    late.nodes.reverse()
    return early, late


def note_lenders(action: Action, lenders: Lenders) -> None:
    """A branch, a loop or a list passes on an input uncopied, and a host call may give a view."""
    passed = [*action.inputs, *(view for block in action.blocks for view in block.results)]
    inputs = {view.storage for view in passed if view.storage.kind is Kind.INPUT}
    inputs.update(*(lenders.get(view.storage, ()) for view in passed))
    lenders.update(dict.fromkeys(action.outputs, inputs))


def store_in_place(
    groups: Sequence[Group], writes: dict[Storage, Storage], lenders: Lenders
) -> list[Storage]:
    """Has the group that computes the new contents of an input store them there, if it can.

    `writes` gives the temporary for each input. It returns the inputs that are left to copy to.
    """
    makers = {op.write.storage: (i, op) for i, own in enumerate(groups) for op in own.operations}
    readers: dict[Storage, list[tuple[int, View]]] = {}
    for position, group in enumerate(groups):
        for view in (view for operation in group.operations for view in operation.reads):
            for storage in lenders.get(view.storage, [view.storage]):
                readers.setdefault(storage, []).append((position, view))
    left = []
    for target, contents in writes.items():
        position, maker = makers[contents]
        place = replace(maker.write, storage=target)
        if all(own[0] < position or own == (position, place) for own in readers.get(target, ())):
            groups[position].operations.append(Operation(p.detach, None, [maker.write], place))
        else:
            left.append(target)
    return left
