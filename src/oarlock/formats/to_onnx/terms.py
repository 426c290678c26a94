"""A value of an ONNX graph with operators, for rules that are mostly arithmetic."""

from __future__ import annotations

from typing import Any

import numpy as np

from oarlock.formats.to_onnx.nodes import NodeWriter
from oarlock.graph import DType, Polynomial, Size, Value


def _binary(kind: str, is_reflected: bool = False, result: DType | None = None) -> Any:
    def method(self: Term, other: Any) -> Term:
        operands = (self.name, self.like(other).name)[:: -1 if is_reflected else 1]
        return Term(self.w, self.w.op(kind, *operands), result or self.dtype)

    return method


class Term:
    def __init__(self, w: NodeWriter, name: str, dtype: DType) -> None:
        self.w, self.name, self.dtype = w, name, dtype

    @classmethod
    def of(cls, w: NodeWriter, value: Value) -> Term:
        return cls(w, w.name_of(value), value.dtype)

    @classmethod
    def range(cls, w: NodeWriter, count: Size, dtype: DType = DType.INT64) -> Term:
        return cls(w, w.range(count), DType.INT64).cast(dtype)

    def like(self, given: Any) -> Term:
        """A number, a size or a nest of numbers, in this term's dtype."""
        if isinstance(given, Term):
            return given
        if isinstance(given, Polynomial):
            return Term(self.w, self.w.number(given, self.dtype), self.dtype)
        return Term(self.w, self.w.constant(np.array(given, self.dtype.value)), self.dtype)

    def op(self, kind: str, *others: Any, **attributes: Any) -> Term:
        """An op that keeps the dtype. Text is the name of a value."""
        names = [x if isinstance(x, str) else self.like(x).name for x in others]
        return Term(self.w, self.w.op(kind, self.name, *names, **attributes), self.dtype)

    def cast(self, dtype: DType) -> Term:
        return self if dtype is self.dtype else Term(self.w, self.w.cast(self.name, dtype), dtype)

    def reshape(self, *shape: Size) -> Term:
        return Term(self.w, self.w.reshape(self.name, shape), self.dtype)

    def expand(self, *shape: Size) -> Term:
        return self.op("Expand", self.w.integers(shape))

    def transpose(self, *order: int) -> Term:
        return self.op("Transpose", perm=order)

    def unsqueeze(self, *axes: int) -> Term:
        return self.op("Unsqueeze", self.w.integers(axes))

    def part(self, start: Size, end: Size, axis: int = -1) -> Term:
        return Term(self.w, self.w.slice(self.name, [axis], [start], [end]), self.dtype)

    def join(self, *others: Term, axis: int = -1) -> Term:
        return self.op("Concat", *others, axis=axis)

    def reduce(self, kind: str, axis: int, keepdims: bool = False) -> Term:
        return Term(self.w, self.w.reduce(f"Reduce{kind}", self.name, [axis], keepdims), self.dtype)

    def where(self, flag: Term, otherwise: Any) -> Term:
        chosen = self.w.op("Where", flag.name, self.name, self.like(otherwise).name)
        return Term(self.w, chosen, self.dtype)

    def highest(self, count: Size) -> tuple[Term, Term]:
        """The highest elements along the last axis, with their positions."""
        values, places = self.w.several("TopK", 2, self.name, self.w.integers([count]))
        return Term(self.w, values, self.dtype), Term(self.w, places, DType.INT64)

    __add__, __sub__, __mul__ = _binary("Add"), _binary("Sub"), _binary("Mul")
    __truediv__, __pow__, __mod__ = _binary("Div"), _binary("Pow"), _binary("Mod")
    __and__, __rsub__ = _binary("And"), _binary("Sub", is_reflected=True)
    __gt__ = _binary("Greater", result=DType.BOOL)
    __ge__ = _binary("GreaterOrEqual", result=DType.BOOL)
    equals = _binary("Equal", result=DType.BOOL)
