"""The counts, sizes and flags that travel beside the gradients."""

from collections.abc import Sequence

from oarlock.graph import DType, TensorType, Value
from oarlock.ops import primitives as p

INTEGER = TensorType(DType.INT64, ())


def integer_vector(numbers: Sequence[Value]) -> Value:
    return p.concat([p.reshape(p.cast(x, DType.INT64), [1]) for x in numbers], 0)
