"""The call of one of Paddle's kernels, which is a node unless its arguments ask for more."""

from typing import Any

from oarlock.capture.breaks import Unsupported, will_raise
from oarlock.capture.interpreter.frames import Frame
from oarlock.capture.interpreter.instructions import copy
from oarlock.capture.polyfills import tensors as tensor_polyfills
from oarlock.capture.rules.table import rule
from oarlock.capture.state import dynamic_lists, lists, numbers, tensors
from oarlock.capture.state.context import Context, TailCall
from oarlock.capture.state.values import DynamicList, SymbolicTensor
from oarlock.graph import Polynomial
from oarlock.host import tensors as host
from oarlock.host.kernels import PaddleOp
from oarlock.ops import primitives as p
from oarlock.ops.formulas import op_def
from oarlock.ops.operands import Operand
from oarlock.transforms.failures import mark_as_tried


def call(ctx: Context, kernel: PaddleOp, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if kernel.name in ("stack", "concat") and args and lists.is_growing(ctx, args[0]):
        return _join_growing(ctx, kernel.name == "stack", *args)
    if kernel.name == "unbind" and (axis := _free_axis(*args)) is not None:
        return TailCall(tensor_polyfills.unbind, (args[0], axis), {})
    if ctx.request.checks_indices and (check := op_def(kernel.name).check):
        return TailCall(checked_call, (check, function, *args), kwargs)
    nodes = ctx.builder.block.nodes
    start = len(nodes)
    result = tensors.call_kernel(ctx, kernel, *args, **kwargs)
    if ctx.request.sizes_are_free and any(map(_is_in_try, ctx.frames)):
        for node in nodes[start:]:
            mark_as_tried(node)
    return result


def _is_in_try(frame: Frame) -> bool:
    """Whether the frame is in a user's `try`. The handler of a `with` starts with `__exit__`."""
    instructions = frame.routine.instructions
    handler = None if frame.routine.is_library else frame.handler
    while handler is not None:
        first = instructions[handler.target]
        if first.op == "enter_handler" and instructions[handler.target + 1][:2] != copy(4):
            return True
        handler = first.handler
    return False


def checked_call(check: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    check(*args, **kwargs)
    return function(*args, **kwargs)


@rule(checked_call)
def _check_for_real(ctx: Context, /, *args: Any, **kwargs: Any) -> Any:
    raise Unsupported("graph-failed", "an index may be out of range")


def _free_axis(tensor: Any = None, axis: Any = 0, *_: Any) -> int | None:
    """The axis, counted from the front, if the tensor's size on it is symbolic."""
    if type(tensor) is not SymbolicTensor or type(axis) is not int:
        return None
    shape = tensors.operand_of(tensor).value.shape
    is_free = -len(shape) <= axis < len(shape) and isinstance(shape[axis], Polynomial)
    return axis % len(shape) if is_free else None


def _join_growing(ctx: Context, stack: bool, items: Any, axis: Any = 0) -> Any:
    """`stack` or `concat` of a list whose length only the graph knows."""
    packed: DynamicList = dynamic_lists.pack(ctx, list(lists.contents(ctx, items, growing=True)))
    axis, rank = numbers.specialize(ctx, axis), packed.items.rank + stack
    if packed.kind is not host.Tensor or type(axis) is not int or not -rank <= axis < rank:
        raise will_raise("a list cannot be joined along this axis")
    ctx.builder.location = ctx.user_location()
    ctx.work += 1
    value = p.list_join(packed.items, axis % rank, stack)
    is_taped = not packed.stop_gradient and tensors.is_grad_enabled(ctx)
    value = value if is_taped or packed.stop_gradient else p.detach(value)
    return tensors.new_tensor(Operand(value, None, not is_taped, packed.device))
