"""The `grad` of leaves. Each has a slot, which `host.gradients.leave` applies after the graph.

A slot starts as KEPT, and the gradient behind that is looked at only when it matters. So one graph
serves a first step, which finds no gradients, and later ones, which find zeros.
"""

from typing import Any

from oarlock.capture.breaks import Unsupported
from oarlock.capture.state import tensors
from oarlock.capture.state.context import Context
from oarlock.capture.state.values import Choice, SymbolicTensor
from oarlock.graph import DType, Value
from oarlock.host import eager
from oarlock.host.gradients import CLEARED, FILLED, FREED, KEPT, ZEROED
from oarlock.ops import primitives as p
from oarlock.ops.autograd import leaf
from oarlock.ops.operands import Operand


def is_changed(slot: list[Any]) -> bool:
    return any(item is not KEPT for item in slot)


def has_slot(ctx: Context, tensor: Any) -> bool:
    """Whether the tensor can have a gradient: it is an input, or a leaf that the trace made."""
    if type(tensor) is not SymbolicTensor:
        raise Unsupported("autograd-state", "the gradient of a tensor that is not dense is used")
    if tensor.origin or tensor in ctx.autograd.leaves:
        return True
    if tensor.storage.links and not tensors.operand_of(tensor).stop_gradient:
        raise Unsupported("autograd-state", "whether a tensor is a leaf depends on the path")
    return False


def _as_gradient(ctx: Context, value: Value, tensor: SymbolicTensor) -> SymbolicTensor:
    value = leaf(value)
    ctx.autograd.gradient_values.add(value)
    return tensors.new_tensor(Operand(value, None, False, tensor.operand.device))


def _untaped(ctx: Context, kernel: str, /, *args: Any) -> Any:
    modes = ctx.heap.touch(ctx.effects.modes)
    before, modes["grad"] = modes["grad"], "off"
    try:
        return tensors.call_kernel(ctx, kernel, *args)
    finally:
        modes["grad"] = before


def _zeros_like(ctx: Context, tensor: SymbolicTensor) -> SymbolicTensor:
    operand = tensor.operand
    dtype, place = eager.PADDLE_DTYPES[operand.value.dtype], eager.place_of(operand.device)
    return _untaped(ctx, "full_like", tensor, 0, dtype, place)


def read(ctx: Context, tensor: Any) -> SymbolicTensor | None:
    if not has_slot(ctx, tensor):
        return None
    _, new, _ = ctx.autograd.slot(tensor)
    if type(new) is Choice and type(ctx.narrowed(new)) is Choice:
        raise Unsupported("gradient-varies", "whether there is a gradient depends on a tensor")
    old, new, mark = ctx.autograd.settled(tensor)
    if new is KEPT:
        if (original := ctx.autograd.original_gradient(tensor)) is None or old is KEPT:
            return original
        new, mark = ZEROED, CLEARED
    if new is ZEROED:
        new = _as_gradient(ctx, _zeros_like(ctx, tensor).operand.value, tensor)
        ctx.autograd.store(tensor, old, new, mark)
    return new


def take_uncertain(ctx: Context, tensor: Any) -> tuple[SymbolicTensor, SymbolicTensor] | None:
    """Removes a gradient that only some paths give. It is zeros on the others, as a flag tells."""
    if not has_slot(ctx, tensor):
        return None
    old, new, mark = ctx.autograd.slot(tensor)
    if type(new) is not Choice or len(new.options) != 2 or new.options[0] is not None:
        return None
    if type(grad := new.options[1]) is not SymbolicTensor:
        return None
    ctx.autograd.store(tensor, old, None, mark)
    flag, value = p.equal(new.index, 1), p.detach(tensors.operand_of(grad).value)
    return tensors.new_tensor(p.select(flag, value, p.zeros(value.type))), tensors.new_tensor(flag)


def clear(ctx: Context, tensor: Any, set_to_zero: bool) -> None:
    if not has_slot(ctx, tensor):
        return
    old, new, mark = ctx.autograd.settled(tensor)
    if new is None:
        return
    is_original = new is KEPT
    if not set_to_zero:
        ctx.autograd.store(tensor, FREED if is_original else old, None, mark)
        return
    held = ctx.autograd.original_gradients.get(tensor) if is_original else new
    if type(held) is SymbolicTensor:  # Whoever holds it sees zeros.
        _untaped(ctx, "Tensor.copy_", held, _zeros_like(ctx, held), True)
    ctx.autograd.store(tensor, *((ZEROED, KEPT, mark) if is_original else (old, ZEROED, CLEARED)))


def assign(ctx: Context, tensor: Any, source: Any) -> None:
    """`tensor.grad = source` copies the elements."""
    if source is None:
        clear(ctx, tensor, False)
        return
    is_dense = type(source) is SymbolicTensor and has_slot(ctx, tensor)
    if not is_dense or tensors.operand_of(source).value.type != tensor.operand.value.type:
        raise Unsupported("autograd-state", "`grad` is set on no leaf, or to what is unlike it")
    if (held := read(ctx, tensor)) is None:
        old, _, mark = ctx.autograd.settled(tensor)
        value = _untaped(ctx, "Tensor.clone", source).operand.value
        ctx.autograd.store(tensor, old, _as_gradient(ctx, value, tensor), mark)
    elif held is not source:
        _untaped(ctx, "Tensor.copy_", held, source, True)


def addend(ctx: Context, tensor: SymbolicTensor, is_sure: bool) -> tuple[Any, bool]:
    """The gradient that a backward pass builds on, and whether it adds to it. This may fork."""
    adds = ctx.autograd.accumulates(tensor)
    return read(ctx, tensor) if adds or not is_sure else None, adds


def receive(
    ctx: Context, tensor: SymbolicTensor, grad: Value, reached: Value | None, held: Any, adds: bool
) -> None:
    """A backward pass gives the leaf `grad`, if the flag `reached` is true or None."""
    old, new, _ = ctx.autograd.settled(tensor)
    if adds:
        term = tensors.new_tensor(Operand(grad, device=tensor.operand.device))
        _untaped(ctx, "add_", held, term)
        return
    new = _as_gradient(ctx, grad, tensor)
    if reached is not None and held is None:
        new = Choice(p.cast(reached, DType.INT64), (None, new))
    ctx.autograd.store(tensor, old, new, FILLED)
