"""Follows a program's arithmetic on shapes in Python's own numbers.

A program computes its sizes with ops on small tensors. As Python ints they cost nothing, and the
compiler sees them as the constants or symbolic sizes that they are.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from oarlock.formats.files.program import Operation, Release, Var
from oarlock.formats.to_python import old_kernels
from oarlock.formats.to_python.statements import Source
from oarlock.graph import DType

Item: TypeAlias = Any  # A constant number, or the name of a variable as a str.

MOST_ITEMS = 32
_SYMBOLS = {
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "floor_divide": "{} // {}",
    "remainder": "{} % {}",
    "minimum": "min({}, {})",
    "maximum": "max({}, {})",
    "equal": "{} == {}",
    "not_equal": "{} != {}",
    "less_than": "{} < {}",
    "less_equal": "{} <= {}",
    "greater_than": "{} > {}",
    "greater_equal": "{} >= {}",
}
_IS_ROUNDED_DOWN = "({0} < 0) != ({1} < 0) and {0} % {1} != 0"
_TRUNCATED = f"{{0}} // {{1}} + 1 if {_IS_ROUNDED_DOWN} else {{0}} // {{1}}"
_OLD_SYMBOLS = {
    "divide": (old_kernels.TRUE_DIVISION, _TRUNCATED),
    "floor_divide": (old_kernels.FLOORING, _TRUNCATED),
    "remainder": (
        old_kernels.SIGN_OF_DIVISOR,
        f"{{0}} % {{1}} - {{1}} if {_IS_ROUNDED_DOWN} else {{0}} % {{1}}",
    ),
}
_SAME_ITEMS = ("reshape", "squeeze", "unsqueeze", "flatten", "assign", "share_data_", "memcpy_d2h")
_INDEX_DTYPES = (DType.INT32, DType.INT64)


class Numbers:
    """Constant propagation. `known` has the elements of the small tensors that need no kernel."""

    def __init__(
        self, source: Source, name_of: Callable[[Var], str], changing: set[Any], release: Release
    ) -> None:
        self.symbols = _SYMBOLS | {
            name: text for name, (until, text) in _OLD_SYMBOLS.items() if release < until
        }
        self.source, self.name_of = source, name_of
        self.changing = changing  # What ops write to in place.
        self.known: dict[Var, list[Item]] = {}
        # Of vectors, and of tensors stacked from numbers. A part has no parts of its own.
        self.parts: dict[Var, list[Var]] = {}

    def text(self, item: Item) -> str:
        return item if isinstance(item, str) else self.source.literal(item)

    def items(self, var: Var) -> list[Item] | None:
        """The elements of a tensor or a vector that an op takes as integers, if they are few."""
        if var in self.known:
            return self.known[var]
        if var in self.parts:
            nested = [self.items(part) for part in self.parts[var]]
            return None if None in nested else [item for inner in nested for item in inner or ()]
        count = math.prod(var.shape)
        if var.kind != "tensor" or len(var.shape) > 1 or not 0 <= count <= MOST_ITEMS:
            return None
        name = self.name_of(var)
        picks = [name] if count == 1 else [f"{name}[{i}]" for i in range(count)]
        return [self.source.let(f"int({pick}.item())") for pick in picks]

    def constants(self, var: Var | None) -> list[Any] | None:
        items = self.known.get(var) if var else None
        return None if items is None or any(isinstance(x, str) for x in items) else items

    def follow(self, operation: Operation) -> None:
        name, inputs = operation.name, [var for var in operation.inputs if var]
        if not operation.outputs or self.changing.intersection(operation.outputs):
            return
        result = operation.outputs[0]
        if name == "builtin.combine":
            parts = [part for var in inputs for part in self.parts.get(var, [var])]
            if self.changing.isdisjoint(inputs) and len(parts) <= MOST_ITEMS:
                self.parts[result] = parts
        elif name in ("stack", "concat") and len(result.shape) == 1 and inputs[0] in self.parts:
            parts = self.parts[result] = self.parts[inputs[0]]
            if all(part in self.known for part in parts):
                self.known[result] = [item for part in parts for item in self.known[part]]
        elif result.kind == "tensor" and len(result.shape) <= 1:
            items = self._computed(operation, inputs, result)
            if items is not None and len(items) <= MOST_ITEMS:
                self.known[result] = items

    def _computed(self, operation: Operation, inputs: list[Var], result: Var) -> list[Item] | None:
        name, attrs = operation.name, operation.attrs
        if name == "full" and 0 <= math.prod(attrs["shape"]) <= MOST_ITEMS:
            return rounded([attrs["value"]] * math.prod(attrs["shape"]), result.dtype)
        if name in ("full_int_array", "assign_value", "assign_value_"):
            return rounded(attrs["value" if name == "full_int_array" else "values"], result.dtype)
        if name in ("shape", "shape64") and inputs[0].kind == "tensor" and inputs[0].shape:
            shape = self.source.let(f"{self.name_of(inputs[0])}.shape")
            return [self.source.let(f"{shape}[{axis}]") for axis in range(len(inputs[0].shape))]
        first = self.known.get(inputs[0]) if inputs else None
        if first is None:
            return None
        if name in _SAME_ITEMS:
            return first
        if name == "logical_not":
            return [self.source.let(f"not {self.text(item)}") for item in first]
        if inputs[0].dtype not in _INDEX_DTYPES:
            return None
        if name == "cast" and result.dtype in _INDEX_DTYPES:
            return first
        others = [self.constants(var) for var in inputs[1:]]
        if name == "slice" and attrs["axes"] == [0] and others[0] and others[1]:
            return first[others[0][0] : others[1][0]]
        if name == "scale" and others[0] and attrs.get("bias_after_scale", True):
            factor, bias = others[0][0], attrs.get("bias", 0)
            if factor == int(factor) and bias == int(bias):
                formula = f"{{}} * {int(factor)} + {int(bias)}"
                return [self.source.let(formula.format(self.text(item))) for item in first]
        second = self.known.get(inputs[1]) if name in self.symbols else None
        if second and inputs[1].dtype in _INDEX_DTYPES and len(first) == len(second):
            pairs = zip(map(self.text, first), map(self.text, second), strict=True)
            return [self.source.let(self.symbols[name].format(*pair)) for pair in pairs]
        return None


def rounded(values: list[Any], dtype: DType) -> list[Item] | None:
    """The numbers that a tensor of the dtype would hold."""
    if dtype is DType.BFLOAT16 or not all(isinstance(value, int | float) for value in values):
        return None
    if dtype is DType.INT64:  # The largest int64 is beyond it once it has been a double.
        return [max(-(2**63), min(int(value), 2**63 - 1)) for value in values]
    with np.errstate(all="ignore"):
        return np.array(values).astype(dtype.value).tolist()
