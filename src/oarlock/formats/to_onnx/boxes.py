"""The ONNX forms of the ops with which detectors make, decode and sort boxes."""

import math
from typing import Any

import numpy as np

from oarlock.formats.to_onnx.nodes import NodeWriter
from oarlock.formats.to_onnx.rules import fixed, rule
from oarlock.formats.to_onnx.terms import Term
from oarlock.graph import DType, Node, Size, Value
from oarlock.graph.sizes import maximum, minimum, product
from oarlock.ops.registry import Options, only_if

_LARGEST_GROWTH = math.log(1000 / 16)  # Of a proposal over its anchor.


def _cells(like: Term, height: Size, width: Size) -> Term:
    """The x and y of each cell of a map, along the last of three axes."""
    xs = Term.range(like.w, width, like.dtype).unsqueeze(0, 2)
    ys = Term.range(like.w, height, like.dtype).unsqueeze(1, 2)
    return xs * [1, 0] + ys * [0, 1]


def _pair(like: Term, x: Size, y: Size) -> Term:
    return Term(like.w, like.w.integers([x, y]), DType.INT64).cast(like.dtype)


def _swapped(pairs: Term) -> Term:
    return pairs.part(1, 2).join(pairs.part(0, 1))


def _extents(boxes: Term, pixel: int) -> Term:
    """The width and height of boxes. `pixel` is 1 where both edges belong to a box."""
    return boxes.part(2, 4) - boxes.part(0, 2) + pixel


def _area(low: Term, high: Term, pixel: int) -> Term:
    return (high - low + pixel).where(high >= low, 0).reduce("Prod", -1)


def _moved(anchors: Term, shift: Term, growth: Term, pixel: int) -> Term:
    extents = _extents(anchors, pixel)
    centres, halves = anchors.part(0, 2) + extents * (shift + 0.5), extents * growth.op("Exp") / 2
    return (centres - halves).join(centres + halves - pixel)


@rule("yolo_box")
def yolo_box(w: NodeWriter, node: Node, x: Value, sizes: Value, options: Options) -> list[str]:
    fixed(vars(options))
    anchors, classes, has_iou = options.anchors, options.class_num, options.iou_aware
    stride, scale, power = options.downsample_ratio, options.scale_x_y, options.iou_aware_factor
    (images, _, height, width), count = x.shape, len(anchors) // 2
    whole = Term.of(w, x)
    fields = whole.part(count * has_iou, count * (has_iou + 5 + classes), 1)
    fields = fields.reshape(images, count, 5 + classes, height, width).transpose(0, 1, 3, 4, 2)
    confidence = fields.part(4, 5).op("Sigmoid")
    if has_iou:
        iou = whole.part(0, count, 1).unsqueeze(4).op("Sigmoid")
        confidence = confidence ** (1 - power) * iou**power
    image = _swapped(Term.of(w, sizes).cast(x.dtype)).unsqueeze(1, 2, 3)
    cell = image / _pair(whole, width, height)
    within = fields.part(0, 2).op("Sigmoid") * scale - (scale - 1) / 2
    centres = (_cells(whole, height, width) + within) * cell
    halves = fields.part(2, 4).op("Exp") * np.reshape(anchors, (-1, 1, 1, 2)) * cell / (2 * stride)
    low, high = centres - halves, centres + halves
    if options.clip_bbox:
        low, high = low.op("Max", 0), high.op("Min", image - 1)
    boxes = low.join(high)
    scores = fields.part(5, 5 + classes).op("Sigmoid") * confidence
    is_kept = confidence >= options.conf_thresh
    return [
        table.where(is_kept, 0).reshape(images, count * height * width, columns).name
        for table, columns in ((boxes, 4), (scores, classes))
    ]


