"""Appends single ops to a Paddle program, with their arguments as the format wants them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from oarlock.formats.export.binding import by_name
from oarlock.formats.export.emitter import FLAG, INT, Emitter
from oarlock.formats.export.preparing import Traced
from oarlock.formats.files.program import Operation, Var
from oarlock.graph import (
    MOST_AXES,
    DType,
    ListType,
    Node,
    Polynomial,
    Size,
    TensorType,
    Type,
    Value,
)
from oarlock.host import eager
from oarlock.host.kernels import lacks_cpu_kernel
from oarlock.host.signatures import OpParameter, OpSignature, signature_of
from oarlock.ops import primitives as p
from oarlock.ops.operands import Scalar
from oarlock.ops.registry import Declined

_MOST_LISTED_ELEMENTS = 1024  # A larger constant goes among the weights.
_STORED_DTYPES = {"i32": DType.INT32, "i64": DType.INT64, "bool": DType.BOOL}
_RENAMED = {
    p.power: "elementwise_pow",
    p.absolute: "abs",
    p.rint: "round",
    p.less: "less_than",
    p.bit_and: "bitwise_and",
    p.bit_or: "bitwise_or",
    p.bit_xor: "bitwise_xor",
    p.bit_not: "bitwise_not",
}
_ON_BOOLS = {
    p.maximum: "logical_or",
    p.minimum: "logical_and",
    p.bit_and: "logical_and",
    p.bit_or: "logical_or",
    p.bit_xor: "logical_xor",
    p.bit_not: "logical_not",
}


@dataclass(eq=False)
class Detached(Var):
    """A detached value. It needs an op of its own only beside an operand that has a gradient."""

    source: Var | None = None


def var_of(type: Type) -> Var:
    if isinstance(type, ListType):  # Paddle wants one type for a list wherever it goes.
        return Var(_dtype_for("array_write", type.dtype), (-1,) * len(type.shape), "array")
    return Var(type.dtype, tuple(size if isinstance(size, int) else -1 for size in type.shape))


def padded_var(var: Var, axes: list[int]) -> Var:
    shape = (n + 1 if axis in axes and n >= 0 else n for axis, n in enumerate(var.shape))
    return Var(var.dtype.widened if axes else var.dtype, tuple(shape), var.kind)


class OpWriter(Emitter[Var]):
    def __init__(self, traced: Traced, label: str, shared_lists: set[Node]) -> None:
        super().__init__(traced)
        self.label, self.shared_lists = label, shared_lists
        self.operations: list[Operation] = []
        self.constants: dict[str, tuple[Var, Any]] = {}

    def add(
        self,
        name: str,
        inputs: Sequence[Var | None],
        outputs: Sequence[Var],
        /,
        **attributes: tuple[str, Any],
    ) -> Operation:
        if any(len(var.shape) > MOST_AXES for var in outputs):
            raise Declined
        is_taped = any(var and not var.stop_gradient for var in inputs)
        operands = [
            (self.copy(var) if is_taped else var.source) if isinstance(var, Detached) else var
            for var in inputs
        ]
        for var in outputs:
            carries = any(x.dtype.is_float or x.dtype.is_complex for x in var.items or [var])
            var.stop_gradient = not (is_taped and carries)
        attrs = {key: value for key, (_, value) in attributes.items()}
        kinds = {key: kind for key, (kind, _) in attributes.items()}
        self.operations.append(Operation(name, operands, list(outputs), attrs, kinds))
        return self.operations[-1]

    def copy(self, var: Var, like: Var | None = None) -> Var:
        name = "assign_array" if var.kind == "array" else "assign"
        return self.add(name, [var], [Var(var.dtype, (like or var).shape, var.kind)]).outputs[0]

    def combine(self, items: Sequence[Var]) -> Var:
        vector = Var(kind="vector", items=tuple(items))
        return self.add("builtin.combine", items, [vector]).outputs[0]

    def op(self, name: str, result: Type | Var, *args: Any) -> Var:
        """An op with one result, from arguments in the order of its eager function."""
        signature = signature_of(name)
        assert signature is not None, name
        arguments = by_name(signature, args, {})
        assert arguments is not None, name
        output = result if isinstance(result, Var) else var_of(result)
        self.apply(signature, arguments, [output])
        return output

    def cast(self, var: Var, dtype: DType) -> Var:
        return var if var.dtype is dtype else self.op("cast", Var(dtype, var.shape), var, dtype)

    def padded(self, var: Var, axes: list[int]) -> Var:
        """The value with one more element on each of these axes, and perhaps in a wider dtype.

        It joins zeros on, since oneDNN's `pad` corrupts the heap if it is to pad the first axis.
        """
        for axis in axes:
            result = padded_var(var, [axis])
            shape = tuple(1 if i == axis else n for i, n in enumerate(var.shape))
            zeros = Var(result.dtype, shape)
            if -1 in shape:
                real = [
                    self.size(n) if n >= 0 else self.axis_size(var, i) for i, n in enumerate(shape)
                ]
                self.filled(zeros, 0, self.stack_integers(real))
            else:
                self.full(zeros, 0)
            var = self.op("concat", result, [self.cast(var, result.dtype), zeros], axis)
        return var

    def cropped(self, var: Var, axes: list[int], like: Var, ends: Sequence[Size] = ()) -> Var:
        """Undoes `padded`, unless other `ends` are given."""
        if not axes:
            return var
        count, result = len(axes), Var(var.dtype, like.shape)
        bounds = [0] * count, list(ends or [-1] * count), [1] * count
        self.op("slice", result, var, axes, *bounds, [])
        return self.cast(result, like.dtype)

    def apply(
        self, signature: OpSignature, arguments: dict[str, Any], outputs: list[Var]
    ) -> Operation:
        first = arguments[signature.parameters[0].name]
        is_wide = isinstance(first, Value | Var) and first.dtype is not DType.FLOAT32
        operands, attributes = {}, {}
        for parameter in signature.parameters:
            value, kind = arguments[parameter.name], parameter.stored_as
            if parameter.kind == "scalar" and kind in ("f32", "f64", "scalar"):
                # Paddle's own builders round to float32 here, whatever the tensor holds.
                kind = "f64" if is_wide or kind == "scalar" else kind
                kind = "i64" if type(value) is int and abs(value) > 2**53 else kind
            if parameter.name in signature.operands:
                operands[parameter.name] = self.operand(parameter, kind, value)
            elif kind == "scalar[]":
                attributes[parameter.name] = _kind_of(np.array(value)) + "[]", value
            else:
                attributes[parameter.name] = kind, value
        inputs = [operands[name] for name in signature.operands]
        return self._add_widened(signature.name, inputs, outputs, attributes)

    def _add_widened(
        self, name: str, inputs: list[Var | None], outputs: list[Var], attributes: dict[str, Any]
    ) -> Operation:
        """Adds the op, between casts if it has no kernel for its first operand that is no flag."""
        narrow = next((x.dtype for x in inputs if x and x.dtype is not DType.BOOL), DType.BOOL)
        wide, stand_ins = _dtype_for(name, narrow), {}

        def stand_in(var: Var) -> Var:
            if var.kind == "vector":
                return Var(kind="vector", items=tuple(map(stand_in, var.items)))
            if var.dtype is narrow:
                stand_ins[var] = Var(wide, var.shape)
            return stand_ins.get(var, var)

        if wide is not narrow:
            inputs = [self.cast(x, wide) if x and x.dtype is narrow else x for x in inputs]
            outputs = list(map(stand_in, outputs))
        operation = self.add(name, inputs, outputs, **attributes)
        for vector in outputs:
            if vector.kind == "vector":
                self.add("builtin.split", [vector], vector.items)
        for wanted, var in stand_ins.items():
            self.op("cast", wanted, var, narrow)
        return operation

    def operand(self, parameter: OpParameter, kind: str, value: Any) -> Var | None:
        if isinstance(value, Value | Scalar):
            value = self.handles[value.value if isinstance(value, Scalar) else value]
        if value is None or (isinstance(value, Var) and parameter.kind != "intarray"):
            return value
        if parameter.kind == "tensors":
            items = [self.handles[x] if isinstance(x, Value) else x for x in value]
            items = [x if isinstance(x, Var) else self.integers([x]) for x in items]
            return self.combine(items) if items else None
        if parameter.kind == "intarray":
            if isinstance(value, Var):
                return value
            return self.integers(value if isinstance(value, list) else [value])
        if isinstance(value, Polynomial):
            return self.size(value)
        dtype = _STORED_DTYPES.get(kind, DType.FLOAT32 if kind == "f32" else DType.FLOAT64)
        if type(value) is int and abs(value) > 2**53:
            return self.constant(np.array([value]))
        return self.full(Var(dtype, (1,)), value, "cpu")

    def full(self, result: Var, value: Any, place: str | None = None) -> Var:
        return self.add(
            "full",
            [],
            [result],
            shape=("intarray", result.shape),
            value=("f64", value),
            dtype=("dtype", result.dtype),
            place=("place", place),
        ).outputs[0]

    def placeholder(self, type: TensorType | ListType) -> Var:
        """A value of the type that nothing reads."""
        result = var_of(type)
        if isinstance(type, ListType):
            return self.add("create_array", [], [result], dtype=("dtype", result.dtype)).outputs[0]
        return self.filled(result, 0, [max(size, 1) if size else 0 for size in result.shape])

    def filled(self, result: Var, value: Any, shape: Sequence[Any] | Var) -> Var:
        if not isinstance(shape, Var) and result.shape == tuple(shape):
            return self.full(result, value)
        number = self.full(Var(result.dtype, (1,)), value)
        request = shape if isinstance(shape, Var) else list(shape)
        return self.op("full_with_tensor", result, number, request, result.dtype)

    def constant(self, array: Any) -> Var:
        result = Var(DType(array.dtype.name), array.shape)
        is_real = not result.dtype.is_complex
        if is_real and (array.size == 0 or (array.size == 1 and is_exact(array))):
            return self.full(result, array.item() if array.size else 0)
        if array.size > _MOST_LISTED_ELEMENTS or array.dtype.name not in _LISTED_DTYPES:
            name = f"{self.label}.constant_{len(self.constants)}"
            self.constants[name] = result, eager.from_array(array)
            return result
        return self.add(
            "assign_value",
            [],
            [result],
            shape=("i32[]", array.shape),
            dtype=("dtype", result.dtype),
            values=(_kind_of(array) + "[]", array.ravel().tolist()),
            place=("place", None),
        ).outputs[0]

    def integers(self, items: Sequence[Any]) -> Var:
        if not all(isinstance(item, int) for item in items):
            return super().integers(items)
        return self.add(
            "full_int_array",
            [],
            [Var(DType.INT64, (len(items),))],
            value=("i64[]", items),
            dtype=("dtype", DType.INT64),
            place=("place", "cpu"),
        ).outputs[0]

    def stack_integers(self, items: Sequence[Var]) -> Var:
        return self.op("stack", Var(DType.INT64, (len(items),)), list(items), 0)

    def as_integer(self, x: Value) -> Var:
        var = self.handles[x]
        return self.cast(self.op("reshape", Var(x.dtype), var, []) if x.rank else var, DType.INT64)

    def axis_size(self, x: Var, axis: int) -> Var:
        shape = self.op("shape64", Var(DType.INT64, (len(x.shape),)), x)
        return self.op("slice", INT, shape, [0], [axis], [axis + 1], [1], [0])

    def elementwise(self, op: Any, type: TensorType, *operands: Var) -> Var:
        if op is p.negate:
            return self.op("scale", type, *operands, -1, 0, True)
        name = _ON_BOOLS.get(op) if type.dtype is DType.BOOL else None
        result = TensorType(op.result or type.dtype, type.shape)
        return self.op(name or _RENAMED.get(op, op.name), result, *operands)

    def check(self, flag: Var, message: str) -> None:
        flag = self.op("reshape", TensorType(FLAG.dtype, (1,)), flag, [1])
        attributes = {"summarize": ("i64", -1), "struct_name": ("str", message)}
        self.add("assert", [flag, self.combine([])], [], **attributes)


_LISTED_DTYPES = ("bool", "int32", "int64", "float32", "float64")


def is_exact(array: Any) -> bool:
    """Whether a number survives being written as a double."""
    return array.dtype.kind != "i" or abs(int(array.item())) <= 2**53


def _kind_of(array: Any) -> str:
    return {"b": "bool", "f": "f64"}.get(array.dtype.kind, "i64")


def _dtype_for(op: str, dtype: DType) -> DType:
    """The dtype in which the op can take such a tensor. Many lack kernels for narrow ones."""
    return dtype.widened if dtype.widened is not dtype and lacks_cpu_kernel(op, dtype) else dtype
