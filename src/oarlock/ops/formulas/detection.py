"""The boxes that detectors lay over an image. Their other ops are host calls."""

from typing import Any

import numpy as np

from oarlock.graph import Shape, Value
from oarlock.host import eager
from oarlock.host.kernels import kernel_named
from oarlock.ops import primitives as p
from oarlock.ops.formula_table import formula, only_if, shape_rule
from oarlock.ops.formulas.idioms import positions


@formula("legacy.anchor_generator")
def anchor_generator(x: Value, *options: Any) -> tuple[Value, Value]:
    """Every cell has the first one's anchors, moved by the strides."""
    stride = dict(zip(options[::2], options[1::2], strict=True)).get("stride", ())
    only_if(len(stride) == 2)
    cell = eager.filled([1] * 4, 0, x.dtype)
    anchors, variances = kernel_named("legacy.anchor_generator").function(cell, *options)
    shape = (*x.shape[2:], *anchors.shape[2:])
    boxes = p.constant(anchors.numpy(), x.dtype)
    for axis, step in enumerate(([0, 1, 0, 1], [1, 0, 1, 0])):
        steps = p.constant(np.reshape(step, (1, 1, 1, 4)) * np.tile(stride, 2), x.dtype)
        boxes = boxes + p.cast(positions(shape, axis), x.dtype) * steps
    return p.broadcast(boxes, shape), p.broadcast(p.constant(variances.numpy(), x.dtype), shape)


@shape_rule("yolo_box")
def yolo_shapes(x: Value, sizes: Value, anchors: Any, classes: int, *_: Any) -> list[Shape]:
    count = len(anchors) // 2 * x.shape[2] * x.shape[3]
    return [(x.shape[0], count, 4), (x.shape[0], count, classes)]


@shape_rule("roi_align")
def aligned_shape(x: Value, boxes: Value, _: Any, height: int, width: int, *__: Any) -> list[Shape]:
    return [(boxes.shape[0], x.shape[1], height, width)]
