"""Keeps the gradients of a graph where eager's tape has them, when a call is not on that tape."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from oarlock.graph import Node, Value, current_builder
from oarlock.host.kernels import PaddleOp, kernel_named
from oarlock.ops import primitives as p
from oarlock.ops.calls import (
    IntegerEdges,
    PaddleCall,
    Slot,
    amend_call,
    call,
    call_of,
    called_name,
    leaves,
)
from oarlock.ops.operands import Operand


def is_inexact(value: Value) -> bool:
    return value.dtype.is_float or value.dtype.is_complex


def integer_edges(node: Node) -> IntegerEdges | None:
    return call_of(node).integer_edges if node.op is call else None


def mark_integer_edges(node: Node, inputs: Sequence[int], outputs: Sequence[int]) -> None:
    """Sets `integer_edges`, from the positions of the inputs and outputs that are on the tape."""
    edges = IntegerEdges(
        tuple(i for i in inputs if not is_inexact(node.inputs[i])),
        tuple(i for i in outputs if not is_inexact(node.outputs[i])),
    )
    if inputs and outputs and any(edges):
        amend_call(node, integer_edges=edges)


def mark_recorded_call(
    node: Node, operands: Sequence[Any], is_taped: Sequence[bool], result: Any
) -> None:
    """Sets `integer_edges`. `operands` has an Operand for each input that `result` may reach.

    A subscript gets no gradient. Nor do the indices that follow the values of `topk` pass any.
    """
    subscript = leaves(call_of(node).arguments.get("subscript"))
    indices = {x.index for x in subscript if type(x) is Slot}
    inputs = [i for i, x in enumerate(operands) if type(x) is Operand and not x.stop_gradient]
    outputs = [i for i, taped in enumerate(is_taped) if taped]
    if type(result) is tuple:
        outputs = [i for i in outputs if i == 0 or is_inexact(node.outputs[i])]
    mark_integer_edges(node, [i for i in inputs if i not in indices], outputs)


def _may_carry_gradient(x: Operand) -> bool:
    if x.stop_gradient:
        return False
    passed = current_builder().graph.added_input(x.value)
    return passed is None or passed.requires_grad


def off_tape(value: Value) -> Value:
    """The elements alone. After a write that the tape did not see, the old ones are not needed."""
    return p.detach(value.node.inputs[1] if value.node and is_overwritten(value) else value)


def is_overwritten(value: Value) -> bool:
    return called_name(value.node) == "overwritten"


def before_writes(value: Value) -> Value:
    """The value whose place on the tape this one has."""
    while value.node and is_overwritten(value):
        value = value.node.inputs[0]
    return value


def detached(x: Operand) -> Value:
    return off_tape(x.value) if _may_carry_gradient(x) else x.value


def cut(x: Operand) -> Operand:
    return replace(x, value=detached(x), stop_gradient=True)


def all_or_none_taped(args: dict[str, Any], names: tuple[str, ...]) -> tuple[Any, ...]:
    """The arguments, with the named tensors taken off the tape unless all of them are on it."""
    tensors = {name: args[name] for name in names if type(args[name]) is Operand}
    if len(tensors) < len(names) or any(x.stop_gradient for x in tensors.values()):
        args = args | {name: cut(x) for name, x in tensors.items()}
    return tuple(args.values())


def on_tape_of(old: Operand, new: Operand) -> Operand:
    """A write that the tape did not see: gradients flow on as if to the old contents."""
    value = new.value
    if _may_carry_gradient(old):
        write = PaddleCall(kernel_named("overwritten"), (Slot(0), Slot(1)), {}, results=(0,))
        node = write.emit([old.value, value], [old.value.type])
        mark_integer_edges(node, [0], [0])
        value = node.output
    return replace(old, value=value)


def has_sparse_gradient(op: PaddleOp, args: Sequence[Any]) -> bool:
    return op.name == "embedding" and op.bind(args)["sparse"] is True
