"""The ops that become Python of their own, rather than a call of their kernel.

A form takes the writer, the op and its operands. One of `EXPRESSIONS` gives the text of the op's
result, and one of `STATEMENTS` names its results itself.
"""

import math
from collections.abc import Callable
from typing import Any

import paddle

from oarlock.formats.errors import Malformed
from oarlock.formats.files.program import ENDLESS, Operation, Var
from oarlock.formats.to_python import loaded_ops, old_kernels
from oarlock.formats.to_python.arguments import check_sizes
from oarlock.formats.to_python.calls import CallWriter
from oarlock.formats.to_python.numbers import Item, rounded
from oarlock.graph import MOST_AXES
from oarlock.host import eager
from oarlock.host.kernels import kernel_named


def _combine(w: CallWriter, operation: Operation, *items: Var) -> str:
    if any(item.kind == "vector" for item in items):
        raise ValueError("it has a vector as an item")
    return f"[{', '.join(w.names[item] for item in items)}]"


def _split(w: CallWriter, operation: Operation, vector: Var) -> None:
    for position, var in enumerate(operation.outputs):
        if vector in w.names:
            w.names[var] = w.source.let(f"{w.names[vector]}[{position}]")


def _listed(w: CallWriter, operation: Operation, *_: Var) -> str:
    attrs, result = operation.attrs, operation.outputs[0]
    values = attrs["value" if operation.name == "full_int_array" else "values"]
    shape = attrs.get("shape", [len(values)])
    if min(shape, default=0) < 0 or math.prod(shape) != len(values):
        raise ValueError(f"it has {len(values)} values for the shape {shape}")
    arguments = map(w.source.literal, (shape, result.dtype, values))
    return w.source.call(loaded_ops.listed, *arguments)


def _full(w: CallWriter, operation: Operation, *_: Var) -> str:
    shape, dtype = operation.attrs["shape"], operation.outputs[0].dtype
    check_sizes(operation, "shape", shape)
    (value,) = rounded([operation.attrs["value"]], dtype) or [operation.attrs["value"]]
    arguments = shape, value, dtype, eager.place_of(paddle.get_device())
    return w.source.call(kernel_named("full").function, *map(w.source.literal, arguments))


def _subscript(w: CallWriter, axes: list[int], dropped: list[int], *bounds: Var) -> str:
    """Starts, ends and perhaps steps, as what goes between Python's brackets."""
    columns = [w.integers(var, len(axes)) for var in bounds]
    rank = max(axes, default=0) + 1
    if min(axes, default=0) < 0 or rank > MOST_AXES:
        raise ValueError(f"it has the axes {axes}")
    items = [":"] * rank
    for axis, start, end, *step in zip(axes, *columns, strict=True):
        if step and w.program.release < old_kernels.PYTHON_SLICES:
            end = _old_end(w, end, step[0])
        is_endless = isinstance(end, int) and end >= ENDLESS
        parts = [w.numbers.text(start), "" if is_endless else w.numbers.text(end)]
        parts += [w.numbers.text(stride) for stride in step if stride != 1]
        items[axis] = parts[0] if axis in dropped else ":".join(parts)
    return ", ".join(items)


def _old_end(w: CallWriter, end: Item, step: Item) -> Item:
    if isinstance(step, int) and (step > 0 or isinstance(end, int)):
        return old_kernels.reversed_end(end, step)
    return w.source.call(old_kernels.reversed_end, w.numbers.text(end), w.numbers.text(step))


def _slice(w: CallWriter, operation: Operation, x: Var, starts: Var, ends: Var) -> str:
    axes, dropped = (
        [axis % len(x.shape) for axis in operation.attrs.get(key, [])]
        for key in ("axes", "decrease_axis")
    )
    return f"{w.names[x]}[{_subscript(w, axes, dropped, starts, ends)}]"


def _set_value(w: CallWriter, operation: Operation, x: Var, *operands: Var) -> str:
    attrs, source = operation.attrs, w.source
    *values, starts, ends, steps = operands
    if values:
        value = w.names[values[0]]
    elif len(attrs["values"]) == 1:
        value = source.literal(attrs["values"][0])
    else:
        arguments = map(source.literal, (attrs["shape"], x.dtype, attrs["values"]))
        value = source.call(loaded_ops.listed, *arguments)
    if attrs["none_axes"] and (values or len(attrs["values"]) > 1):
        is_forward = min(w.numbers.constants(steps) or [0]) > 0
        if w.program.release < old_kernels.PYTHON_SLICES and not is_forward:
            raise Malformed("it writes backwards to a slice with new axes, which is unsupported")
        return w.kernel_call(operation.name.rstrip("_"), operation)[0]
    subscript = _subscript(w, attrs["axes"], attrs["decrease_axes"], starts, ends, steps)
    return source.call(
        loaded_ops.with_part, w.names[x], f"{source.literal(loaded_ops.AT)}[{subscript}]", value
    )


