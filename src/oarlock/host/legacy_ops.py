"""Translates a `.pdmodel` with Paddle's core, after rewriting the ops that the core would misread.

The core's translator drops every attribute that today's op lacks. A rule here says the same with
ops that it keeps, or raises NotImplementedError.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from paddle.base import core

_TYPES = core.VarDesc.VarType
_WIDER_THAN_FLOAT32 = (_TYPES.INT32, _TYPES.INT64, _TYPES.FP64)
_MOST_LISTED = 32  # The elements of a constant that are written out one by one.


def translate_legacy_program(source: str, target: str, release: str) -> None:
    """Writes the `.json` for a `.pdmodel` of a release such as "2.6.2". It may abort."""
    program = core.ProgramDesc(Path(source).read_bytes())
    writer = tuple(map(int, release.split(".")))
    for block in map(program.block, range(program.num_blocks())):
        for position in reversed(range(block.op_size())):
            op = _LegacyOp(block, position, writer)
            if rule := _RULES.get(op.desc.type()):
                rule(op)
        for desc in map(block.op, range(block.op_size())):
            # It adds the attributes that are newer than the file. The translator would take zeros.
            with contextlib.suppress(Exception):  # What else is wrong, the translator reports.
                desc.check_attrs()
    program.flush()
    core.serialize_pir_program(core.pir.translate_to_pir(program), target, True, False, True)


class _LegacyOp:
    """An op of a block, and the means to put others around it."""

    def __init__(self, block: Any, position: int, release: tuple[int, ...]) -> None:
        self.block, self.desc, self.release = block, block.op(position), release
        self.position = position  # Where the next new op goes.
        self._label = f"oarlock.{block.id}.{position}"

    def attr(self, name: str, default: Any = None) -> Any:
        return self.desc.attr(name) if self.desc.has_attr(name) else default

    def has(self, slot: str) -> bool:
        return slot in self.desc.input_names() and bool(self.desc.input(slot))

    def operand(self, slot: str = "X") -> Any:
        return self.block.find_var_recursive(self.desc.input(slot)[0].encode())

    def result(self) -> Any:
        return self.block.find_var_recursive(self.desc.output("Out")[0].encode())

    def variable(self, like: Any, shape: Sequence[int] | None = None) -> Any:
        count = 0
        while self.block.has_var(name := f"{self._label}.{count}".encode()):
            count += 1
        var = self.block.var(name)
        var.set_type(like.type())
        var.set_dtype(like.dtype())
        var.set_shape(like.shape() if shape is None else shape)
        return var

    def emit(self, kind: str, out: Any, attrs: dict[str, Any], **inputs: Any) -> Any:
        """Adds an op before this one, or after it once `redirected` has been called."""
        desc = self.block._insert_op(self.position)
        self.position += 1
        desc.set_type(kind)
        for slot, var in inputs.items():
            desc.set_input(slot, [var.name()])
        desc.set_output("Out", [out.name()])
        for name, value in attrs.items():
            if name == "values":
                desc._set_scalars_attr(name, [core.Scalar(item) for item in value])
            else:
                desc._set_attr(name, value)
        return out

    def redirected(self, shape: Sequence[int] | None = None) -> tuple[Any, Any]:
        """Gives the op a new result. Gives that, and the old one for later ops to compute."""
        out = self.result()
        inner = self.variable(out, shape)
        self.desc.set_output("Out", [inner.name()])
        self.position += 1
        return inner, out

    def remove(self) -> None:
        self.block._remove_op(self.position, self.position + 1)

    def become(self, kind: str, **attrs: Any) -> None:
        self.desc.set_type(kind)
        for name, value in attrs.items():
            self.desc._set_attr(name, value)

    def refuse(self, what: str) -> NoReturn:
        raise NotImplementedError(f"its op {self.desc.type()!r} has {what}, which is unsupported")


def _interpolation(op: _LegacyOp) -> None:
    scale = op.attr("scale", 0.0)
    if not op.has("Scale") and float(scale).is_integer():
        op.become(f"{op.desc.type()}_v2")
        op.desc.remove_attr("scale")
        op.desc._set_float32s_attr("scale", [scale] * 2 if scale > 0 else [])


def _expand(op: _LegacyOp) -> None:
    if not op.has("ExpandTimes") and not op.has("expand_times_tensor"):
        op.become("tile", repeat_times=op.attr("expand_times"))


def _flatten(op: _LegacyOp) -> None:
    if op.attr("axis") == 1:
        op.become("flatten_contiguous_range", start_axis=1, stop_axis=-1)


def _reduction(op: _LegacyOp) -> None:
    """Lists every axis under `reduce_all`, which overrides the axes."""
    if op.attr("reduce_all"):
        name = "axis" if op.desc.type() == "logsumexp" else "dim"
        op.desc._set_int32s_attr(name, list(range(len(op.operand().shape()))))


def _fill(op: _LegacyOp) -> None:
    """Keeps all the digits of a constant. `str_value` has them, and `value` is a float32."""
    text, out = op.attr("str_value"), op.result()
    if not text or op.has("ValueTensor") or out.dtype() not in _WIDER_THAN_FLOAT32:
        return
    number = float(text)
    if not math.isfinite(number):
        return
    if out.dtype() != _TYPES.FP64:  # Paddle 2 reads an integer by way of a double.
        is_exact = op.release < (2,) and text.lstrip("-").isdecimal()
        number = max(-(2**63), min(int(text if is_exact else number), 2**63 - 1))
    if number == float(np.float32(op.attr("value"))):
        return
    shape, dtype = op.attr("shape"), op.attr("dtype")
    is_fixed = not any(map(op.has, ("ShapeTensor", "ShapeTensorList", "Input")))
    if is_fixed and 0 < math.prod(shape) <= _MOST_LISTED:
        op.remove()
        op.emit("assign_value", out, {"dtype": dtype, "values": [number] * math.prod(shape)})
        op.block.op(op.position - 1)._set_int32s_attr("shape", shape)
        return
    op.become(op.desc.type(), value=0.0, str_value="")
    zeros, out = op.redirected()
    attrs = {"dtype": dtype, "values": [number], "shape": [1]}
    constant = op.emit("assign_value", op.variable(out, [1]), attrs)
    op.emit("elementwise_add", out, {"axis": -1}, X=zeros, Y=constant)


def _broadcast(op: _LegacyOp) -> None:
    """Unsqueezes the operand of lower rank, which begins at `axis`, for the axes that follow."""
    axis = op.attr("axis", -1)
    if axis == -1:
        return
    shapes = {slot: op.operand(slot).shape() for slot in ("X", "Y")}
    low, high = sorted(shapes, key=lambda slot: len(shapes[slot]))
    rank, spare = len(shapes[low]), len(shapes[high]) - len(shapes[low])
    if spare and not 0 <= axis <= spare:
        op.refuse(f"the axis {axis} for shapes {shapes['X']} and {shapes['Y']}")
    if rank and spare > axis >= 0:
        padded = op.variable(op.operand(low), [*shapes[low], *[1] * (spare - axis)])
        axes = list(range(rank, rank + spare - axis))
        op.emit("unsqueeze2", padded, {"axes": axes}, X=op.operand(low))
        op.desc.set_input(low, [padded.name()])
    op.desc._set_attr("axis", -1)


def _strided_slice(op: _LegacyOp) -> None:
    """Squeezes `decrease_axis`, the axes that had an index and not a slice."""
    if dropped := op.attr("decrease_axis"):
        whole, out = op.redirected([-1] * len(op.operand("Input").shape()))
        op.emit("squeeze2", out, {"axes": dropped}, X=whole)


def _has_options(op: _LegacyOp, **usual: float) -> bool:
    """Whether the op sets attributes that Paddle 2.5 made constants of."""
    return op.release < (2, 5) and any(op.attr(name, x) != x for name, x in usual.items())


def _relu6(op: _LegacyOp) -> None:
    if _has_options(op, threshold=6.0):
        op.become("brelu", t_min=0.0, t_max=op.attr("threshold"))


def _swish(op: _LegacyOp) -> None:
    if _has_options(op, beta=1.0):
        x, out, beta = op.operand(), op.result(), op.attr("beta")
        op.remove()
        scaled = op.emit("scale", op.variable(x), {"scale": beta}, X=x)
        gate = op.emit("sigmoid", op.variable(x), {}, X=scaled)
        op.emit("elementwise_mul", out, {}, X=x, Y=gate)


def _hard_swish(op: _LegacyOp) -> None:
    if _has_options(op, threshold=6.0, scale=6.0, offset=3.0):
        x, out = op.operand(), op.result()
        top, scale, offset = (
            op.attr("threshold", 6.0),
            op.attr("scale", 6.0),
            op.attr("offset", 3.0),
        )
        op.remove()
        shifted = op.emit("scale", op.variable(x), {"bias": offset}, X=x)
        clipped = op.emit("brelu", op.variable(x), {"t_min": 0.0, "t_max": top}, X=shifted)
        gate = op.emit("scale", op.variable(x), {"scale": 1 / scale}, X=clipped)
        op.emit("elementwise_mul", out, {}, X=x, Y=gate)


def _linspace(op: _LegacyOp) -> None:
    if op.attr("dtype") is None:
        op.desc._set_attr("dtype", int(op.operand("Start").dtype()))


def _pool(op: _LegacyOp) -> None:
    """Paddle 1 divides by the whole window even where `ceil_mode` takes it past the padding."""
    is_plain_average = op.attr("pooling_type") == "avg" and not op.attr("exclusive", True)
    has_window = not op.attr("global_pooling") and not op.attr("adaptive")
    if op.release < (2,) and is_plain_average and has_window and op.attr("ceil_mode"):
        op.refuse("`ceil_mode` without `exclusive`")


def _mish(op: _LegacyOp) -> None:
    """Paddle 1 takes `exp` for `softplus` below minus the threshold."""
    if op.release < (2,) and 0 < op.attr("threshold", 20.0) < 15:
        op.refuse("a low `threshold`")


def _renaming(**names: str) -> Callable[[_LegacyOp], None]:
    def rule(op: _LegacyOp) -> None:
        for old, new in names.items():
            if op.attr(new) is None and op.attr(old) not in (None, []):
                op.desc._set_attr(new, op.attr(old))

    return rule


def _requiring(*absent: str, **usual: Any) -> Callable[[_LegacyOp], None]:
    """A rule that refuses operands and attributes which the translator would drop."""

    def rule(op: _LegacyOp) -> None:
        for slot in filter(op.has, absent):
            op.refuse(f"the operand {slot!r}")
        for name, value in usual.items():
            if op.attr(name, value) != value:
                op.refuse(f"{op.attr(name)!r} as its `{name}`")

    return rule


def _unique(op: _LegacyOp) -> None:
    if not op.attr("is_sorted"):
        op.refuse("its result in the order of appearance")


_REDUCTIONS = ("sum", "mean", "max", "min", "prod", "all", "any", "amax", "amin")
_ARITHMETIC = ("add", "sub", "mul", "div", "max", "min", "pow", "mod", "floordiv", "fmax", "fmin")
_COMPARISONS = ("equal", "not_equal", "less_than", "less_equal", "greater_than", "greater_equal")
_CONVOLUTIONS = ("conv2d", "depthwise_conv2d", "conv3d", "conv2d_transpose")
_RULES: dict[str, Callable[[_LegacyOp], None]] = {
    **dict.fromkeys(["nearest_interp", "bilinear_interp"], _interpolation),
    "expand": _expand,
    "flatten2": _flatten,
    "top_k": lambda op: op.become("top_k_v2", axis=-1, largest=True, sorted=True),
    **{f"reduce_{name}": _reduction for name in _REDUCTIONS},
    **dict.fromkeys(["logsumexp", "frobenius_norm"], _reduction),
    **dict.fromkeys(["fill_constant", "fill_constant_batch_size_like"], _fill),
    **{f"elementwise_{name}": _broadcast for name in _ARITHMETIC},
    **dict.fromkeys(_COMPARISONS, _broadcast),
    "strided_slice": _strided_slice,
    "relu6": _relu6,
    "swish": _swish,
    "hard_swish": _hard_swish,
    "mish": _mish,
    "linspace": _linspace,
    **dict.fromkeys(["pool2d", "pool3d"], _pool),
    **dict.fromkeys(["roll", "flip"], _renaming(dims="axis")),
    "trace": _renaming(dim1="axis1", dim2="axis2"),
    "unique": _unique,
    **dict.fromkeys(
        [*_CONVOLUTIONS, "depthwise_conv2d_transpose"], _requiring("Bias", "ResidualData")
    ),
    "matmul": _requiring(head_number=1, fused_reshape_Out=[], fused_transpose_Out=[]),
    "roi_align": _requiring("RoisLod"),
    "uniform_random": _requiring(diag_num=0),
}
