"""Appends single nodes to an ONNX graph. Values go by their names."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from oarlock.formats.export.emitter import Emitter
from oarlock.formats.export.preparing import Traced
from oarlock.graph import DType, ListType, Polynomial, TensorType, Type, Value
from oarlock.ops import primitives as p
from oarlock.ops.formula_table import only_if
from oarlock.ops.operands import Scalar

ELEMENT_TYPES = {
    dtype: getattr(TensorProto, {"float32": "FLOAT", "float64": "DOUBLE"}.get(dtype, dtype.name))
    for dtype in DType
}
_ON_BOOLS = {
    p.maximum: "Or",
    p.minimum: "And",
    p.bit_and: "And",
    p.bit_or: "Or",
    p.bit_xor: "Xor",
    p.bit_not: "Not",
}


class NodeWriter(Emitter[str]):
    def __init__(self, traced: Traced, opset: int) -> None:
        super().__init__(traced)
        self.opset = opset
        self.nodes: list[Any] = []
        self.constants: dict[tuple[Any, ...], tuple[str, Any]] = {}
        self.checks: set[str] = set()
        self.read: set[Value] = set()  # A rule need not give a result that is not among these.
        reserved = {*traced.inputs, *traced.weights, *traced.outputs}
        self.names = (name for n in itertools.count() if (name := f"t{n}") not in reserved)

    def name_of(self, operand: Any) -> str:
        """Of a value, or of a constant array. None is an optional input that is left out."""
        if isinstance(operand, np.ndarray | np.generic):
            return self.constant(np.asarray(operand))
        return self.handles[operand] if isinstance(operand, Value) else operand or ""

    def several(self, kind: str, count: int, *inputs: Any, **attributes: Any) -> list[str]:
        outputs = [next(self.names) for _ in range(count)]
        given = {key: value for key, value in attributes.items() if value is not None}
        self.nodes.append(helper.make_node(kind, map(self.name_of, inputs), outputs, **given))
        return outputs

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        return self.several(kind, 1, *inputs, **attributes)[0]

    def since(self, opset: int) -> None:
        only_if(self.opset >= opset)

    def constant(self, array: Any) -> str:
        key = array.dtype.name, array.shape, array.tobytes()
        if key not in self.constants:
            self.constants[key] = next(self.names), array
        return self.constants[key][0]

    def cast(self, x: Any, dtype: DType) -> str:
        return self.op("Cast", x, to=ELEMENT_TYPES[dtype])

    def number(self, given: Any, dtype: DType) -> str:
        """A number of any kind, or a tensor of one element, as a 0-d value."""
        given = given.value if isinstance(given, Scalar) else given
        if isinstance(given, Value):
            return self.cast(self.op("Reshape", given, self.integers([])), dtype)
        if isinstance(given, Polynomial):
            return self.cast(self.size(given), dtype)
        if dtype is DType.BFLOAT16:
            return self.cast(np.float32(given), dtype)
        with np.errstate(all="ignore"):
            return self.constant(np.array(given).astype(dtype.value))

    def vector(self, given: Any) -> str:
        """What Paddle calls an IntArray."""
        if isinstance(given, Value):
            return self.cast(self.op("Reshape", given, self.integers([-1])), DType.INT64)
        return self.integers(given if isinstance(given, list | tuple) else [given])

    def unsqueeze(self, x: Any, *axes: int) -> str:
        return self.op("Unsqueeze", x, self.integers(axes))

    def squeeze(self, x: Any, *axes: int) -> str:
        return self.op("Squeeze", x, self.integers(axes)) if axes else self.name_of(x)

    def transpose(self, x: Any, order: Sequence[int]) -> str:
        is_same = list(order) == sorted(order)
        return self.name_of(x) if is_same else self.op("Transpose", x, perm=list(order))

    def slice(self, x: Any, axes: Any, starts: Any, ends: Any, steps: Any = None) -> str:
        bounds = (starts, ends, axes) if steps is None else (starts, ends, axes, steps)
        return self.op("Slice", x, *map(self.vector, bounds))

    def reduce(self, kind: str, x: Any, axes: Sequence[int], keepdims: bool) -> str:
        if kind == "ReduceSum" or self.opset >= 18:
            return self.op(kind, x, self.integers(axes), keepdims=int(keepdims))
        return self.op(kind, x, axes=list(axes), keepdims=int(keepdims))

    def coordinates(self, indices: Sequence[Any]) -> str:
        return self.op("Concat", *(self.unsqueeze(index, -1) for index in indices), axis=-1)

    def placeholder(self, type: Type) -> str:
        """A value of the type that nothing reads."""
        if isinstance(type, ListType):
            self.since(14)
            return self.op("SequenceEmpty", dtype=ELEMENT_TYPES[type.dtype])
        shape = [size if isinstance(size, int) else 1 for size in type.shape]
        return self.op("Expand", self.number(0, type.dtype), self.integers(shape))

    def axis_size(self, x: str, axis: int) -> str:
        return self.op("Gather", self.op("Shape", x), np.int64(axis))

    def as_integer(self, x: Value) -> str:
        return self.number(x, DType.INT64)

    def stack_integers(self, items: Sequence[str]) -> str:
        return self.coordinates(items)

    def elementwise(self, op: Any, type: TensorType, *operands: str) -> str:
        if type.dtype is DType.BOOL:
            if op in _ON_BOOLS:
                return self.op(_ON_BOOLS[op], *operands)
            operands = tuple(self.cast(x, DType.INT32) for x in operands)
        if op is p.floor_divide:  # `Div` rounds toward zero, and `Mod` has the divisor's sign.
            a, b = operands
            return self.op("Div", self.op("Sub", a, self.op("Mod", a, b)), b)
        if op is p.remainder:
            return self._remainder(type.dtype, *operands)
        only_if(op.onnx is not None)
        self.since(18 if op.onnx.startswith("Bitwise") else 0)
        return self.op(op.onnx, *operands)

    def _remainder(self, dtype: DType, a: str, b: str) -> str:
        if dtype.is_integer:
            return self.op("Mod", a, b)
        rest = self.op("Mod", a, b, fmod=1)
        signs = self.op("Mul", self.op("Sign", rest), self.op("Sign", b))
        differ = self.op("Less", signs, self.number(0, dtype))
        return self.op("Where", differ, self.op("Add", rest, b), rest)

    def check(self, flag: str, message: str) -> None:
        """ONNX has no assertion, but an index out of range fails, under its node's name."""
        index = self.cast(self.op("Not", flag), DType.INT64)
        self.checks.add(self.op("Gather", np.zeros(1, "int64"), index))
        self.nodes[-1].name = f"{message} (check {len(self.checks)})"