def _assert(w: CallWriter, operation: Operation, flag: Var, *_: Var) -> None:
    message = operation.attrs.get("struct_name", "/")
    message = "an assertion of the saved model failed" if message.startswith("/") else message
    with w.source.suite(f"if not {w.truth(flag)}"):
        w.source.do(f"raise ValueError({w.source.literal(message)})")


def _array_length(w: CallWriter, operation: Operation, items: Var) -> str:
    length, result = w.source.let(f"len({w.names[items]})"), operation.outputs[0]
    w.lengths[result] = w.names[items]
    if result not in w.changing:
        w.numbers.known[result] = [length]
    return w.source.call(
        paddle.full, w.source.literal(result.shape), length, w.source.literal("int64")
    )


def _array_write(w: CallWriter, operation: Operation, items: Var, item: Var, at: Var) -> None:
    name = w.names[operation.outputs[0]] = w.names[items]
    if w.lengths.get(at) == name and at not in w.changing:
        w.source.do(f"{name}.append({w.names[item]})")
    else:
        w.source.do(w.source.call(loaded_ops.write_item, name, w.integer(at), w.names[item]))
    w.lengths.clear()


def _array_pop(w: CallWriter, operation: Operation, items: Var) -> None:
    rest, item = operation.outputs
    w.names[rest], (name,) = w.names[items], w.declare([item])
    w.source.do(f"{name} = {w.names[items]}.pop({int(operation.attrs['index'])})")
    w.lengths.clear()


def _array_to_tensor(w: CallWriter, operation: Operation, items: Var) -> str:
    join = kernel_named("stack" if operation.attrs["use_stack"] else "concat").function
    return w.source.call(join, w.names[items], w.source.literal(int(operation.attrs["axis"])))


def _array_slice(w: CallWriter, operation: Operation, items: Var, start: Var, end: Var) -> str:
    return f"{w.names[items]}[{w.integer(start)}:{w.integer(end)}]"


def _array_item(w: CallWriter, operation: Operation, items: Var, at: Var) -> str:
    return f"{w.names[items]}[{w.integer(at)}]"


def _same(w: CallWriter, operation: Operation, x: Var, *_: Var) -> str:
    is_returned = any(var in operation.outputs for _, var in w.program.outputs)
    return w.passed([x])[0] + ".clone()" * is_returned


def _retired(function: Callable[..., Any], *attributes: str) -> Callable[..., str]:
    """The form of an op of Paddle 2 that has no eager function any more."""

    def expression(w: CallWriter, operation: Operation, *operands: Var) -> str:
        values = (w.source.literal(operation.attrs[name]) for name in attributes)
        return w.source.call(function, *(w.names[var] for var in operands), *values)

    return expression


def _select_input(w: CallWriter, operation: Operation, mask: Var, first: Var, other: Var) -> str:
    return f"({w.names[other]} if {w.truth(mask)} else {w.names[first]})"


def _increment(w: CallWriter, operation: Operation, x: Var) -> str:
    step = (int if x.dtype.is_integer else float)(operation.attrs["value"])
    return f"{w.names[x]} + {w.source.literal(step)}"


STATEMENTS: dict[str, Callable[..., None]] = {
    "builtin.split": _split,
    "assert": _assert,
    "array_write_": _array_write,
    "array_pop": _array_pop,
}
EXPRESSIONS: dict[str, Callable[..., str]] = {
    "builtin.combine": _combine,
    "builtin.slice": lambda w, op, vector: f"{w.names[vector]}[{int(op.attrs['index'])}]",
    "builtin.scratch": lambda w, op: "None",
    **dict.fromkeys(["full_int_array", "assign_value"], _listed),
    "full": _full,
    "slice": _slice,
    **dict.fromkeys(["set_value", "set_value_with_tensor"], _set_value),
    **dict.fromkeys(["assign", "assign_out", "assign_array", "share_data", "print"], _same),
    **dict.fromkeys(["memcpy", "memcpy_d2h", "memcpy_h2d"], _same),
    "increment": _increment,
    "select_input": _select_input,
    "legacy_matmul": _retired(loaded_ops.scaled_product, "transpose_x", "transpose_y", "alpha"),
    "matmul_with_flatten": _retired(loaded_ops.flat_product, "x_num_col_dims", "y_num_col_dims"),
    "lookup_table": _retired(loaded_ops.lookup, "padding_idx"),
    "create_array": lambda w, op: "[]",
    "array_length": _array_length,
    **dict.fromkeys(["array_read", "slice_array_dense"], _array_item),
    "slice_array": _array_slice,
    "array_to_tensor": _array_to_tensor,
}
