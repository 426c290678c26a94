"""Finds where eager's second derivative is zeros, rather than no gradient.

The gradient of a product stays on the tape of both factors, though it needs only the other one:

    (slope,) = paddle.grad(x * w, x, create_graph=True)
    paddle.grad(slope, x)  # Zeros. After `x + w` or `x @ w`, it is unused.
"""

from collections.abc import Iterable, Mapping
from typing import TypeAlias

from oarlock.graph import Block, Node, Value
from oarlock.ops.calls import call_of, called_name
from oarlock.ops.formulas import op_def
from oarlock.ops.primitives.elementwise import FLOATS
from oarlock.transforms.autodiff.activity import (
    differentiable_outputs,
    gradient_inputs,
    sure_ancestors,
)

Sources: TypeAlias = dict[Value, frozenset[int]]


def _factors(node: Node) -> list[Value]:
    if not (least := op_def(called_name(node)).factors):
        return []
    tensors = [node.inputs[x.index] for x in call_of(node).slots() if not x.is_number]
    is_scaling = len(tensors) < least  # By a number, which is another op.
    return [] if is_scaling else [x for x in tensors if x.dtype in FLOATS]


def factors_behind(outputs: Iterable[Value], stops: Iterable[Value] = ()) -> set[Value]:
    """The factors of the products that a gradient passes on every path, outside of blocks."""
    ends = set(stops)
    behind = sure_ancestors(outputs, ends) - ends
    return {x for value in behind if value.node for x in _factors(value.node)}


def sources_by_value(body: Block, starts: Mapping[Value, int]) -> Sources:
    """For each value of the block, the numbers of the starts that it surely depends on."""
    sources = {x: frozenset([number]) for x, number in starts.items()}
    for node in body.nodes:
        operands = gradient_inputs(node)
        for output in differentiable_outputs(node):
            used = sure_ancestors([output], set(operands)) if node.blocks else operands
            if output not in starts and (parts := [sources[x] for x in used if x in sources]):
                sources[output] = parts[0].union(*parts[1:])
    return sources
