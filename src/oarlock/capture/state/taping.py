"""Gives a tensor another place on the tape, as setting `stop_gradient` or a PyLayer does."""

from dataclasses import replace

from oarlock.capture.breaks import Unsupported
from oarlock.capture.state import aliasing, tensors
from oarlock.capture.state.context import Context
from oarlock.capture.state.lifting import may_record_gradients
from oarlock.capture.state.values import Storage, SymbolicTensor
from oarlock.graph import Input, TensorType, Value
from oarlock.host import tape
from oarlock.ops.autograd import leaf


def move(ctx: Context, tensor: SymbolicTensor, value: Value) -> None:
    """Other tensors on its memory keep their places, so it gets a storage of its own."""
    operand = replace(tensors.operand_of(tensor), value=value, stop_gradient=False)
    links = aliasing.link(ctx, tensor.storage)
    ctx.heap.touch(tensor)
    tensor.storage, tensor.views, tensor.is_cut = Storage(operand, links=links), (), False
    tensor.seen = tensor.operand = operand


def stop_gradient(ctx: Context, tensor: SymbolicTensor) -> None:
    """`tensor.stop_gradient = True`, of one that the trace has made."""
    aliasing.refuse_shared_object(ctx, tensor)
    ctx.heap.touch(tensor).is_cut = True


def start_gradient(ctx: Context, tensor: SymbolicTensor) -> None:
    """`tensor.stop_gradient = False`."""
    aliasing.refuse_shared_object(ctx, tensor)
    ctx.builder.location = ctx.user_location()
    if tensor.origin:
        _start_gradient_of_input(ctx, tensor)
        return
    ctx.heap.touch(tensor).is_cut = False
    operand = tensors.operand_of(tensor)
    if operand.stop_gradient:
        move(ctx, tensor, leaf(operand.value))
        ctx.leaves.append(tensor)


def _start_gradient_of_input(ctx: Context, tensor: SymbolicTensor) -> None:
    """The tensor is passed a second time, on the tape. Its flag is set once the graph has run."""
    storage, operand = tensor.storage, tensor.storage.contents
    assert storage.origin is not None
    if ctx.heap.is_forked or storage in ctx.written_inputs:
        reason = f"`stop_gradient` of `{storage.origin.path}` is set on some paths, or late"
        raise Unsupported("autograd-state", reason)
    value = operand.value
    if ctx.request.sizes_are_free:  # A saved program has no tape around it.
        value = leaf(value)
    else:
        passed = Input(None, may_record_gradients(ctx), operand.device)
        value = ctx.graph.add_input(
            TensorType(value.dtype, value.shape), passed, storage.origin.path
        )
        ctx.input_codes.append(f"{ctx.guards.constant(tape.on_tape)}({storage.origin.code})")
    storage.contents = replace(operand, value=value, stop_gradient=False)
    ctx.started_inputs.append(storage)