@rule("prior_box")
def prior_box(w: NodeWriter, node: Node, x: Value, image: Value, options: Options) -> list[str]:
    fixed(vars(options))
    largest, is_ordered = options.max_sizes, options.min_max_aspect_ratios_order
    ratios = [1.0]
    for ratio in options.aspect_ratios:
        if all(abs(ratio - other) >= 1e-6 for other in ratios):
            ratios += [ratio, 1 / ratio] if options.flip else [ratio]
    shapes = []
    for position, side in enumerate(options.min_sizes):
        sides = [(side * ratio**0.5, side / ratio**0.5) for ratio in ratios]
        if largest:
            sides.insert(1 if is_ordered else len(sides), ((side * largest[position]) ** 0.5,) * 2)
        shapes += sides
    like, (height, width) = Term.of(w, x), x.shape[2:]
    extent = _pair(like, image.shape[3], image.shape[2])
    given = [options.step_w, options.step_h]
    steps = given if all(given) else extent / _pair(like, width, height)
    centres = ((_cells(like, height, width) + options.offset) * steps).unsqueeze(2)
    halves = np.array(shapes) / 2
    boxes = ((centres - halves) / extent).join((centres + halves) / extent)
    spreads = like.like(options.variances).expand(height, width, len(shapes), 4)
    return [(boxes.op("Clip", 0, 1) if options.clip else boxes).name, spreads.name]


@rule("box_coder")
def box_coder(w: NodeWriter, node: Node, priors: Value, spreads: Any, options: Options) -> str:
    targets, axis, pixel = options.target_box, options.axis, int(not options.box_normalized)
    only_if(options.code_type == "decode_center_size" and targets.rank == 3)
    scale = (options.variance or 1) if spreads is None else Term.of(w, spreads).unsqueeze(axis)
    deltas, anchors = Term.of(w, targets) * scale, Term.of(w, priors).unsqueeze(axis)
    return _moved(anchors, deltas.part(0, 2), deltas.part(2, 4), pixel).name


def _overlaps(boxes: Term, pixel: int) -> Term:
    """The intersection over the union of each two among the rows."""
    low, high = boxes.part(0, 2), boxes.part(2, 4)
    areas = _area(low, high, pixel)
    (low, other_low), (high, other_high) = ((x.unsqueeze(-2), x.unsqueeze(-3)) for x in (low, high))
    sides = high.op("Min", other_high) - low.op("Max", other_low) + pixel
    shared = sides.where((high >= other_low) & (other_high >= low), 0).reduce("Prod", -1)
    union = areas.unsqueeze(-1) + areas.unsqueeze(-2) - shared
    return shared.where(shared.equals(0), shared / union)


@rule("matrix_nms")
def matrix_nms(w: NodeWriter, node: Node, boxes: Value, scores: Value, options: Options) -> Any:
    fixed(vars(options))
    images, classes, places = scores.shape
    count = places if options.nms_top_k < 0 else minimum(places, options.nms_top_k)
    best, picks = Term.of(w, scores).highest(count)
    picks = picks + Term.range(w, images).unsqueeze(1, 2) * places
    rows = Term.of(w, boxes).reshape(-1, 4)
    ranks = Term.range(w, count)
    is_above = ranks.unsqueeze(1) > ranks
    overlaps = _overlaps(rows.op("Gather", picks), int(not options.normalized)).where(is_above, 0)
    worst = overlaps.reduce("Max", 3).unsqueeze(2)
    if options.use_gaussian:
        decays = ((worst * worst - overlaps * overlaps) * options.gaussian_sigma).op("Exp")
    else:  # A box that another covers exactly decays none.
        decays = ((1 - overlaps) / (1 - worst)).where(worst.like(1) > worst, 1)
    labels = Term.range(w, classes).unsqueeze(1)
    is_background = labels.equals(options.background_label)
    is_eligible = (best > options.score_threshold) & is_background.op("Not")
    decayed = (best * decays.where(is_above, 1).reduce("Min", 3)).where(is_eligible, -np.inf)
    total = classes * count
    kept = total if options.keep_top_k < 0 else minimum(total, options.keep_top_k)
    top, order = decayed.reshape(images, total).highest(kept)
    is_kept = top > options.post_threshold

    def chosen(table: Term) -> Term:
        return table.op("Compress", is_kept.reshape(-1)).unsqueeze(1)

    index = chosen(picks.reshape(images, total).op("GatherElements", order, axis=1))
    table = (
        chosen(order / maximum(count, 1))
        .cast(scores.dtype)
        .join(chosen(top), rows.op("GatherND", index))
    )
    counts = is_kept.cast(DType.INT32).reduce("Sum", 1)
    return [table.name, index.cast(DType.INT32).name, counts.name]


