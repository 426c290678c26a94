"""Which values a gradient can flow through."""

from collections.abc import Container, Iterable, Iterator

from oarlock.graph import Block, Node, Value
from oarlock.ops import primitives as p
from oarlock.ops.autograd import custom_gradient, gradient, leaf
from oarlock.transforms.queries import reads


class NotDifferentiable(Exception):
    """The graph's gradient cannot be a graph. Paddle's tape has to take it."""


def is_inexact(value: Value) -> bool:
    return value.dtype.is_float or value.dtype.is_complex


def carriers(node: Node) -> list[Value]:
    """The values from outside the node to which it may pass a gradient."""
    if node.op is p.detach or node.op is leaf:
        return []
    if node.op is custom_gradient:
        return custom_gradient.sources(node)
    if node.op is gradient and not node.attrs["create_graph"]:
        return []
    return reads(node) if node.blocks else node.inputs


def gradient_sources(value: Value) -> list[Value]:
    """The values to which the node that made this one may pass its gradient."""
    return list(filter(is_inexact, carriers(value.node))) if value.node else []


def spread(nodes: Iterable[Node], active: set[Value]) -> set[Value]:
    """Adds to `active` what the nodes compute from it, and gives it back."""
    for node in nodes:
        if node.op is p.branch:
            for block in node.blocks:
                spread(block.nodes, active)
                active.update(_linked(block.results, node.outputs, active))
        elif node.op is p.loop:
            _spread_loop(node, active)
        elif not active.isdisjoint(carriers(node)):
            active.update(filter(is_inexact, node.outputs))
    return active


def _linked(sources: list[Value], targets: list[Value], active: set[Value]) -> Iterator[Value]:
    return (target for source, target in zip(sources, targets, strict=False) if source in active)


def _spread_loop(node: Node, active: set[Value]) -> None:
    (body,) = node.blocks
    active.update(_linked(node.inputs, body.params, active))
    while True:
        spread(body.nodes, active)
        fresh = set(_linked(body.results[1:], body.params, active)) - active
        if not fresh:
            break
        active.update(fresh)
    active.update(_linked(body.results[1:], node.outputs, active))


def ancestors(values: Iterable[Value], stops: Iterable[Value] = ()) -> set[Value]:
    """The values, and all that a gradient may reach from them, short of entering a block."""
    found, pending, ends = set(values), list(values), set(stops)
    seen: set[Node] = set()
    while pending:
        value = pending.pop()
        if value.node is not None and value.node not in seen and value not in ends:
            seen.add(value.node)
            fresh = [x for x in carriers(value.node) if is_inexact(x) and x not in found]
            found.update(fresh)
            pending += fresh
    return found


def sure_ancestors(
    values: Iterable[Value], stops: Container[Value] = (), within: Block | None = None
) -> set[Value]:
    """Those of the `ancestors` that a gradient reaches on every path."""
    nodes = set(within.nodes) if within else None
    found, pending = set(values), list(values)
    while pending:
        value = pending.pop()
        if value.node and value not in stops and (nodes is None or value.node in nodes):
            fresh = set(filter(is_inexact, _sure_carriers(value.node, value))) - found
            found.update(fresh)
            pending += fresh
    return found


def _sure_carriers(node: Node, output: Value) -> Iterable[Value]:
    if node.op is custom_gradient:
        yields = [set(case[1]) for case in node.attrs["cases"]] or [set()]
        return [custom_gradient.sources(node)[i] for i in set.intersection(*yields)]
    if not node.blocks:
        return carriers(node)

    def behind(block: Block, position: int) -> set[Value]:
        return sure_ancestors([block.results[position]], within=block)

    position = node.outputs.index(output)
    if node.op is p.branch:
        found = set.intersection(*(behind(arm, position) for arm in node.blocks))
    else:  # A loop's last trip surely runs. Any number may come before it.
        (body,) = node.blocks
        found = behind(body, 1 + position)
        for i, (param, start) in enumerate(zip(body.params, node.inputs, strict=True)):
            if param in found and param in behind(body, 1 + i):
                found.add(start)
    return found.intersection(reads(node))
