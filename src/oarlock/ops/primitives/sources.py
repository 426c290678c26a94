"""Primitives that make a tensor from nothing."""

from typing import Any

import numpy as np

from oarlock.graph import DType, Node, Size, TensorType, Value
from oarlock.ops.primitives.base import Array, OperandsRefused, Primitive


class Constant(Primitive):
    def __call__(self, value: Any, dtype: DType | None = None) -> Value:
        try:
            with np.errstate(all="ignore"):
                array = np.array(value, dtype and dtype.value, order="C")
        except OverflowError as error:
            raise OperandsRefused(f"{self.name}: {error}") from None
        array.flags.writeable = False
        return self.emit(value=array)

    def infer(self, *, value: Array) -> TensorType:
        return TensorType(DType(value.dtype.name), value.shape)

    def evaluate(self, *, value: Array) -> Array:
        return value

    def describe(self, node: Node, operands: list[str]) -> str:
        value = node.attrs["value"]
        return f"constant({value.tolist() if value.size <= 8 else '...'})"


class SizeValue(Primitive):
    """A size as a 0-d int64."""

    def __call__(self, size: Size) -> Value:
        return constant(size, DType.INT64) if isinstance(size, int) else self.emit(size=size)

    def infer(self, *, size: Size) -> TensorType:
        return TensorType(DType.INT64, ())

    def evaluate(self, *, size: int) -> Array:
        return np.array(size, "int64")


class Iota(Primitive):
    """0, 1, ..., size - 1 as int64."""

    def __call__(self, size: Size) -> Value:
        return self.emit(size=size)

    def infer(self, *, size: Size) -> TensorType:
        return TensorType(DType.INT64, (size,))

    def evaluate(self, *, size: int) -> Array:
        return np.arange(size, dtype="int64")


constant = Constant("constant")
size_value = SizeValue("size_value")
iota = Iota("iota")
