"""The boxes that detectors lay over an image. Their other ops are host calls."""

from typing import Any

import numpy as np

from oarlock.graph import Shape, Value
from oarlock.host import eager
from oarlock.host.kernels import kernel_named
from oarlock.ops import primitives as p
from oarlock.ops.formulas.idioms import positions
from oarlock.ops.registry import define, formula, on_axis, only_if, shape_rule, with_legacy


@formula("legacy.anchor_generator")
def anchor_generator(x: Value, *pairs: Any) -> tuple[Value, Value]:
    """Every cell has the first one's anchors, moved by the strides."""
    stride = dict(zip(pairs[::2], pairs[1::2], strict=True)).get("stride", ())
    only_if(len(stride) == 2)
    cell = eager.filled([1] * 4, 0, x.dtype)
    anchors, variances = kernel_named("legacy.anchor_generator").function(cell, *pairs)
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


# Data decides the rows of a table of boxes, while a vector has a count for each image.
_ROWS = on_axis(-2)
_BOXES: dict[str, Any] = {"checks_its_sizes": True, "sized_by_data": _ROWS}

define(*with_legacy("yolo_box", "yolo_box_head", "yolo_box_post"), checks_its_sizes=True)
define(
    *with_legacy("roi_align", "roi_pool", "psroi_pool"),
    checks_its_sizes=True,
    counts=("boxes_num", "boxes"),
)
define(*with_legacy("nms"), sized_by_data=on_axis(0))
define(*with_legacy("matrix_nms"), "legacy.multiclass_nms", **_BOXES, scores="scores")
define(*with_legacy("multiclass_nms3"), **_BOXES, scores="scores", counts=("rois_num", "bboxes"))
define(*with_legacy("generate_proposals"), "legacy.generate_proposals_v2", **_BOXES)
define(
    *with_legacy("collect_fpn_proposals"),
    **_BOXES,
    counts=("multi_level_rois_num", "multi_level_scores"),
)
define(
    *with_legacy("distribute_fpn_proposals"),
    checks_its_sizes=True,
    # The table with one column has the place of each box that was given.
    sized_by_data=lambda shape, axis: shape[-1] != 1 and _ROWS(shape, axis),
    counts=("rois_num", "fpn_rois"),
)
define("yolo_loss", "legacy.yolov3_loss", safe_float=0.5)  # A box at 1 lies beyond the grid.