@rule("generate_proposals")
def proposals(w: NodeWriter, node: Node, scores: Value, deltas: Value, options: Options) -> Any:
    """Proposals for a fixed number of images, as detectors call it."""
    most_before, most_after = options.pre_nms_top_n, options.post_nms_top_n
    overlap, least, pixel = options.nms_thresh, options.min_size, options.pixel_offset
    images: Any = scores.shape[0]
    fixed(images, most_before, most_after, overlap, least, options.eta, pixel)
    only_if(options.eta >= 1 and overlap > 0 and scores.dtype is DType.FLOAT32)
    places = product(scores.shape[1:])
    count = places if most_before <= 0 else minimum(places, most_before)
    rois, chances, counts = [], [], []
    for image in range(images):
        ratings, moves, size = (
            Term.of(w, x).part(image, image + 1, 0) for x in (scores, deltas, options.im_shape)
        )
        best, picks = ratings.transpose(0, 2, 3, 1).reshape(-1).highest(count)
        moves = moves.transpose(0, 2, 3, 1)
        tables = Term.of(w, options.anchors), moves, Term.of(w, options.variances)
        starts, moves, spreads = (x.reshape(-1, 4).op("Gather", picks) for x in tables)
        moves, ends = moves * spreads, _swapped(size) - int(pixel)
        boxes = _moved(starts, moves.part(0, 2), moves.part(2, 4).op("Min", _LARGEST_GROWTH), pixel)
        boxes = boxes.op("Min", ends.join(ends)).op("Max", 0)
        is_large = _extents(boxes, pixel).reduce("Min", 1) >= max(least, 1)
        # Where no box is large enough, there is one of zeros.
        is_empty = is_large.cast(DType.INT64).reduce("Sum", 0, True).equals(0)
        is_empty = is_empty & (Term(w, w.size(places), DType.INT64) > 0)
        is_kept = is_large.join(is_empty)
        boxes = boxes.join(boxes.like([[0] * 4]), axis=0).op("Compress", is_kept, axis=0)
        best = best.join(best.like([0])).op("Compress", is_kept, axis=0)
        limits = w.integers([most_after if most_after > 0 else places]), np.float32(overlap)
        spans = (boxes + [0, 0, pixel, pixel]).unsqueeze(0)  # noqa: RUF005
        triples = w.op("NonMaxSuppression", spans.name, best.unsqueeze(0, 1).name, *limits)
        survivors = Term(w, triples, DType.INT64).part(2, 3)
        rois.append(boxes.op("GatherND", survivors))
        chances.append(best.op("Gather", survivors))
        counts.append(survivors.op("Shape").part(0, 1).cast(DType.INT32))
    return [first.join(*rest, axis=0).name for first, *rest in (rois, chances, counts)]


@rule("distribute_fpn_proposals")
def by_level(w: NodeWriter, node: Node, boxes: Value, counts: Any, options: Options) -> list[str]:
    only_if(counts is not None)
    first, last, pixel = options.min_level, options.max_level, options.pixel_offset
    reference, reference_scale = options.refer_level, options.refer_scale
    rois, ends = Term.of(w, boxes), Term.of(w, counts).cast(DType.INT64).op("CumSum", 0)
    scales = _area(rois.part(0, 2), rois.part(2, 4), pixel).op("Sqrt") / reference_scale + 1e-6
    levels = (scales.op("Log") / math.log(2) + reference).op("Floor").op("Clip", first, last)
    rows = Term.range(w, boxes.shape[0])
    images = (rows.unsqueeze(1) >= ends).cast(DType.INT64).reduce("Sum", 1)
    is_in = Term.range(w, counts.shape[0]).unsqueeze(1).equals(images)
    masks = [levels.equals(level) for level in range(first, last + 1)]
    head, *rest = (rows.op("Compress", mask, axis=0) for mask in masks)
    restore = rows.op("ScatterElements", head.join(*rest), rows).unsqueeze(1)
    return [
        *(rois.op("Compress", mask, axis=0).name for mask in masks),
        *((is_in & mask).cast(DType.INT32).reduce("Sum", 1).name for mask in masks),
        restore.cast(DType.INT32).name,
    ]
