"""Keeps the failure of an op whose result nothing uses, since eager would have raised.

try:
    paddle.linalg.cholesky(a)  # It stays, as an ordered host call.
    table[index]               # Only a check of the index stays.
except Exception: ...
"""

from collections.abc import Collection, Iterable, Sequence

from oarlock.graph import Block, Builder, DType, Graph, Node, Value, current_builder
from oarlock.graph.sizes import symbols_in
from oarlock.ops import primitives as p
from oarlock.ops.calls import amend_call, call, call_of, called_name, set_ordered
from oarlock.ops.formulas import expand, op_def
from oarlock.ops.formulas.idioms import all_true
from oarlock.ops.primitives.elementwise import COMPUTABLE
from oarlock.ops.registry import INFALLIBLE, TOTAL
from oarlock.transforms.lower import Lowering
from oarlock.transforms.queries import VIEWS, may_fail

# Formulas make indices from these, which are then in range.
_MAKING_INDICES = (p.iota, p.argsort, p.nonzero, p.minimum, p.maximum)


def can_raise(node: Node, given: Collection[Value] = ()) -> bool:
    """Whether the node may fail for some elements or sizes that the program gives it.

    For a node of a formula, `given` has the operands of the call.
    """
    if node.op is call:
        return _call_can_raise(node)
    if node.op is p.list_item or node.op is p.list_join:
        return True
    if node.op is p.gather or node.op is p.scatter:
        return any(_is_unchecked([index], given) for index in _indices(node))
    is_division = node.op is p.floor_divide or node.op is p.remainder
    return is_division and may_fail(node) and _is_unchecked(node.inputs, given)


def mark_as_tried(node: Node) -> None:
    """Marks a call whose failure even a saved model keeps. There it raises, having no handler."""
    if node.op is call and not call.is_ordered(node):
        amend_call(node, is_tried=True)


def is_tried(node: Node) -> bool:
    return node.op is call and call_of(node).is_tried


def calls_made_to_raise(graph: Graph) -> list[Node]:
    """The host calls under a `try` that stay in the graph only for their exceptions."""
    return [node for node in graph.body.walk() if is_tried(node) and call.is_ordered(node)]


def with_failures_ordered(graph: Graph, nodes: Collection[Node]) -> Graph:
    """The graph with an ordered node that fails wherever one of these would."""
    return _Ordering(graph, nodes).run()


def _call_can_raise(node: Node) -> bool:
    safety = op_def(called_name(node)).safety
    sizes_vary = bool(node.used_symbols() or node.binds)
    if is_tried(node) and len(node.used_symbols()) > 1:  # Two free sizes may not fit each other.
        return True
    if (INFALLIBLE if sizes_vary else TOTAL) in safety or call_of(node).is_gradient:
        return False
    if any(value.dtype not in COMPUTABLE for value in (*node.inputs, *node.outputs)):
        return True
    with Builder(Graph(body=Block(binds=tuple(node.used_symbols())))):
        expansion = expand(call_of(node), node.inputs)
    if expansion is None:
        return True
    # A loop of a formula, as in an RNN, makes its own indices and lists.
    inner = (x for x in expansion[0] if not x.blocks and x.op is not p.list_join)
    return any(x.op is p.check or can_raise(x, node.inputs) for x in inner)


def _indices(node: Node) -> list[Value]:
    return node.inputs[1 if node.op is p.gather else 2 :]


def _is_unchecked(values: Iterable[Value], given: Collection[Value]) -> bool:
    """Whether the integers may be the program's own, rather than made by a formula."""
    pending, seen, is_made = list(values), set(), False
    while pending:
        value = pending.pop()
        if value in seen or value.dtype is DType.BOOL:
            continue
        seen.add(value)
        node = None if value in given else value.node
        if value.dtype.is_float or (node and node.op in _MAKING_INDICES):
            is_made = True
        elif node and (isinstance(node.op, p.Lanewise | p.Reduce | p.Scan) or node.op in VIEWS):
            pending += node.inputs
        elif not (node and node.op in (p.size_value, p.constant) and value.rank == 0):
            return True
    return not is_made


class _Ordering(Lowering):
    def __init__(self, source: Graph, nodes: Collection[Node]) -> None:
        super().__init__(source)
        self.nodes = nodes

    def rewrite(self, node: Node) -> Sequence[Value]:
        if node not in self.nodes:
            return self.copy(node)
        added = self.builder.block.nodes
        start, given = len(added), self.mapped(node.inputs) if node.op is call else ()
        outputs = super().rewrite(node)
        for new in added[start:]:
            if new.op is call:
                set_ordered(new)
            elif can_raise(new, given):
                _check_operands(new)
        if is_tried(node):  # A file leaves an equality of sizes to the op, which is about to go.
            required = (x.attrs["condition"] for x in added[:start] if x.op is p.require)
            for condition in [*self.source.conditions, *required]:
                if condition.relation == "==" and symbols_in(condition) <= node.used_symbols():
                    is_met = p.equal(p.size_value(condition.size), 0)
                    _check_all(is_met, "the sizes of two operands differ", False)
        return outputs


def _check_operands(node: Node) -> None:
    if node.op is p.gather or node.op is p.scatter:
        for index, size in zip(_indices(node), node.inputs[0].shape, strict=False):
            _check_range(index, p.size_value(size), node.attrs["fatal"])
    elif node.op is p.list_item:
        _check_range(node.inputs[1], p.list_length(node.inputs[0]), False)
    elif node.op is p.list_join:
        _check_all(p.list_length(node.inputs[0]) > 0, "there are no tensors to join", False)
    else:
        _check_all(~p.equal(node.inputs[1], 0), "integer division by zero", False)


def _check_range(index: Value, size: Value, is_fatal: bool) -> None:
    _check_all((index >= 0) & (index < size), "an index is out of range", is_fatal)


def _check_all(flags: Value, message: str, is_fatal: bool) -> None:
    current_builder().add(p.check, [all_true(flags)], [], {"message": message, "fatal": is_fatal})
