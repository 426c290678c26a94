"""Where elements cross between tensors and Python: `item`, truth, `tolist` and `to_tensor`."""

import math
from typing import Any

import numpy as np
import paddle

from oarlock.capture.breaks import Unsupported, will_raise
from oarlock.capture.rules.folding import Reader, fold
from oarlock.capture.rules.table import FOLLOW, is_called_by, method, rule
from oarlock.capture.state import growing, kinds, lists, numbers, tensors
from oarlock.capture.state.context import Context
from oarlock.capture.state.lifting import lift
from oarlock.capture.state.values import Spread, SymbolicTensor, Varying
from oarlock.graph import Condition, DType, Polynomial, Value, sizes
from oarlock.host import eager
from oarlock.host import tensors as host
from oarlock.ops import primitives as p
from oarlock.ops.contents import known_elements, known_flag
from oarlock.ops.operands import Operand
from oarlock.ops.primitives.elementwise import COMPUTABLE

_LONGEST_LIST = 256


def _readable(ctx: Context, tensor: Any) -> Value:
    """The tensor's value, off the tape, in a dtype that primitives compute with."""
    if type(tensor) is not SymbolicTensor or tensor.operand.value.dtype.is_complex:
        raise Unsupported("tensor-to-python", "Python reads a tensor that is complex or not dense")
    ctx.builder.location = ctx.user_location()
    dtype = tensor.operand.value.dtype
    if dtype not in COMPUTABLE:
        wider = DType.FLOAT32 if dtype.is_float else DType.INT64
        tensor = tensors.call_kernel(ctx, "cast", tensor, eager.PADDLE_DTYPES[wider])
    operand = tensors.operand_of(tensor)
    return operand.value if operand.stop_gradient else p.detach(operand.value)


def _only_element(ctx: Context, tensor: Any) -> Value:
    value = _readable(ctx, tensor)
    if not ctx.builder.holds(sizes.equal(sizes.product(value.shape), 1)):
        raise will_raise("a tensor that has not exactly one element is used as a number")
    return p.reshape(value, ())


def _number(value: Value) -> Any:
    if value.dtype is DType.BOOL and isinstance(test := known_flag(value), Condition):
        return Varying(bool, test.evaluate(), condition=test, prefers_branch=True)
    if (known := known_elements(value)) is None:
        return numbers.late(value)
    return numbers.integer(known[0]) if type(known[0]) is Polynomial else known[0]


def _is_complex_input(ctx: Context, tensor: Any) -> bool:
    if type(tensor) is not SymbolicTensor or not tensor.origin or ctx.request.sizes_are_free:
        return False
    value = tensor.operand.value
    is_unchanged = tensor.storage not in ctx.written_inputs and not ctx.heap.is_forked
    return is_unchanged and value.dtype.is_complex and all(size == 1 for size in value.shape)


@rule(host.Tensor.item)
def item(ctx: Context, tensor: Any, /, *index: Any) -> Any:
    if not index and _is_complex_input(ctx, tensor):  # No graph has such a number, but guards do.
        origin = ctx.guards.method_result(tensor.origin, "item")
        return lift(ctx, origin, tensors.real_tensor(ctx, tensor).item(), varies=True)
    if not index:
        return _number(_only_element(ctx, tensor))
    value = _readable(ctx, tensor)
    value = p.reshape(value, [sizes.product(value.shape)]) if len(index) == 1 else value
    if len(index) != value.rank or any(kinds.type_of(i) is not int for i in index):
        raise will_raise("`item` is given the wrong indices")
    if all(type(i) is int for i in index):
        pairs = zip(index, value.shape, strict=True)
        if not all(i >= 0 and ctx.builder.holds(sizes.at_least(n, i + 1)) for i, n in pairs):
            raise will_raise("`item` is given an index out of range")
        return _number(
            p.reshape(p.strided_slice(value, index, [1] * len(index), [1] * len(index)), ())
        )
    return _number(p.gather(value, [numbers.as_value(ctx, i) for i in index]))


@rule(host.Tensor.__bool__, host.Tensor.__nonzero__)
def _truth(ctx: Context, tensor: Any) -> Any:
    """In Paddle a number is true only above zero."""
    key = type(tensor) is SymbolicTensor and ("truth", tensors.operand_of(tensor).value)
    if (known := ctx.facts.get(key)) is None:
        value = _only_element(ctx, tensor)
        known = _number(value if value.dtype == DType.BOOL else value > 0)
        ctx.facts[key] = known  # So that a second test of the tensor finds the path's answer.
    return known


