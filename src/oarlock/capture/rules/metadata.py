"""What a tensor says about itself, apart from its elements."""

import operator
from typing import Any

from oarlock.capture.breaks import Unsupported
from oarlock.capture.rules.table import FOLLOW, add_rule, method, rule
from oarlock.capture.state import gradients, numbers, taping, tensors
from oarlock.capture.state.context import Context, tail
from oarlock.capture.state.values import SymbolicScalar, SymbolicTensor, TensorName
from oarlock.graph import Value, sizes
from oarlock.host import eager
from oarlock.host import tensors as host
from oarlock.host.names import HAS_MEMORY, PLACE_TEXT
from oarlock.host.optimizers import files_by_name


def as_shape(items: Any) -> Any:
    shape = host.Size()
    list.extend(shape, items)
    return shape


def shape_of(tensor: SymbolicTensor) -> Any:
    # A write never changes the shape, but a merge may: so a view has to be asked.
    return as_shape(map(numbers.integer, tensors.operand_of(tensor).value.shape))


def _of_input(ctx: Context, tensor: SymbolicTensor, name: str) -> Any:
    assert tensor.origin is not None
    origin = ctx.guards.attribute(tensor.origin, name)
    return ctx.inputs.lift(origin, getattr(ctx.inputs.real_tensors[tensor], name))


def stops_gradient(ctx: Context, tensor: SymbolicTensor) -> bool:
    if tensor.origin and tensor.storage not in ctx.effects.started_inputs:
        return _of_input(ctx, tensor, "stop_gradient")
    if _taped_if(tensor) is not None:
        raise Unsupported("autograd-state", "whether a tensor needs a gradient depends on the path")
    return tensors.operand_of(tensor).stop_gradient


def _taped_if(tensor: SymbolicTensor) -> Value | None:
    operand = tensors.operand_of(tensor)
    return None if operand.stop_gradient else operand.taped_if


def _is_known_by_name(ctx: Context, tensor: SymbolicTensor) -> bool:
    """Whether a tensor's name is guarded. That of most tensors differs from call to call."""
    if not tensor.origin:
        return False
    module = str(ctx.frames[-1].scope.globals.get("__name__"))
    return host.is_parameter(ctx.inputs.real_tensors[tensor]) or files_by_name(module)


def _strides(ctx: Context, tensor: Any, /) -> list[Any]:
    if type(tensor) is SymbolicTensor:
        operand = tensors.operand_of(tensor)
        shape = operand.value.shape
        if operand.strides is None and 0 not in shape:
            ctx.views.guard_contiguity(tensor)
            return [numbers.integer(sizes.product(shape[axis + 1 :])) for axis in range(len(shape))]
        if operand.strides and not sizes.symbols_in(tensor.storage.contents.value.shape):
            return list(operand.strides)
    raise Unsupported("unsupported-op", "the strides of a tensor are read, and are not known")


@rule(method(host.Tensor, "get_strides"), method(host.Tensor, "stride"))
def _stride(ctx: Context, tensor: Any, /, dim: Any = None) -> Any:
    strides = _strides(ctx, tensor)
    return strides if dim is None else tail(operator.getitem, strides, dim)


@rule(method(host.Tensor, "data_ptr"))
def _address(ctx: Context, tensor: Any, /) -> Any:
    """`data_ptr` of an input, which has its memory before the graph runs, and keeps it."""
    if type(tensor) is not SymbolicTensor or tensor.origin is None:
        return FOLLOW
    origin = ctx.guards.method_result(tensor.origin, "data_ptr")
    return ctx.inputs.lift(origin, ctx.inputs.real_tensors[tensor].data_ptr(), varies=True)


