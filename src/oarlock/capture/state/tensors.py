"""Kernel calls on symbolic tensors, which functionalize views and in-place writes."""

import operator
from collections.abc import Iterable
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from oarlock.capture.breaks import GuessRefused, Unsupported, will_raise
from oarlock.capture.state import kinds, lists, numbers
from oarlock.capture.state.autograd import MEMBERS
from oarlock.capture.state.context import Context
from oarlock.capture.state.effects import UNCHANGED
from oarlock.capture.state.provenance import Reader, is_plain_slice
from oarlock.capture.state.values import Storage, SymbolicScalar, SymbolicTensor
from oarlock.graph import DType, Node, Polynomial, Value, sizes
from oarlock.host import tensors as host
from oarlock.host.collectives import Collective
from oarlock.host.kernels import GETITEM, SETITEM, PaddleOp, kernel_named
from oarlock.ops import primitives as p
from oarlock.ops.calls import call, call_of, leaves, map_nest, set_ordered
from oarlock.ops.formulas import op_def
from oarlock.ops.inference.recording import record
from oarlock.ops.operands import (
    KernelRaises,
    Operand,
    Recording,
    Result,
    Scalar,
    Unrecordable,
    ViewCall,
)
from oarlock.ops.registry import expand
from oarlock.ops.taping import on_tape_of
from oarlock.ops.write_back import write_through


def new_tensor(value: Value | Operand) -> SymbolicTensor:
    return SymbolicTensor(
        host.Tensor, Storage(value if isinstance(value, Operand) else Operand(value))
    )


def is_grad_enabled(ctx: Context) -> bool:
    mode = ctx.resolve(ctx.effects.modes["grad"])
    return ctx.inputs.grad_at_entry() if mode == UNCHANGED else mode == "on"


def _apply_view(view: ViewCall, base: Operand, is_taped: bool) -> Operand:
    if view.is_whole:
        return base
    args, kwargs = map_nest(
        lambda leaf: base if leaf is view.base else leaf, (view.args, view.kwargs)
    )
    results = leaves(record(view.op, args, kwargs, is_taped).result)
    operand = [leaf for leaf in results if type(leaf) is Result][view.position].operand
    return replace(operand, taped_if=base.taped_if)


def operand_of(tensor: SymbolicTensor, read: Reader = getattr) -> Operand:
    """What the tensor holds now. `read` gives the fields of objects, on the path that is meant."""
    operand, views = read(read(tensor, "storage"), "contents"), read(tensor, "views")
    if views and operand is read(tensor, "seen"):
        operand = read(tensor, "operand")
    else:
        for view in views:
            operand = _apply_view(view, operand, not tensor.operand.stop_gradient)
    if read(tensor, "is_cut") and not operand.stop_gradient:
        operand = replace(operand, value=p.detach(operand.value), stop_gradient=True)
    return operand


