"""The ONNX forms of interpolation."""

from typing import Any

import numpy as np

from oarlock.formats.files.program import INTERPOLATIONS
from oarlock.formats.to_onnx.images import in_layout
from oarlock.formats.to_onnx.nodes import NodeWriter
from oarlock.formats.to_onnx.rules import rule
from oarlock.formats.to_onnx.terms import Term
from oarlock.graph import DType, Node, Value
from oarlock.graph.sizes import bounds, equal, minimum
from oarlock.ops.formulas.arguments import spatial_axes
from oarlock.ops.formulas.sliding import spatial_shape
from oarlock.ops.registry import Options, only_if

_EXACT_SCALES = [2.0**power for power in range(-5, 6)]
_ROUNDING = 2.0**-24  # The most by which rounding to float32 changes a number, relatively.


class _Sides:
    """The sides of an image before and after, and the scales if those were given, as vectors."""

    def __init__(self, w: NodeWriter, node: Node, x: Value, options: Options) -> None:
        size, size_list, layout = options.out_size, options.size_tensor, options.data_format
        scale_tensor, scales = options.scale_tensor, options.scale
        self.before, self.after = spatial_shape(x, layout), spatial_shape(node.output, layout)
        self.old = Term(w, w.integers(self.before), DType.INT64)
        self.scales: Term | None = None
        self.constants: list[float] = []
        count = len(self.before)
        if size_list or size is not None or (scale_tensor is None and not scales):
            given = [options.out_d, options.out_h, options.out_w]
            wanted = w.vector(size_list or (given[-count:] if size is None else size))
            self.new = Term(w, wanted, DType.INT64)
            return
        if scale_tensor is None:
            factors = w.coordinates([w.number(scale, DType.FLOAT64) for scale in scales])
            if all(isinstance(scale, int | float) for scale in scales):
                self.constants = scales * (count // len(scales))
        else:
            factors = w.cast(scale_tensor, DType.FLOAT64)
        self.scales = Term(w, factors, DType.FLOAT64).expand(count)
        if node.binds:
            self.new = (self.old.cast(DType.FLOAT64) * self.scales).cast(DType.INT64)
        else:
            self.new = Term(w, w.integers(self.after), DType.INT64)

    def are_kept(self) -> Term:
        """Whether the image keeps its size. Eager then copies it, whatever the scale."""
        return (self.new - self.old).op("Abs").reduce("Sum", 0).equals(0)

    def scale_exactly(self) -> bool:
        """Whether each side changes by a power of two, so that no coordinate is rounded."""
        if self.scales is not None:
            return bool(self.constants) and set(self.constants) <= set(_EXACT_SCALES)
        ratios = [scale.as_integer_ratio() for scale in _EXACT_SCALES]
        sides = zip(self.before, self.after, strict=True)
        return all(any(old * up == new * down for up, down in ratios) for old, new in sides)

    def have_short_scales(self) -> bool:
        """Whether float32 multiplies the sides by the scales with no rounding."""
        return bool(self.constants) and all(scale * 64 % 1 == 0 for scale in self.constants)

    def factors(self, scales: Term) -> str:
        """The scales for `Resize`, which multiplies the sides in float32, and not in float64.

        So a scale is moved by the last bit or two where the size might come out otherwise.
        """
        if not self.have_short_scales():
            old, new = self.old.op("Max", 1).cast(scales.dtype), self.new.cast(scales.dtype)
            scales = scales.op("Max", new / old * (1 + 1.01 * _ROUNDING))
            scales = scales.op("Min", (new + 1) / old * (1 - 2.01 * _ROUNDING))
        elif not self.may_be_kept():
            return scales.w.constant(np.array([1, 1, *self.constants], "float32"))
        scales = scales.like(1).where(self.are_kept(), scales)
        return scales.like([1, 1]).join(scales).cast(DType.FLOAT32).name

    def may_be_kept(self) -> bool:
        """Whether the size may stay. A larger scale keeps only a side of 1, copied anyway."""
        verdicts = (equal(*pair).decided() for pair in zip(self.before, self.after, strict=True))
        return False not in verdicts and all(1 <= scale < 1.5 for scale in self.constants)


def _nearest(x: Term, axes: range, sides: _Sides, aligns: bool) -> str:
    """Nearest pixels by gathers. `Resize` divides where eager multiplies, and may pick another."""
    w = x.w
    old, new = sides.old.cast(DType.FLOAT32), sides.new.cast(DType.FLOAT32)
    if aligns:
        ratios = (old - 1) / (new - 1).op("Max", 1)
    elif sides.scales is None:
        ratios = old / new
    else:
        ratios = old.like(1).where(sides.are_kept(), sides.scales.op("Reciprocal").cast(old.dtype))
    for at, axis in enumerate(axes):
        count = sides.new.op("Gather", at).name
        steps = Term(w, w.op("Range", w.size(0), count, w.size(1)), DType.INT64)
        source = steps.cast(ratios.dtype) * ratios.op("Gather", w.size(at))
        index = (source + 0.5 if aligns else source).cast(DType.INT64)
        x = x.op("Gather", index.op("Min", sides.before[at] - 1), axis=axis)
    return x.name


@rule(*INTERPOLATIONS)
def interpolation(w: NodeWriter, node: Node, x: Value, options: Options) -> str:
    layout, method, aligns = options.data_format, options.interp_method, options.align_corners
    sides, axes = _Sides(w, node, x, options), spatial_axes(x, layout)
    is_wide = x.dtype in (DType.FLOAT64, DType.INT64)  # ONNX Runtime resizes neither.
    if method == "nearest" and (aligns or is_wide or not sides.scale_exactly()):
        return _nearest(Term.of(w, x), axes, sides, aligns)
    only_if(not is_wide)
    has_formula = x.dtype is DType.FLOAT32 and (sides.scales is None or sides.constants)
    if has_formula and (method != "linear" or bounds(sides.after[0])[0] > 1):
        # The formula takes any scale just as eager does.
        only_if(aligns or sides.scales is None or sides.have_short_scales())
        # ONNX Runtime's optimiser would fold the transpositions into a `Resize` that it lacks.
        only_if(method != "bicubic" or not layout.endswith("C"))
    attributes: dict[str, Any] = {"mode": "linear"}
    # They differ for a result of one element, which only eager's bilinear takes from the start.
    centred = "pytorch_half_pixel" if method == "bilinear" else "half_pixel"
    grid = centred if options.align_mode == 0 else "asymmetric"
    if method == "nearest":
        attributes, grid = {"mode": "nearest", "nearest_mode": "floor"}, "asymmetric"
    elif method == "bicubic":
        only_if(aligns or 1 not in sides.after)
        attributes, grid = {"mode": "cubic"}, "half_pixel"
    attributes["coordinate_transformation_mode"] = "align_corners" if aligns else grid

    def resize(image: str) -> str:
        if sides.scales is not None and not aligns:
            return w.op("Resize", image, None, sides.factors(sides.scales), **attributes)
        shape = w.op("Concat", w.slice(w.op("Shape", image), [0], [0], [2]), sides.new.name, axis=0)
        return w.op("Resize", image, None, None, shape, **attributes)

    result = in_layout(w, x, layout, resize)
    if method == "bicubic" and not aligns:  # Eager takes a single element from before the start.
        for axis in axes:
            if bounds(node.output.shape[axis])[0] < 2:
                least = w.size(minimum(x.shape[axis], 2))
                fits = w.op("GreaterOrEqual", w.axis_size(result, axis), least)
                w.check(fits, "the model needs a bicubic result with sides of at least 2")
    return result
