"""Activity analysis: which values a gradient can flow through.

An integer or a bool has one only where a call's `integer_edges` say so, and through the ops that
hand a tensor on as it is. So the masks and indices within a formula have none.
"""

from collections.abc import Container, Iterable, Iterator

from oarlock.graph import Block, Graph, Node, Value
from oarlock.ops import primitives as p
from oarlock.ops.autograd import custom_gradient, gradient, leaf
from oarlock.ops.calls import call
from oarlock.ops.taping import integer_edges, is_inexact
from oarlock.transforms.queries import is_control, passed_to, reads


class NotDifferentiable(Exception):
    """The gradient cannot be built as a graph, so Paddle's tape has to compute it."""


def _hands_on(node: Node) -> bool:
    """Whether it passes gradients of any dtype."""
    is_computation = isinstance(node.op, p.Primitive) or node.op in (call, gradient)
    return not is_computation or node.op in (p.reshape, p.broadcast)


def gradient_inputs(node: Node) -> list[Value]:
    """The values from outside the node to which it may pass a gradient."""
    if node.op is p.detach or node.op is leaf:
        return []
    if node.op is custom_gradient:
        return custom_gradient.sources(node)
    if node.op is gradient and not node.attrs["create_graph"]:
        return []
    if node.blocks:
        return reads(node)
    if _hands_on(node):
        return node.inputs[: 1 if node.op is p.list_item else 2]
    integers = edges.inputs if (edges := integer_edges(node)) else ()
    return [x for i, x in enumerate(node.inputs) if is_inexact(x) or i in integers]


def differentiable_outputs(node: Node) -> list[Value]:
    """The outputs from which the node may pass a gradient on."""
    if _hands_on(node):
        return [] if node.op is p.list_length else node.outputs
    integers = edges.outputs if (edges := integer_edges(node)) else ()
    return [x for i, x in enumerate(node.outputs) if is_inexact(x) or i in integers]


def gradient_sources(value: Value) -> list[Value]:
    """The values to which the node that made this one may pass its gradient."""
    node = value.node
    if node is None or not (is_inexact(value) or value in differentiable_outputs(node)):
        return []
    if is_control(node) and is_inexact(value) and not any(map(_reads_integers, _walk(node))):
        return list(filter(is_inexact, gradient_inputs(node)))
    return gradient_inputs(node)


def _walk(node: Node) -> Iterator[Node]:
    return Block(nodes=[node]).walk()


def _reads_integers(node: Node) -> bool:
    """Whether it passes the gradient of a float to an integer or a bool."""
    if node.op is not custom_gradient and not integer_edges(node):
        return False
    return any(map(is_inexact, node.outputs)) and not all(map(is_inexact, gradient_inputs(node)))


def propagate_activity(nodes: Iterable[Node], active: set[Value]) -> set[Value]:
    """Forward activity: adds to `active` what the nodes compute from it, and returns it."""
    for node in nodes:
        if node.op is p.branch:
            for block in node.blocks:
                propagate_activity(block.nodes, active)
                active.update(_linked(block.results, node.outputs, active))
        elif node.op is p.loop:
            _spread_loop(node, active)
        elif not active.isdisjoint(gradient_inputs(node)):
            active.update(differentiable_outputs(node))
    return active


def _linked(sources: list[Value], targets: list[Value], active: set[Value]) -> Iterator[Value]:
    return (target for source, target in zip(sources, targets, strict=False) if source in active)


def _spread_loop(node: Node, active: set[Value]) -> None:
    (body,) = node.blocks
    active.update(_linked(node.inputs, body.params, active))
    while True:
        propagate_activity(body.nodes, active)
        fresh = set(_linked(body.results[1:], body.params, active)) - active
        if not fresh:
            break
        active.update(fresh)
    active.update(_linked(body.results[1:], node.outputs, active))


def ancestors(values: Iterable[Value], stops: Iterable[Value] = ()) -> set[Value]:
    """The values, and all that a gradient may reach from them, short of entering a block."""
    reached, pending, ends = set(values), list(values), set(stops)
    seen: set[tuple[Node | None, bool]] = set()
    while pending:
        value = pending.pop()
        if (key := (value.node, is_inexact(value))) not in seen and value not in ends:
            sources = gradient_sources(value)
            seen.update([key] if sources else [])
            pending += [x for x in sources if x not in reached]
            reached.update(sources)
    return reached


def sure_ancestors(
    values: Iterable[Value], stops: Container[Value] = (), within: Block | None = None
) -> set[Value]:
    """Those of the `ancestors` that a gradient reaches on every path."""
    nodes = set(within.nodes) if within else None
    reached, pending = set(values), list(values)
    while pending:
        value = pending.pop()
        if value.node and value not in stops and (nodes is None or value.node in nodes):
            fresh = set(_sure_carriers(value.node, value)) - reached
            reached.update(fresh)
            pending += fresh
    return reached


def _sure_carriers(node: Node, output: Value) -> Iterable[Value]:
    if node.op is custom_gradient:
        yields = [set(case[1]) for case in node.attrs["cases"]] or [set()]
        return [custom_gradient.sources(node)[i] for i in set.intersection(*yields)]
    if not node.blocks:
        return gradient_sources(output)

    def behind(block: Block, position: int) -> set[Value]:
        return sure_ancestors([block.results[position]], within=block)

    position = node.outputs.index(output)
    if node.op is p.branch:
        reached = set.intersection(*(behind(arm, position) for arm in node.blocks))
    else:  # A loop's last trip surely runs. Any number may come before it.
        (body,) = node.blocks
        reached = behind(body, 1 + position)
        for i, (param, start) in enumerate(zip(body.params, node.inputs, strict=True)):
            if param in reached and param in behind(body, 1 + i):
                reached.add(start)
    return reached.intersection(reads(node))


def has_used_items(graph: Graph, items: Value) -> bool:
    """Whether a gradient may reach an item of a list by another way than through the list."""
    nodes = list(graph.body.walk())
    lists = passed_to(graph.body, [items])
    appends = {x for x in nodes if x.op is p.list_append and x.output in lists}
    appended = {node.inputs[1] for node in appends}
    for node in nodes:
        if is_control(node):
            used = [*node.inputs, *(x for block in node.blocks for x in block.results)]
            if not appended.isdisjoint(used):
                return True
        elif node not in appends and differentiable_outputs(node):
            reads_item = node.op is p.list_item and node.inputs[0] in lists
            if reads_item or not appended.isdisjoint(gradient_inputs(node)):
                return True
    return False