class _Arguments:
    """The arguments of a kernel in the form that `record` takes."""

    def __init__(self, ctx: Context, kernel: PaddleOp, fix_ints: bool) -> None:
        self.ctx, self.kernel, self.fix_ints = ctx, kernel, fix_ints
        self.tensors: dict[Operand, SymbolicTensor] = {}
        self._operands: dict[int, Operand] = {}
        self.has_outside_ints = False
        self.has_late_ints = False
        self.may_retry = False

    def convert(self, value: Any) -> Any:
        ctx = self.ctx
        value = ctx.resolve(value)
        cls = type(value)
        if cls is SymbolicTensor:
            if id(value) not in self._operands:  # A copy: two tensors may hold the same operand.
                operand = self._operands[id(value)] = replace(operand_of(value))
                self.tensors[operand] = value
            return self._operands[id(value)]
        if cls is SymbolicScalar:
            return self._number(value)
        if cls is host.ElementCount:
            return int(value)
        if cls is slice:
            return slice(*map(self.convert, kinds.parts_of(value) or ()))
        if issubclass(cls, tuple):
            return tuple(map(self.convert, tuple.__iter__(value)))
        if issubclass(cls, list):
            return [self.convert(item) for item in list.__iter__(lists.contents(ctx, value))]
        if cls is np.ndarray and not value.dtype.hasobject:
            return ctx.inputs.fixed_array(value)
        if kinds.is_constant(value) or (cls is host.Tensor and host.is_placeholder(value)):
            return value
        what = f"`{self.kernel.name}` is given a {cls.__name__}"
        raise Unsupported(
            "unsupported-op", what + " that is not dense" * issubclass(cls, host.Tensor)
        )

    def _number(self, number: SymbolicScalar) -> Any:
        ctx = self.ctx
        number = numbers.as_builtin(ctx, number)
        is_early = numbers.is_early(ctx, number)
        if number.kind not in (int, float) or (is_early and self.fix_ints):
            return numbers.specialize(ctx, number)
        self.may_retry |= is_early
        if number.kind is float:
            return Scalar(numbers.as_value(ctx, number), number.hint)
        from_data = numbers.symbols_of(number) - set(ctx.graph.body.binds)
        self.has_late_ints |= not is_early and any(s.low <= 0 for s in from_data)
        self.has_outside_ints |= is_early and any(s.low < 0 for s in numbers.symbols_of(number))
        return numbers.graph_size(ctx, number)

    def index(self, item: Any) -> Any:
        """Converts an index. Its int may have either sign, which a size may not leave open."""
        if type(item) is not Polynomial:
            return item
        if sizes.at_least(item, 0).decided() is not None and not self.fix_ints:
            self.may_retry = True
            return item
        return Scalar(p.size_value(item), 0)  # A hint that is in range, as its own may not be.


def call_kernel(ctx: Context, kernel: PaddleOp | str, /, *args: Any, **kwargs: Any) -> Any:
    kernel = kernel_named(kernel) if isinstance(kernel, str) else kernel
    if kernel.name in _RESHAPING and args and type(args[0]) is SymbolicTensor:
        return _reshape_in_place(ctx, kernel, *args, **kwargs)
    if args and (kernel.name == SETITEM or kernel.name.startswith("Tensor.__")):
        args = (*args[:-1], _as_operand(ctx, kernel, args[0], args[-1]))
    ctx.builder.location = ctx.user_location()
    grad_enabled = type(kernel) is not Collective and is_grad_enabled(ctx)
    nodes = ctx.builder.block.nodes
    for fix_ints in (False, True):
        arguments = _Arguments(ctx, kernel, fix_ints)
        real_args = arguments.convert(args)
        if kernel.name in (GETITEM, SETITEM) and type(real_args[1]) is tuple:
            real_args = (real_args[0], tuple(map(arguments.index, real_args[1])), *real_args[2:])
        real_kwargs = {name: arguments.convert(value) for name, value in kwargs.items()}
        start = len(nodes)
        try:
            recording = record(kernel, real_args, real_kwargs, grad_enabled)
        except Unrecordable as refusal:
            if arguments.may_retry and not fix_ints:
                continue
            raise _as_break(arguments, refusal) from None
        # An int that says how to compute, such as an axis, is better guarded than left unknown.
        if not (arguments.has_outside_ints and any(node.binds for node in nodes[start:])):
            break
        del nodes[start:]
    if arguments.has_late_ints:
        _keep_checked(nodes[start:])
    if grad_enabled:
        recording = _with_taped_flags(recording, arguments.tensors)
    try:
        _apply_writes(arguments, recording, grad_enabled)
    except Unsupported:
        del nodes[start:]
        raise
    ctx.work += 1
    result = _results(recording, arguments, real_args, real_kwargs)
    if op_def(kernel.name).copies_if_needed:
        view = ViewCall(kernel, real_args, real_kwargs, real_args[0], 0)
        return _view_or_copy(ctx, arguments.tensors[view.base], view, result)
    return result


