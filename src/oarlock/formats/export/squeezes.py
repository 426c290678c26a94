"""A `squeeze` of a free axis, whose rank depends on whether that size is 1."""

from oarlock.formats.errors import not_exportable
from oarlock.graph import Condition, Graph, Node, Value, sizes
from oarlock.ops.calls import Slot, call, call_of, called_name, leaves

_FOR_ANY_RANK = ("matmul", "add", "subtract", "multiply", "divide", "scale", "cast")


def open_tests(node: Node) -> set[Condition]:
    """The conditions that a size is not 1, for each that the trace saw a `squeeze` keep."""
    if called_name(node) != "squeeze":
        return set()
    shape = node.inputs[0].shape
    named = [axis for axis in leaves(call_of(node).args[1:]) if type(axis) is int]
    kept = {shape[axis] for axis in named} if named and shape else set(shape)
    tests = (Condition(size - 1, "!=") for size in kept & set(node.output.shape))
    return {test for test in tests if test.decided() is None}


def tests_left_to_engine(graph: Graph, assumed: set[Condition], can_vary: bool) -> set[Condition]:
    """The conditions that a file need not assert. Refuses a squeeze that would fail a batch of 1.

    The format `can_vary` if its engines settle ranks as they run.
    """
    left: set[Condition] = set()
    for node in graph.body.walk():
        tests = {x for x in open_tests(node) if sizes.symbols_in(x) <= set(graph.body.binds)}
        if tests & assumed:
            if not (can_vary and node in graph.body.nodes and _suits_any_rank(node.output, graph)):
                reason = "the rank after `squeeze` depends on whether a free size is 1"
                raise not_exportable(f"{reason}. Name only axes of fixed sizes", node.location)
            left |= tests
    return left


def _suits_any_rank(value: Value, graph: Graph) -> bool:
    """Whether only ops that name no axis follow from it."""
    reached = {value}
    for node in graph.body.walk():
        if any(reached.intersection(block.results) for block in node.blocks):
            return False
        if reached.intersection(node.inputs):
            if node.op is not call or node not in graph.body.nodes:
                return False
            is_unary = call_of(node).args == (Slot(0),) and node.outputs[0].shape == value.shape
            if not (is_unary or called_name(node) in _FOR_ANY_RANK):
                return False
            reached.update(node.outputs)
            value = node.outputs[0]
    return True