def _refuse_axes(tensor: Any) -> None:
    """Paddle converts through NumPy, which from version 2.4 takes only an array without axes."""
    is_strict = np.lib.NumpyVersion(np.__version__) >= "2.4.0"
    if is_strict and type(tensor) is SymbolicTensor and tensor.operand.value.rank:
        raise will_raise("a tensor with axes is converted to a number")


@rule(host.Tensor.__int__, host.Tensor.__index__)
def as_int(ctx: Context, tensor: Any) -> Any:
    _refuse_axes(tensor)
    number = item(ctx, tensor)
    if type(number) is not Varying:
        return fold(ctx, int, (number,), {})
    if number.kind is float:
        return numbers.truncate(ctx, number)
    return numbers.integer(numbers.size_of(ctx, number))


@rule(host.Tensor.__float__)
def as_float(ctx: Context, tensor: Any) -> Any:
    _refuse_axes(tensor)
    return _number(p.cast(_only_element(ctx, tensor), DType.FLOAT64))


@rule(paddle.tolist, host.Tensor.tolist)
def _to_list(ctx: Context, x: Any) -> Any:
    value = _readable(ctx, x)
    shape = [size for size in value.shape if isinstance(size, int)]
    if len(shape) != value.rank or math.prod(shape) > _LONGEST_LIST:
        raise Unsupported("tensor-to-python", "`tolist` reads many elements, or an unknown number")
    flat = p.reshape(value, [math.prod(shape)])
    found = np.empty(math.prod(shape), object)
    for i in range(len(found)):
        found[i] = _number(p.reshape(p.strided_slice(flat, [i], [1], [1]), ()))
    return found.reshape(shape).tolist()


@rule(method(host.Tensor, "numpy"))
def _to_array(ctx: Context, tensor: Any, /, *_: Any) -> Any:
    """Two of Paddle's functions make an array of a tensor of sizes only to list its elements."""
    only_lists = is_called_by(ctx, "_interpolate_wrapper", "slice")
    is_vector = type(tensor) is SymbolicTensor and tensor.operand.value.rank == 1
    return _to_list(ctx, tensor) if only_lists and is_vector else FOLLOW


def _nest(ctx: Context, data: Any, leaves: list[Any]) -> Any:
    """An example of the data with real leaves. The symbolic ones are added to `leaves`."""
    data = ctx.resolve(data)
    if issubclass(type(data), list | tuple):
        items = lists.contents(ctx, data) if issubclass(type(data), list) else data
        return [_nest(ctx, item, leaves) for item in items]
    leaves.append(data)
    if type(data) is SymbolicTensor:
        value = tensors.operand_of(data).value
        if value.dtype in COMPUTABLE and all(isinstance(size, int) for size in value.shape):
            return eager.filled(value.shape, 0, value.dtype)  # type: ignore[arg-type]
    elif kind := numbers.kind_of(data):
        return kind(0)
    raise Unsupported("tensor-to-python", "`to_tensor` is given a mixture that is not traced")


def _needs_graph(ctx: Context, data: Any) -> bool:
    for value in ctx.heap.reachable([data]):
        is_size = type(value) is Varying and any(s.low > 0 for s in numbers.symbols_of(value))
        if is_size or type(value) is SymbolicTensor:
            return True
        if type(value) is Varying and not numbers.is_early(ctx, value):
            return True
    return False


@rule(host.to_tensor_eagerly)
def _to_tensor(
    ctx: Context, data: Any, dtype: Any = None, place: Any = None, stop_gradient: Any = True
) -> Any:
    if type(data) is SymbolicTensor:
        return FOLLOW
    ctx.builder.location = ctx.user_location()
    fold(ctx, paddle.get_default_dtype, (), {}, query=True)
    options = dtype, place, stop_gradient = Reader(ctx, paddle.to_tensor).real(
        (dtype, place, stop_gradient)
    )
    is_on_cpu = place is None or "cpu" in str(place).lower()
    if is_on_cpu and stop_gradient and lists.is_growing(ctx, data):
        return _from_growing(ctx, data, options)
    if is_on_cpu and stop_gradient and _needs_graph(ctx, data):
        return _from_leaves(ctx, data, options)
    reader = Reader(ctx, paddle.to_tensor)
    real = reader.real(data)
    if is_on_cpu and stop_gradient and not (reader.has_varying or reader.has_outside):
        made = _example(real, options)
        if host.graph_dtype(made) in COMPUTABLE:
            return tensors.new_tensor(p.constant(made.numpy()))
    if ctx.heap.is_forked and not stop_gradient:
        raise Unsupported("autograd-state", "a tensor that needs a gradient is made in a branch")
    made = fold(ctx, host.to_tensor_eagerly, (data, *options), {}, query=True)
    # In a loop of the graph every trip must get a tensor of its own.
    return tensors.call_kernel(ctx, "Tensor.clone", made) if ctx.heap.is_forked else made


