"""What running a kernel on made-up operands cannot tell about it."""

from collections.abc import Callable
from typing import Any

from oarlock.graph import DType
from oarlock.host.kernels import Kernel, attribute_positions
from oarlock.ops.calls import leaves
from oarlock.ops.operands import Operand

GETITEM, SETITEM = "Tensor._getitem_dygraph", "Tensor._setitem_dygraph"

GRAD_MODE = {"Tensor.contiguous": True, "Tensor.copy_": False}
"""Kernels that behave as under one grad mode, whichever is set."""

SCRATCH_RESULTS = {"batch_norm": slice(1, None), "einsum": slice(1, None), "rnn": slice(1, 2)}
"""Results that only the kernel's own gradient reads. They are recorded as None."""

UNVERSIONED = {
    *("batch_norm", "Tensor.copy_", "sgd_", "momentum_", "adam_", "adamw_", "merged_momentum_"),
    *("merged_adam_", "rmsprop_", "adagrad_", "lamb_"),
}
"""Kernels that write to a tensor and leave its `inplace_version` as it was."""

RESHAPES = {
    *("reshape", "view_shape", "flatten", "squeeze", "unsqueeze"),
    *("Tensor.detach", "Tensor._tensor_use_gpudnn"),
}
"""Views that keep the order of the elements."""

WINDOWS = RESHAPES | {
    *(GETITEM, "slice", "strided_slice", "index_select_strided", "unbind", "as_strided"),
    *("transpose", "diagonal", "tensor_unfold", "view_dtype", "as_real", "as_complex"),
}
"""Kernels whose result may lie within a larger piece of memory."""

_EVERY_AXIS = None

SIZED_BY_DATA: dict[str, tuple[int, ...] | None] = {
    **dict.fromkeys(
        [
            *("nonzero", "where_index", "masked_select", "bincount", "nms", "segment_pool"),
            *("reindex_graph", "graph_sample_neighbors", "weighted_sample_neighbors"),
            "class_center_sample",
        ],
        (0,),
    ),
    **dict.fromkeys(
        [
            *("multiclass_nms", "multiclass_nms3", "matrix_nms", "collect_fpn_proposals"),
            *("generate_proposals", "generate_proposals_v2", "distribute_fpn_proposals"),
        ],
        (-2,),  # The rows of their tables. A vector has a count for each image.
    ),
    **dict.fromkeys(
        [
            *("unique", "unique_consecutive", "repeat_interleave_with_tensor_index", "lstsq"),
            *("viterbi_decode", "range", "arange", "range_v2"),
        ],
        _EVERY_AXIS,
    ),
    "sequence_mask": (-1,),
}
"""The axes of each result whose sizes depend on the elements of the operands."""

# Tensor parameters that are read for sizes, like the numbers that `attribute_positions` finds.
_SIZE_PARAMETERS = {
    **dict.fromkeys(["arange", "range_v2"], (0, 1, 2)),
    **dict.fromkeys(["linspace", "logspace"], (2,)),
    **{f"{k}_interp": (1, 2, 3) for k in ("nearest", "linear", "bilinear", "bicubic", "trilinear")},
}


# The positions of the numbers of boxes in each image, and of the boxes that they must add up to.
_BOX_COUNTS = {
    **dict.fromkeys(["roi_align", "roi_pool", "psroi_pool", "collect_fpn_proposals"], (2, 1)),
    "multiclass_nms3": (2, 0),
    "reindex_graph": (2, 1),  # Of each node's neighbours.
    "distribute_fpn_proposals": (1, 0),
}


def _batch_norm_writes(args: tuple[Any, ...]) -> tuple[int, ...]:
    is_test, _, _, _, use_global_stats, trainable_statistics = args[5:]
    return () if use_global_stats or (is_test and not trainable_statistics) else (1, 2)


_WRITES: dict[str, Callable[[tuple[Any, ...]], tuple[int, ...]]] = {
    SETITEM: lambda _: (0,),
    "Tensor.copy_": lambda _: (0,),
    "batch_norm": _batch_norm_writes,
}

_DRAWS: dict[str, Callable[[tuple[Any, ...]], bool]] = {
    "dropout": lambda args: args[3] is not True,
    "rrelu": lambda args: args[3] is not True,
    "rnn": lambda args: args[12] is not True and args[5] != 0,
}


def is_in_place(kernel: Kernel) -> bool:
    """Whether the kernel writes to the operands that it returns."""
    return kernel.name.endswith("_") and not kernel.name.endswith("__")


def declared_writes(kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Operand]:
    """The operands that a kernel writes to although its name does not say so."""
    positions = _WRITES[kernel.name](args) if kernel.name in _WRITES else ()
    written = leaves([[args[position] for position in positions], kwargs.get("out")])
    return [operand for operand in written if isinstance(operand, Operand)]


def draws_numbers(kernel: Kernel, args: tuple[Any, ...]) -> bool:
    rule = _DRAWS.get(kernel.name.removesuffix("_"))
    return kernel.is_ordered and (rule is None or rule(args))


def size_operands(kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Operand]:
    """The operands whose few elements may decide the sizes of the results."""
    if kernel.name in (GETITEM, SETITEM):
        subscript = args[1] if isinstance(args[1], tuple) else (args[1],)
        return _operands([item for item in subscript if isinstance(item, slice)])
    sizes = [args[i] for i in _SIZE_PARAMETERS.get(kernel.name, ()) if i < len(args)]
    numbers = [args[i] for i in attribute_positions(kernel.name) if i < len(args)]
    numbers += [kwargs.get("axis"), kwargs.get("dim")]
    return _operands(sizes) + [x for x in _operands(numbers) if x.value.dtype.is_integer]


def counted_boxes(kernel: Kernel, args: tuple[Any, ...]) -> dict[Operand, Operand]:
    """The operand that each operand of counts describes."""
    positions = _BOX_COUNTS.get(kernel.name.removeprefix("legacy."))
    if positions is None or max(positions) >= len(args):
        return {}
    return dict(zip(*(_operands(args[position]) for position in positions), strict=False))


def is_sized_by_data(name: str, shape: tuple[int, ...], axis: int) -> bool:
    if name == "distribute_fpn_proposals" and shape[-1] == 1:  # The place of each box given.
        return False
    axes = SIZED_BY_DATA.get(name, ())
    return axes is None or axis in axes or axis - len(shape) in axes


def box_scores(kernel: Kernel, args: tuple[Any, ...]) -> Any:
    """Suppression compares each two boxes that score, so few should in a probe."""
    return args[1] if "_nms" in kernel.name and len(args) > 1 else None


def has_mask_subscript(kernel: Kernel, args: tuple[Any, ...]) -> bool:
    return kernel.name == GETITEM and any(x.value.dtype is DType.BOOL for x in _operands(args[1]))


def _operands(nest: Any) -> list[Operand]:
    return [leaf for leaf in leaves(nest) if isinstance(leaf, Operand)]