def _view_or_copy(
    ctx: Context, base: SymbolicTensor, call: ViewCall, result: SymbolicTensor
) -> SymbolicTensor:
    """The result of a kernel that gives either, as the strides allow."""
    result = ctx.views.after_call(base, call, result, operand_of(result))
    if call.op.name != "Tensor.contiguous" or result is base:
        return result
    # Eager moves the tensor itself to the copy.
    visible = {x for x in ctx.reachable() if type(x) is SymbolicTensor}
    twins = [x for x in ctx.aliases.identities(base) - {base} if x.origin or x in visible]
    if call.base.strides is not None or any(x.operand.strides is not None for x in twins):
        ctx.aliases.refuse_shared_object(base)
    if not base.origin and base not in visible:
        return result
    contents = replace(on_tape_of(call.base, result.operand), strides=None)
    if base.origin:
        ctx.effects.move_input(base.storage, visible - {base})
        base.storage.contents = contents
    else:
        result.storage.contents = result.seen = result.operand = contents
        ctx.heap.touch(base).become(result)
    return base


def _as_operand(ctx: Context, kernel: PaddleOp, tensor: Any, other: Any) -> Any:
    """Fixes a NumPy scalar that varies, where Paddle would not take it for a Python number.

    An operator casts it to the tensor's dtype, which a Python number may promote instead.
    """
    is_numpy = type(other) is SymbolicScalar and issubclass(other.kind, np.generic)
    if not is_numpy or issubclass(other.kind, float) or type(tensor) is not SymbolicTensor:
        return other
    dtype = tensor.operand.value.dtype
    promotes = not dtype.is_float if issubclass(other.kind, np.floating) else dtype is DType.BOOL
    return numbers.specialize(ctx, other) if promotes or kernel.name == SETITEM else other


def _as_break(arguments: _Arguments, refusal: Unrecordable) -> Unsupported:
    ctx, name = arguments.ctx, "raises" if isinstance(refusal, KernelRaises) else "unsupported-op"
    shaping = sizes.symbols_in([operand.value.shape for operand in arguments.tensors])
    is_from_data = not shaping <= {*ctx.graph.body.binds}
    if is_from_data or (shaping and ctx.request.sizes_are_free):
        return GuessRefused(name, str(refusal), is_from_data)
    return Unsupported(name, str(refusal))


def _keep_checked(nodes: list[Node]) -> None:
    """Keeps host calls alive: a type may fit only the hints, and is checked only by a run."""
    for node in nodes:
        if node.op is call and expand(call_of(node), node.inputs) is None:
            set_ordered(node)


_RESHAPING = {"reshape_", "squeeze_", "unsqueeze_", "flatten_", "transpose_", "cast_"}


def _reshape_in_place(
    ctx: Context, kernel: PaddleOp, tensor: SymbolicTensor, /, *args: Any, **kwargs: Any
) -> Any:
    """`reshape_` and the like, which write no element but rebind the object to a view or a copy."""
    # No other path can see a tensor that this path's own block has made.
    is_shared = ctx.heap.is_forked and tensor.first_value.node not in ctx.builder.block.nodes
    if tensor.origin or is_shared:
        reason = f"`{kernel.name}` changes the shape or dtype of a tensor"
        raise Unsupported("aliased-write", reason)
    ctx.aliases.refuse_shared_object(tensor)
    result = call_kernel(ctx, kernel.name[:-1], tensor, *args, **kwargs)
    ctx.heap.touch(tensor).become(result)
    return tensor


