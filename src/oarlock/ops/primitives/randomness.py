"""What dropout is made of: a mask that is stored as bits, and its use."""

from typing import TypeVar

import numpy as np

from oarlock.graph import DType, Size, TensorType, Value
from oarlock.ops.primitives.base import Array, Primitive
from oarlock.ops.primitives.elementwise import FLOATS, Elementwise

_Count = TypeVar("_Count", int, Size)

_WORD_BITS = 32
_SPARE_WORDS = 8  # A vector of flags is read whole, even if it starts at the last bit.


def words_for(bits: _Count) -> _Count:
    """The length of the int32 vector that holds so many flags."""
    return bits // _WORD_BITS + 1 + _SPARE_WORDS


class UnpackBits(Primitive):
    """A view of the first `count` bits of a vector of int32 as flags, the lowest bit first."""

    def __call__(self, words: Value, count: Size) -> Value:
        return self.emit(words, count=count)

    def infer(self, words: TensorType, *, count: Size) -> TensorType:
        self.expect(words == TensorType(DType.INT32, (words_for(count),)), "bad words {}", words)
        return TensorType(DType.BOOL, (count,))

    def evaluate(self, words: Array, *, count: int) -> Array:
        octets = np.ascontiguousarray(words).view(np.uint8)
        return np.unpackbits(octets, count=count, bitorder="little").astype(bool)


unpack_bits = UnpackBits("unpack_bits")

drop = Elementwise(
    "drop",
    lambda x, kept: np.where(kept == 0, 0, x),
    FLOATS,
    lambda x, kept: kept.equals(0).select(x.full(0), x),
    vjps=[lambda grad, out, x, kept: grad * kept],
)
"""`x` where `kept` is 1, and zero where it is 0. As in eager, the gradient is a product."""
