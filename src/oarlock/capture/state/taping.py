"""Gives a tensor another place on the tape, as setting `stop_gradient` or a PyLayer does."""

from dataclasses import replace

from oarlock.capture.breaks import Unsupported
from oarlock.capture.state import sharing, tensors
from oarlock.capture.state.context import Context
from oarlock.capture.state.provenance import DETACHED
from oarlock.capture.state.values import Storage, SymbolicTensor
from oarlock.graph import Input, TensorType, Value
from oarlock.host import tape
from oarlock.ops import primitives as p
from oarlock.ops.autograd import leaf
from oarlock.ops.taping import before_writes
from oarlock.transforms.queries import is_control


def move(ctx: Context, tensor: SymbolicTensor, value: Value) -> None:
    """Retapes a tensor in a new storage, since others on its memory keep their places."""
    operand = replace(tensors.operand_of(tensor), value=value, stop_gradient=False, taped_if=None)
    links = ctx.aliases.link(tensor.storage)
    provenance = ctx.aliases.provenance.of_tensor(tensor, then=DETACHED)
    storage = Storage(operand, None, links, provenance, sharing.may_be_strided(tensor, operand))
    ctx.heap.touch(tensor)
    tensor.storage, tensor.views, tensor.is_cut = storage, (), False
    tensor.seen = tensor.operand = operand


def stop_gradient(ctx: Context, tensor: SymbolicTensor) -> None:
    """`tensor.stop_gradient = True`, of one that the trace has made."""
    ctx.aliases.refuse_shared_object(tensor)
    ctx.heap.touch(tensor).is_cut = True


def start_gradient(ctx: Context, tensor: SymbolicTensor) -> None:
    """`tensor.stop_gradient = False`."""
    ctx.aliases.refuse_shared_object(tensor)
    ctx.builder.location = ctx.user_location()
    if tensor.origin:
        _start_gradient_of_input(ctx, tensor)
        return
    if ctx.speculation_log.has("real-leaf", ctx.site()):
        reason = "this leaf is handed out after a write, a branch or a loop"
        raise Unsupported("autograd-state", reason)
    ctx.heap.touch(tensor).is_cut = False
    operand = tensors.operand_of(tensor)
    if operand.stop_gradient:
        move(ctx, tensor, value := leaf(operand.value))
        ctx.autograd.leaves.append(tensor)
        ctx.autograd.leaf_sites[value] = ctx.site()


def is_leaf(tensor: SymbolicTensor) -> bool | None:
    """Whether a taped tensor that the trace made is a leaf. None if that may depend on the path."""
    node = before_writes(tensors.operand_of(tensor).value).node
    if node is None or is_control(node) or node.op is p.list_item:
        return None
    return node.op is leaf


def _start_gradient_of_input(ctx: Context, tensor: SymbolicTensor) -> None:
    """Passes an input a second time, on the tape. Its flag is set once the graph has run."""
    storage, operand = tensor.storage, tensor.storage.contents
    assert storage.origin is not None
    if ctx.heap.is_forked or storage in ctx.effects.written_inputs:
        reason = f"`stop_gradient` of `{storage.origin.path}` is set on some paths, or late"
        raise Unsupported("autograd-state", reason)
    value = operand.value
    if ctx.request.sizes_are_free:  # A saved program has no tape around it.
        value = leaf(value)
    else:
        passed = Input(None, ctx.inputs.may_record_gradients(), operand.device)
        code = f"{ctx.guards.constant(tape.on_tape)}({storage.origin.code})"
        origin = storage.origin._replace(code=code)
        value = ctx.inputs.add(origin, TensorType(value.dtype, value.shape), passed)
    storage.contents = replace(operand, value=value, stop_gradient=False)
    ctx.effects.started_inputs.append(storage)
