"""Reads the arguments of kernels: numbers, sizes and axes, which may vary or be tensors."""

import math
from typing import Any

import numpy as np

from oarlock.graph import DType, Polynomial, Size, Symbol, Value, current_builder, sizes
from oarlock.graph.hint_policy import UNKNOWN_SIZE_HINT
from oarlock.host.eager import dtype_of
from oarlock.ops import primitives as p
from oarlock.ops.constant_values import known_elements
from oarlock.ops.operands import Scalar
from oarlock.ops.primitives.elementwise import COMPUTABLE
from oarlock.ops.registry import Declined, only_if


def same(a: Size, b: Size) -> bool:
    """Whether two sizes are equal. Unless that is certain, the graph comes to assume the answer."""
    return a == b or current_builder().holds(sizes.equal(a, b))


def at_least(a: Size, b: Size) -> bool:
    return a >= b if type(a) is type(b) is int else current_builder().holds(sizes.at_least(a, b))


def has_open_sign(size: Size) -> bool:
    """Whether this sum of sizes may have either sign in a saved model, which cannot guard it.

    Only a saved model has inputs that may be empty.
    """
    if isinstance(size, int) or sizes.at_least(size, 0).decided() is not None:
        return False
    is_saved = any(symbol.low == 0 for symbol in current_builder().graph.body.binds)
    return is_saved and all(symbol.low >= 0 for symbol in sizes.symbols_in(size))


def as_dtype(given: Any, default: DType | None = None) -> DType:
    is_absent = given is None or getattr(given, "name", "") in ("UNDEFINED", "ALL_DTYPE")
    dtype = default if is_absent else dtype_of(given)
    if dtype is None or dtype not in COMPUTABLE:
        raise Declined
    return dtype


def as_number(given: Any, dtype: DType) -> Value:
    """A number of any kind as a 0-d value, converted as C converts it. It has no gradient."""
    if isinstance(given, Scalar):
        return p.cast(given.value, dtype)
    if isinstance(given, Value):
        return p.cast(p.detach(p.reshape(given, ())), dtype)
    if isinstance(given, np.generic):
        given = given.item()
    only_if(isinstance(given, int | float | Polynomial))
    only_if(not (dtype.is_integer and isinstance(given, float) and not math.isfinite(given)))
    return p.as_value(given, dtype)


def as_setting(given: Any, dtype: DType) -> Value:
    """A number that the kernel declares as a C float, which rounds it even for float64."""
    return p.cast(as_number(given, DType.FLOAT32), dtype)


def as_constant(given: Any) -> Any:
    """A number, flag or name that must be known while compiling. An input is guarded."""
    if isinstance(given, Scalar | Value):
        elements = known_elements(given.value if isinstance(given, Scalar) else given)
        if elements is None or len(elements) != 1:
            raise Declined
        (given,) = elements
    if isinstance(given, Polynomial):
        is_input = sizes.symbols_in(given) <= set(current_builder().graph.body.binds)
        only_if(is_input and same(given, sizes.hint(given)))
        return sizes.hint(given)
    return given.item() if isinstance(given, np.generic) else given


def as_size(given: Any, low: float = 0) -> Size:
    """An integer as a size. One that comes from data fails the graph if it is below `low`."""
    if isinstance(given, Polynomial):
        only_if(low < 0 or at_least(given, 0))  # To a kernel, -1 may be no size but a request.
        return given
    if not isinstance(given, Scalar | Value):
        is_whole = type(given) is float and given.is_integer()  # As Paddle's files hold some.
        only_if(is_whole or isinstance(given, int | np.integer))
        return int(given)
    value = given.value if isinstance(given, Scalar) else given
    if (elements := known_elements(value)) is not None and len(elements) == 1:
        return as_size(elements[0], low)
    only_if(value.dtype.is_integer)
    hint = int(given.hint) if isinstance(given, Scalar) else UNKNOWN_SIZE_HINT
    only_if(hint >= low)
    return computed_size(value, hint, low)


def computed_size(value: Value, hint: int, low: float = 0) -> Size:
    """A size that is known only once the value is."""
    symbol = Symbol(hint, low)
    p.bind_size(as_number(value, DType.INT64), symbol)
    return symbol.size


def as_items(given: Any) -> list[Any]:
    """What Paddle calls an IntArray: a sequence, a tensor of up to one axis, or one number."""
    if isinstance(given, list | tuple):
        return list(given)
    if isinstance(given, np.ndarray):
        return given.ravel().tolist()
    if not isinstance(given, Value) or given.rank == 0:
        return [] if given is None else [given]
    count = given.shape[0]
    if not isinstance(count, int):
        raise Declined
    return known_elements(given) or [p.strided_slice(given, [i], [1], [1]) for i in range(count)]


def as_sizes(given: Any, low: float = 0) -> list[Size]:
    return [as_size(item, low) for item in as_items(given)]


def as_axis(given: Any, rank: int) -> int:
    axis, rank = as_constant(given), max(rank, 1)
    only_if(type(axis) is int and -rank <= axis < rank)
    return axis % rank


def as_axes(given: Any, rank: int) -> list[int]:
    """The axes of a reduction, where none means all."""
    axes = sorted({as_axis(item, rank) for item in as_items(given)})
    return axes if axes and rank else list(range(rank))


def channel_axis(x: Value, layout: str) -> int:
    return x.rank - 1 if layout.endswith("C") else 1


def spatial_axes(x: Value, layout: str) -> range:
    return range(1, x.rank - 1) if layout.endswith("C") else range(2, x.rank)


def static(size: Size) -> int:
    """A size that the formula must count up to."""
    if not isinstance(size, int):
        raise Declined
    return size