def _results(recording: Recording, arguments: _Arguments, args: Any, kwargs: Any) -> Any:
    count = 0

    def tensor(leaf: Any) -> Any:
        nonlocal count
        if type(leaf) is not Result:
            return numbers.integer(leaf) if type(leaf) is Polynomial else leaf
        count += 1
        if leaf.same_as is not None:
            return arguments.tensors[leaf.same_as]
        if leaf.view_of is None:
            return new_tensor(leaf.operand)
        base = arguments.tensors[leaf.view_of]
        view = ViewCall(arguments.kernel, args, kwargs, leaf.view_of, count - 1)
        return _new_view(arguments.ctx, base, view, leaf.operand)

    return map_nest(tensor, recording.result)


def _new_view(
    ctx: Context, base: SymbolicTensor, view: ViewCall, operand: Operand
) -> SymbolicTensor:
    if is_plain_slice(view) and operand.value.shape == view.base.value.shape:
        view, operand = replace(view, is_whole=True), view.base
    ctx.aliases.provenance.add_view(view)
    tensor = SymbolicTensor(host.Tensor, base.storage, (*base.views, view), operand)
    if view.is_whole:  # A change to the flags or the shape of either shows in the other.
        tensor.is_cut = base.is_cut
        aliases = ctx.aliases
        aliases.merged_from[tensor] = aliases.merged_from[base] = aliases.identities(base)
    return tensor


def taped_flag(operand: Operand) -> Value:
    """A flag for whether the operand is on the tape, on the path taken."""
    if operand.stop_gradient or operand.taped_if is None:
        return p.constant(not operand.stop_gradient, DType.BOOL)
    return operand.taped_if


def _with_taped_flags(recording: Recording, operands: Iterable[Operand]) -> Recording:
    """Propagates `taped_if`: a result is taped on the paths where one of its operands is."""
    flags: list[Any] = [x.taped_if for x in operands if not x.stop_gradient]
    if all(flag is None for flag in flags):
        return recording
    is_sure = any(flag is None for flag in flags)
    flag = None if is_sure else reduce(operator.or_, dict.fromkeys(flags))

    def flagged(leaf: Any) -> Any:
        is_result = type(leaf) is Result
        return replace(leaf, operand=replace(leaf.operand, taped_if=flag)) if is_result else leaf

    writes = {old: replace(new, taped_if=flag) for old, new in recording.writes.items()}
    return Recording(map_nest(flagged, recording.result), writes)


def _apply_writes(arguments: _Arguments, recording: Recording, grad_enabled: bool) -> None:
    """Applies all the in-place writes of a call, or none."""
    ctx = arguments.ctx
    for old, new in recording.writes.items():
        is_taped = grad_enabled and not (old.stop_gradient and new.stop_gradient)
        tensor = arguments.tensors[old]
        ctx.effects.check_write(tensor.storage, is_taped)
        ctx.aliases.refuse_shared_memory(tensor.storage)
        if (
            is_taped
            and tensor in ctx.aliases.merged_from
            and not all(x.is_whole for x in tensor.views)
        ):
            ctx.aliases.refuse_shared_object(tensor)
        if is_taped and ctx.autograd.leaf_sites and ctx.autograd.is_leaf_lost(old, new):
            raise will_raise("a leaf that needs a gradient is written in place")
    for old, new in recording.writes.items():
        _write(ctx, arguments.tensors[old], new)
        if op_def(arguments.kernel.name).is_versioned:
            ctx.effects.versioned_inputs.add(arguments.tensors[old].storage)


def _write(ctx: Context, tensor: SymbolicTensor, new: Operand) -> None:
    storage = tensor.storage
    ctx.autograd.before_write(storage, MEMBERS)
    ctx.views.before_write(tensor)
    bases = [storage.contents]
    for view in tensor.views[:-1]:
        bases.append(_apply_view(view, bases[-1], False))
    contents = new
    for view, base in zip(reversed(tensor.views), reversed(bases), strict=False):
        contents = write_through(view, base, contents)
    ctx.effects.write(storage, contents)
    ctx.heap.touch(tensor)
    tensor.seen, tensor.operand = contents, new
    tensor.is_cut = tensor.is_cut and new.stop_gradient
