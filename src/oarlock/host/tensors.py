"""What capture needs to know of tensors and of Paddle's global state."""

from collections.abc import Iterable, Sequence
from functools import cache
from operator import itemgetter
from typing import Any

import paddle
from paddle.base import core, framework
from paddle.base.dygraph import math_op_patch
from paddle.base.dygraph.tracer import Tracer
from paddle.base.layer_helper_base import LayerHelperBase
from paddle.tensor import creation

from oarlock.graph import DType
from oarlock.host import eager

Tensor: Any = paddle.Tensor
Size: Any = paddle.Size
Scope = core._Scope
ElementCount = math_op_patch.TensorSize
InstanceMethod = type(vars(core.DataType)["__eq__"])
"""The type of the methods of classes that pybind11 made."""

PLACE_TYPES = (core.Place, core.CPUPlace, core.CUDAPlace, core.CUDAPinnedPlace, core.XPUPlace)
VALUE_TYPES: tuple[type, ...] = (*PLACE_TYPES, core.DataType, core.VarDesc.VarType, core.AmpLevel)
VALUE_TYPES += (core.iinfo, core.finfo, core.ReduceOp, ElementCount, paddle.device.Device)
PURE_FUNCTIONS = (
    *(getattr(core, name) for name in dir(core) if name.startswith("is_compiled_with")),
    *(core.broadcast_shape, core.supports_bfloat16, core.size_of_dtype),
    *(core.is_bfloat16_supported, core.is_float16_supported),
)
QUERIES = (core._get_amp_attrs, core._get_amp_op_list, core.get_all_custom_device_type)
"""The functions that report global state and change none."""
_IS_CPU_BUILD = not (core.is_compiled_with_cuda() or core.is_compiled_with_xpu())
SETTINGS_TYPES = (Tracer, core.AmpAttrs) if _IS_CPU_BUILD else ()
"""Classes whose properties read back as written and change no kernel: AMP does nothing on a CPU."""
AMP_LISTS = [vars(core.Tracer)[f"_{verb}_amp_op_list"].__func__ for verb in ("get", "set")]
"""The methods that read and write which ops AMP applies to."""

DEFAULT_DTYPE_HOLDER = LayerHelperBase
"""The class of which `set_default_dtype` sets an attribute."""

flags = framework._global_flags()
to_tensor_eagerly = creation._to_tensor_non_static
without_stride_check = framework._stride_in_no_check_dy2st_diff
DENSE = core.VarDesc.VarType.DENSE_TENSOR


def graph_dtype(tensor: Any) -> DType | None:
    """A tensor's dtype, or None if no graph can hold it: sparse, distributed or without memory."""
    return eager.dtype_of(tensor.dtype) if eager.is_plain(tensor) else None


def is_parameter(tensor: Any) -> bool:
    return isinstance(tensor, framework.EagerParamBase)


def buffers_of(value: Any) -> Iterable[Any]:
    """The buffers of a Layer itself, read without running any of the user's code."""
    if not issubclass(type(value), paddle.nn.Layer):
        return ()
    return object.__getattribute__(value, "__dict__").get("_buffers", {}).values()


def has_hooks(target: Any) -> bool:
    return isinstance(target, paddle.nn.Layer) and bool(
        target._forward_pre_hooks or target._forward_post_hooks
    )


def is_placeholder(tensor: Any) -> bool:
    """Whether a tensor has never had memory, like the dropout state of an LSTM."""
    return tensor.is_dense() and not tensor.is_dist() and not eager.is_plain(tensor)


@cache
def place_of_tensors(device: str) -> Any:
    """What `Tensor.place` gives, which is of another class than `CPUPlace()`."""
    place = core.Place()
    place.set_place(eager.place_of(device))
    return place


def is_query_of_value(receiver: Any, function: Any) -> bool:
    """Whether a C function is a method of a dtype or a place, and one that does not change it."""
    if type(receiver) not in VALUE_TYPES or function.__name__.startswith(("set", "__set")):
        return False
    method: Any = getattr(type(receiver), function.__name__, None)
    return type(method) is InstanceMethod and method.__func__ is function


def _span(tensor: Any) -> tuple[int, int]:
    shape, width = tensor.shape, tensor.element_size()
    if 0 in shape:
        return 0, 0
    return _byte_range(tensor.data_ptr(), shape, [step * width for step in tensor.strides], width)


def _byte_range(start: int, shape: Any, strides: Any, width: int) -> tuple[int, int]:
    steps = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    low = start + sum(step for step in steps if step < 0)
    return low, start + sum(step for step in steps if step > 0) + width


def overlap(
    tensors: Sequence[Any], facts: Sequence[tuple[int | None, bool]], arrays: Sequence[Any] = ()
) -> bool:
    """Whether a written tensor may share memory with any other tensor, or with a NumPy array.

    The `facts` of each are its bytes, if it is known to be contiguous, and whether it is written.
    """
    spans = [
        (start := x.data_ptr(), start + size, is_written) if size else (*_span(x), is_written)
        for x, (size, is_written) in zip(tensors, facts, strict=True)
    ]
    for x in arrays:
        if x.size:
            spans.append((*_byte_range(x.ctypes.data, x.shape, x.strides, x.itemsize), False))
    spans.sort(key=itemgetter(0))
    end = written_end = 0
    for low, high, is_written in spans:
        if low < (end if is_written else written_end):
            return True
        if high > end:
            end = high
        if is_written:
            written_end = high
    return False


def write_back(target: Any, contents: Any) -> None:
    """Gives a tensor new elements in the memory that it has, unseen by the tape."""
    target, contents = target.detach(), contents.detach()
    if not target.shape:  # Paddle's kernel needs an axis, and `reshape` would give a copy.
        target, contents = target.as_strided([1], [1], target.offset), contents.reshape([1])
    target._setitem_dygraph((...,), contents)
