"""Keeps the gradients of a graph where eager's tape has them, when a call is not on that tape."""

from dataclasses import replace
from typing import Any

from oarlock.graph import Value, current_builder
from oarlock.host.kernels import kernel_named
from oarlock.ops import primitives as p
from oarlock.ops.calls import Slot, call
from oarlock.ops.operands import Operand


def _may_carry_gradient(x: Operand) -> bool:
    if x.stop_gradient:
        return False
    passed = current_builder().graph.added_input(x.value)
    return passed is None or passed.requires_grad


def off_tape(value: Value) -> Value:
    """The elements alone. After a write that the tape did not see, the old ones are not needed."""
    return p.detach(value.node.inputs[1] if value.node and is_overwritten(value) else value)


def is_overwritten(value: Value) -> bool:
    node = value.node
    return node is not None and node.op is call and node.attrs["kernel"].name == "overwritten"


def before_writes(value: Value) -> Value:
    """The value whose place on the tape this one has."""
    while value.node and is_overwritten(value):
        value = value.node.inputs[0]
    return value


def detached(x: Operand) -> Value:
    return off_tape(x.value) if _may_carry_gradient(x) else x.value


def cut(x: Operand) -> Operand:
    return replace(x, value=detached(x), stop_gradient=True)


def all_or_none_taped(args: tuple[Any, ...], positions: tuple[int, ...]) -> tuple[Any, ...]:
    """Takes the tensors at these positions off the tape, unless all of them are on it."""
    if all(type(args[i]) is Operand and not args[i].stop_gradient for i in positions):
        return args
    return tuple(cut(x) if i in positions and type(x) is Operand else x for i, x in enumerate(args))


def on_tape_of(old: Operand, new: Operand) -> Operand:
    """A write that the tape did not see: gradients flow on as if to the old contents."""
    value = new.value
    if _may_carry_gradient(old):
        kernel = kernel_named("overwritten")
        attrs = {"kernel": kernel, "args": (Slot(0), Slot(1)), "kwargs": {}, "results": (0,)}
        value = current_builder().add(call, [old.value, value], [old.value.type], attrs).output
    return replace(old, value=value)
