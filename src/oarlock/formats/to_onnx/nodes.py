"""Appends single nodes to an ONNX graph. Values go by their names."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from oarlock.formats.export.emitter import Emitter
from oarlock.formats.export.preparing import Traced
from oarlock.graph import (
    DType,
    ListType,
    Location,
    Polynomial,
    Shape,
    Size,
    TensorType,
    Type,
    Value,
)
from oarlock.graph.sizes import bounds, minimum, product
from oarlock.ops import primitives as p
from oarlock.ops.operands import Scalar
from oarlock.ops.registry import only_if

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


def may_be_empty(*shape: Size) -> bool:
    return any(bounds(size)[0] < 1 for size in shape)


class NodeWriter(Emitter[str]):
    def __init__(self, traced: Traced, opset: int) -> None:
        super().__init__(traced)
        self.opset = opset
        self.nodes: list[Any] = []
        self.constants: dict[tuple[Any, ...], tuple[str, Any]] = {}
        self.checks: set[str] = set()
        self.location: Location | None = None  # Of the op that is being written.
        self.locations: dict[str, Location | None] = {}  # By the names of the nodes.
        self.read: set[Value] = set()  # A rule need not give a result that is not among these.
        reserved = {*traced.inputs, *traced.weights, *traced.outputs}
        self.names = (name for n in itertools.count() if (name := f"t{n}") not in reserved)

    def name_of(self, operand: Any) -> str:
        """The name of a value or a constant array. None is an optional input that is left out."""
        if isinstance(operand, np.ndarray | np.generic):
            return self.constant(np.asarray(operand))
        return self.handles[operand] if isinstance(operand, Value) else operand or ""

    def several(self, kind: str, count: int, *inputs: Any, **attributes: Any) -> list[str]:
        outputs = [next(self.names) for _ in range(count)]
        given = {key: value for key, value in attributes.items() if value is not None}
        name = outputs[0]
        self.locations[name] = self.location
        self.nodes.append(helper.make_node(kind, map(self.name_of, inputs), outputs, name, **given))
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
        limits = (starts, ends, axes) if steps is None else (starts, ends, axes, steps)
        return self.op("Slice", x, *map(self.vector, limits))

    def reshape(self, x: Any, shape: Shape, before: Shape = ()) -> str:
        """A `Reshape`, to which 0 means "as before", and -1 nothing beside an empty axis.

        Both save computing sizes, so they are used where the shape `before` makes them safe.
        """
        kept = [a for a, size in enumerate(shape[: len(before)]) if size == before[a]]
        request = [0 if a in kept and type(n) is not int else n for a, n in enumerate(shape)]
        doubtful = {axis for axis, size in enumerate(shape) if may_be_empty(size) and size != -1}
        unknown = [axis for axis, size in enumerate(request) if not isinstance(size, int)]
        if len(unknown) == 1 and doubtful <= {*unknown}:
            request[unknown[0]] = -1
        elif not doubtful <= {*kept}:
            if self.opset >= 14:
                return self.op("Reshape", x, self.integers(shape), allowzero=1)
            # Each axis that is to be empty is made so first.
            line = self.op("Reshape", x, self.integers([-1, *[1] * (len(shape) - 1)]))
            x = self.op("Expand", line, self.integers([minimum(size, 1) for size in shape]))
            request = list(shape)
        return self.op("Reshape", x, self.integers(request))

    def nonempty(self, x: Any, shape: Shape) -> str:
        """`x` with a zero along each empty axis, for an op in which ONNX Runtime would die."""
        if not may_be_empty(*shape):
            return self.name_of(x)
        spare = [1 - minimum(size, 1) for size in shape]
        return self.op("Pad", x, self.integers([0] * len(shape) + spare))

    def cropped(self, x: str, shape: Shape) -> str:
        """Undoes `nonempty`."""
        axes = [axis for axis, size in enumerate(shape) if may_be_empty(size)]
        return self.slice(x, axes, [0] * len(axes), [shape[axis] for axis in axes]) if axes else x

    def scatter(self, x: Value, indices: Sequence[Value], updates: Any) -> str:
        """A scatter whose last write wins. `ScatterND` has no order, so all get its value."""
        places, count = self.coordinates(indices), product(indices[0].shape)
        if count not in (0, 1):
            lead, rest = x.shape[: len(indices)], x.shape[len(indices) :]
            places = self.op("Reshape", places, self.integers([-1, len(indices)]))
            cells, serials = (self.range(size) for size in (product(lead), count))
            targets = self.op("GatherND", self.reshape(cells, lead), places)
            blank = self.op("Expand", self.size(0), self.op("Shape", cells))
            reduction = "max" if self.opset >= 18 else None
            last = self.op("ScatterElements", blank, targets, serials, reduction=reduction)
            rows = self.reshape(updates, (count, *rest))
            updates = self.op("Gather", rows, self.op("Gather", last, targets))
        return self.op("ScatterND", x, places, updates)

    def range(self, count: Size) -> str:
        return self.op("Range", self.size(0), self.size(count), self.size(1))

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
            quotient = self.op("Div", a, b)
            rest = self.op("Sub", a, self.op("Mul", quotient, b))
            is_above = self.op("Not", self.op("Equal", rest, self.op("Mod", a, b)))
            return self.op("Sub", quotient, self.cast(is_above, type.dtype))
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
        """Writes an assertion as an index out of range, which fails under its node's name."""
        index = self.cast(self.op("Not", flag), DType.INT64)
        self.checks.add(self.op("Gather", np.zeros(1, "int64"), index))
        self.nodes[-1].name = f"{message} (check {len(self.checks)})"

    def check_none(self, flags: str, message: str) -> None:
        count = self.op("ReduceSum", self.cast(flags, DType.INT64), keepdims=0)
        self.check(self.op("Equal", count, self.size(0)), message)