@rule(np.array)
def _index_array(ctx: Context, /, *args: Any, **kwargs: Any) -> Any:
    """A list in a subscript becomes an array. If its items vary, a tensor does as well."""
    if is_called_by(ctx, "pre_deal_index") and (
        lists.is_growing(ctx, args[0]) or _needs_graph(ctx, args[0])
    ):
        return _to_tensor(ctx, args[0], None, eager.place_of("cpu"))
    # The beam search makes an array of its flag only to take the item.
    return args[0] if is_called_by(ctx, "_dynamic_decode_imperative") else FOLLOW


def _example(data: Any, options: tuple[Any, ...]) -> Any:
    try:
        return host.to_tensor_eagerly(data, *options)
    except Exception:
        raise will_raise("`to_tensor` refuses its data") from None


def _cast(ctx: Context, value: Value, example: Any) -> SymbolicTensor:
    dtype = host.graph_dtype(example)
    if dtype in COMPUTABLE:
        return tensors.new_tensor(p.cast(value, dtype))
    return tensors.call_kernel(ctx, "cast", tensors.new_tensor(value), example.dtype)


def _from_leaves(ctx: Context, data: Any, options: tuple[Any, ...]) -> SymbolicTensor:
    leaves: list[Any] = []
    example = _example(_nest(ctx, data, leaves), options)
    values = [
        _readable(ctx, leaf) if type(leaf) is SymbolicTensor else numbers.as_value(ctx, leaf)
        for leaf in leaves
    ]
    common = DType(np.result_type(*(value.dtype.value for value in values)).name)
    rows = [p.reshape(p.cast(value, common), [value.type.size]) for value in values]  # type: ignore[union-attr]
    return _cast(ctx, p.reshape(p.concat(rows, 0), example.shape), example)


def _from_growing(ctx: Context, data: Any, options: tuple[Any, ...]) -> SymbolicTensor:
    packed = growing.pack(ctx, list(lists.contents(ctx, data, growing=True)))
    if packed.columns:
        raise Unsupported("varying-value", "`to_tensor` is given a growing list of tuples")
    if packed.kind not in numbers.DTYPES:
        example = eager.filled((), 0, packed.items.dtype)
    else:
        example = packed.kind(0)
    joined = p.detach(p.list_join(packed.items, 0, True))
    return _cast(ctx, joined, _example([example], options))


def free_axis(ctx: Context, tensor: Any = None, axis: Any = 0, *_: Any) -> int | None:
    """The axis, counted from the front, if the tensor's size on it is symbolic."""
    if type(tensor) is not SymbolicTensor or type(axis) is not int:
        return None
    shape = tensors.operand_of(tensor).value.shape
    is_free = -len(shape) <= axis < len(shape) and isinstance(shape[axis], Polynomial)
    return axis % len(shape) if is_free else None


def join_growing(ctx: Context, stack: bool, items: Any, axis: Any = 0) -> Any:
    """`stack` or `concat` of a list whose length only the graph knows."""
    packed: Spread = growing.pack(ctx, list(lists.contents(ctx, items, growing=True)))
    axis, rank = numbers.specialize(ctx, axis), packed.items.rank + stack
    if packed.kind is not host.Tensor or type(axis) is not int or not -rank <= axis < rank:
        raise will_raise("a list cannot be joined along this axis")
    ctx.builder.location = ctx.user_location()
    ctx.work += 1
    value = p.list_join(packed.items, axis % rank, stack)
    is_taped = not packed.stop_gradient and tensors.is_grad_enabled(ctx)
    value = value if is_taped or packed.stop_gradient else p.detach(value)
    return tensors.new_tensor(Operand(value, None, not is_taped, packed.device))


@rule(method(host.Tensor, "_copy_to"))
def _copy_to(ctx: Context, tensor: Any, place: Any, blocking: Any) -> Any:
    is_symbolic = type(tensor) is SymbolicTensor and type(place) in host.PLACE_TYPES
    if not is_symbolic or str(place) != str(host.place_of_tensors(tensor.operand.device)):
        raise Unsupported("unsupported-op", "a tensor is copied to another device")
    copy = tensors.call_kernel(
        ctx, "Tensor.clone", tensors.call_kernel(ctx, "Tensor.detach", tensor)
    )
    return copy