def read(ctx: Context, tensor: SymbolicTensor, name: str) -> Any:
    """A property that Paddle implements in C."""
    operand = tensor.operand
    if name == "shape":
        return shape_of(tensor)
    if name == "dtype":
        return eager.PADDLE_DTYPES[operand.value.dtype]
    if name == "place":
        return host.place_of_tensors(operand.device)
    if name == PLACE_TEXT:
        return str(host.place_of_tensors(operand.device))
    if name == "type":
        return host.DENSE
    if name == "stop_gradient":
        flag = _taped_if(tensor)
        return stops_gradient(ctx, tensor) if flag is None else numbers.late(~flag)
    if name == "name":
        return (
            _of_input(ctx, tensor, name) if _is_known_by_name(ctx, tensor) else TensorName(tensor)
        )
    if name in ("grad", "grad_"):
        if tensor.views and all(view.is_whole for view in tensor.views):
            raise Unsupported("autograd-state", "`grad` is read through a slice of everything")
        return gradients.read(ctx, tensor)
    if name == "process_mesh":
        return None
    if tensor.origin and name in (
        "persistable",
        "is_leaf",
        "strides",
        "offset",
        "layout",
        "__dict__",
    ):
        return attribute_dict(ctx, tensor) if name == "__dict__" else _of_input(ctx, tensor, name)
    if name == "persistable":
        return False
    if name == "strides":
        return _strides(ctx, tensor)
    if name == "data":
        return tensors.call_kernel(ctx, "Tensor.detach", tensor)
    if name == "is_leaf":
        if (is_leaf := stops_gradient(ctx, tensor) or taping.is_leaf(tensor)) is None:
            raise Unsupported("autograd-state", "whether a tensor is a leaf depends on the path")
        return is_leaf
    kind = "autograd-state" if "grad" in name else "unsupported-op"
    raise Unsupported(kind, f"`{name}` of a tensor is read")


def write(ctx: Context, tensor: SymbolicTensor, name: str, value: Any) -> None:
    if name == "grad":
        gradients.assign(ctx, tensor, value)
        return
    value = numbers.specialize(ctx, value)
    if name == "stop_gradient" and type(value) is bool:
        if value and not tensor.origin and not tensors.operand_of(tensor).stop_gradient:
            taping.stop_gradient(ctx, tensor)
            return
        if value == stops_gradient(ctx, tensor):
            return
        if not value:
            taping.start_gradient(ctx, tensor)
            return
    raise Unsupported("autograd-state", f"`{name}` of a tensor is set")


def attribute_dict(ctx: Context, tensor: SymbolicTensor) -> dict[str, Any] | None:
    if tensor.origin is None:
        return None
    table = vars(ctx.inputs.real_tensors[tensor])
    ctx.heap.adopt(table, ctx.guards.attribute(tensor.origin, "__dict__"))
    return table


def refuse_if_linked(a: SymbolicTensor, b: SymbolicTensor) -> None:
    if a.storage is not b.storage and a.storage.aliases & b.storage.aliases:
        raise Unsupported("aliased-write", "whether two tensors are one depends on the path")


def _add_query(name: str, answer: Any) -> None:
    def query(ctx: Context, tensor: Any, /) -> Any:
        if type(tensor) is not SymbolicTensor:
            raise Unsupported("unsupported-op", f"`{name}` is asked of a tensor that is not dense")
        return answer(tensors.operand_of(tensor)) if callable(answer) else answer

    add_rule(method(host.Tensor, name), query)


for _name in ("is_dist", "is_sparse", "is_sparse_coo", "is_sparse_csr", "is_selected_rows"):
    _add_query(_name, False)
_add_query("is_dense", True)
_add_query("element_size", lambda operand: operand.value.dtype.itemsize)
_add_query(HAS_MEMORY, lambda operand: operand.value.type.size != 0)


@rule(method(host.Tensor, "is_contiguous"))
def _is_contiguous(ctx: Context, tensor: Any, /) -> bool:
    if type(tensor) is not SymbolicTensor:
        reason = "`is_contiguous` is asked of a tensor that is not dense"
        raise Unsupported("unsupported-op", reason)
    ctx.views.guard_contiguity(tensor)
    return tensors.operand_of(tensor).strides is None


@rule(host.Tensor.size.fget)
def _size(ctx: Context, tensor: Any) -> Any:
    """An int that can also be called, as PyTorch's `size` is."""
    if type(tensor) is not SymbolicTensor:
        raise Unsupported("unsupported-op", "`size` is asked of a tensor that is not dense")
    shape, count = shape_of(tensor), sizes.product(tensors.operand_of(tensor).value.shape)
    if all(type(size) is int for size in shape):
        return host.ElementCount(shape)
    if isinstance(count, int):
        return count
    return SymbolicScalar(int, sizes.hint(count), size=count, shape=tuple(shape))


def call_size(count: SymbolicScalar, axis: Any = None) -> Any:
    shape = as_shape(count.shape)
    return shape if axis is None else count.shape[axis]
