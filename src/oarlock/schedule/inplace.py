"""In-place updates: writes the new contents of inputs into their own memory.

A graph that fails must have changed nothing. So the elementwise work that leads to such contents
is sunk below all other steps, and its kernels store them as the last thing at each point.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import product

from oarlock.graph import Block, Graph, Value, sizes
from oarlock.graph.reachability import reachable
from oarlock.ops import primitives as p
from oarlock.ops.calls import call, call_of
from oarlock.schedule.fusion import FusedOp, Group
from oarlock.schedule.steps import Action
from oarlock.schedule.views import Buffer, View
from oarlock.transforms.queries import may_fail, reads

_VIEWS = (p.detach, p.reshape, p.broadcast, p.transpose)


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


def sink_updates(body: Block, positions: Collection[int]) -> tuple[Block, Block]:
    """Sinks the nodes that cannot fail and serve only these results into a second block."""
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


def store_in_place(
    groups: Sequence[Group], writes: dict[Buffer, Buffer], earlier: Sequence[Group | Action]
) -> list[Buffer]:
    """Makes the group that computes an input's new contents store them in place, if it can.

    `writes` gives the temporary for each input, and the `earlier` steps run before the groups.
    It returns the inputs that are left to copy to.
    """
    makers = {op.write.storage: (i, op) for i, g in enumerate(groups) for op in g.operations}
    readers: dict[Buffer, list[tuple[int, View]]] = {}
    for position, group in enumerate(groups):
        for view in (view for operation in group.operations for view in operation.reads):
            readers.setdefault(view.storage, []).append((position, view))
    aliased_by: dict[Buffer, list[Buffer]] = {}
    for source, alias in _may_alias(earlier):
        aliased_by.setdefault(source.storage, []).append(alias)
    left = []
    for target, contents in writes.items():
        position, maker = makers[contents]
        place = replace(maker.write, storage=target)
        old = (read for alias in _aliases(target, aliased_by) for read in readers.get(alias, ()))
        if all(at < position or (at == position and _coincide(view, place)) for at, view in old):
            groups[position].operations.append(FusedOp(p.detach, None, [maker.write], place))
        else:
            left.append(target)
    return left


def _may_alias(steps: Sequence[Group | Action]) -> Iterator[tuple[View, Buffer]]:
    """May-alias pairs: each view that an action may pass on uncopied, and its new storage."""
    for action in steps:
        if isinstance(action, Group) or (node := action.node) is None:
            continue
        for block in action.blocks:
            results = block.results[1:] if node.op is p.loop else block.results
            yield from _may_alias(block.steps)
            yield from zip(results, action.outputs, strict=True)
            if node.op is p.loop:
                yield from zip(action.inputs, block.params, strict=True)
                yield from zip(results, block.params, strict=False)
        if node.op is call:  # A result may be a view. What the kernel writes to is a copy.
            yield from product(action.inputs, action.outputs[: len(call_of(node).results)])
        elif node.op in (p.list_append, p.list_item):
            yield from product(action.inputs, action.outputs)


def _aliases(storage: Buffer, aliased_by: dict[Buffer, list[Buffer]]) -> set[Buffer]:
    """The storage, and all that may alias it."""
    return reachable([storage], lambda alias: aliased_by.get(alias, ()))


def _coincide(alias: View, place: View) -> bool:
    """Whether they have the same element at each point, if they share any memory."""
    read, write = alias.storage, place.storage
    is_all = read.dtype is write.dtype and sizes.product(read.shape) == sizes.product(write.shape)
    return is_all and replace(alias, storage=write) == place
