"""What running a kernel on made-up operands cannot tell about it, kernel by kernel."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

from oarlock.host.kernels import GETITEM, SETITEM
from oarlock.ops import hazards
from oarlock.ops.subscripts import picks_after_new_axis, picks_from_reversed, slices_in

Args: TypeAlias = tuple[Any, ...]
AxisTest: TypeAlias = Callable[[tuple[int, ...], int], bool]


def _nothing(args: Args) -> None:
    return None


@dataclass(frozen=True)
class Traits:
    """Declared facts about a kernel. A function of `Args` gets the positional arguments."""

    # Its effects.
    grad_mode: bool | None = None  # The mode that it behaves as under, whichever is set.
    writes: Callable[[Args], Any] = _nothing  # What it writes although its name does not say so.
    is_versioned: bool = True  # A write raises the tensor's `inplace_version`.
    draws: Callable[[Args], bool] | None = None  # Whether this call of a random kernel is random.
    # The positions of operands of which none gets a gradient unless all need one.
    learn_together: tuple[int, ...] = ()
    tapes_first: bool = False  # Its backward kernel fails unless the first operand is on the tape.

    # Its results.
    is_window: bool = False  # They may lie within a larger piece of memory.
    copies_if_needed: bool = False  # They give a view where the strides allow it, else a copy.
    is_reshape: bool = False  # They are views that keep the order of the elements.
    scratch: slice | None = None  # Those that only its own gradient reads. They become None.
    sized_by_data: AxisTest | None = None  # Whether data decides this axis of a result so shaped.
    sizes: Callable[[Args], Any] = _nothing  # The tensors that it reads for sizes.

    # What a probe must mind, or the process may die.
    check: Callable[..., None] | None = None  # Raises what the kernel should, in host calls too.
    refusal: Callable[[Args], str | None] = _nothing  # Why this call must not be tried at all.
    safe_integer: int | None = None  # What made-up tensors must be filled with.
    safe_float: float | None = None
    checks_its_sizes: bool = False  # It is worth trying with indices of sizes that may not fit.
    counts: tuple[int, int] | None = None  # The positions of counts, and of the rows counted.
    scores: int | None = None  # The position of the scores of boxes, of which few should be high.
    stand_in: str | None = None  # A faster kernel to try, with the same arguments and result types.


_DECLARED: list[tuple[str, dict[str, Any]]] = []


@cache
def traits_of(kernel: str) -> Traits:
    matches = [facts for pattern, facts in _DECLARED if re.fullmatch(pattern, kernel)]
    return Traits(**{name: fact for facts in matches for name, fact in facts.items()})


def _declare(pattern: str, legacy: bool = False, **facts: Any) -> None:
    """Gives traits to the kernels whose names match, and with `legacy` to their old forms."""
    _DECLARED.append((rf"(legacy\.)?({pattern})" if legacy else pattern, facts))


def _axis(which: int) -> AxisTest:
    return lambda shape, axis: which in (axis, axis - len(shape))


def _every_axis(shape: tuple[int, ...], axis: int) -> bool:
    return True


# Views and copies.

_declare(
    "reshape|view_shape|flatten|squeeze|unsqueeze|Tensor.detach|Tensor._tensor_use_gpudnn",
    is_window=True,
    is_reshape=True,
)
_declare(
    "slice|strided_slice|index_select_strided|unbind|as_strided|transpose|diagonal|tensor_unfold"
    "|view_dtype|as_real|as_complex",
    is_window=True,
)
_declare("reshape|flatten|Tensor.contiguous", copies_if_needed=True)
_declare("Tensor.contiguous", grad_mode=True)
_declare("Tensor.copy_", grad_mode=False, writes=lambda args: args[0], is_versioned=False)


# Indices.


def _unsafe_read(args: Args) -> str | None:
    return "a tensor index stands beside a reversed slice" if picks_from_reversed(args[1]) else None


def _unsafe_write(args: Args) -> str | None:
    if picks_after_new_axis(args[1]):
        return "a tensor index stands after `None` in a write"
    return _unsafe_read(args)


_SUBSCRIPT: dict[str, Any] = {
    "sizes": lambda args: slices_in(args[1]),
    "check": hazards.check_subscript,
}
_declare(GETITEM, **_SUBSCRIPT, refusal=_unsafe_read, is_window=True)
_declare(SETITEM, **_SUBSCRIPT, refusal=_unsafe_write, writes=lambda args: args[0])
_declare("index_put_?", check=hazards.check_index_put)
_declare("take_along_axis", check=hazards.check_places)
_declare("put_along_axis_?", check=lambda x, at, _, axis, *rest: hazards.check_places(x, at, axis))


# Sizes that come from tensors.

_declare("nonzero|where_index|masked_select|bincount", legacy=True, sized_by_data=_axis(0))
_declare(
    "unique|unique_consecutive|repeat_interleave_with_tensor_index|lstsq|range(_v2)?",
    legacy=True,
    sized_by_data=_every_axis,
)
_declare("sequence_mask", legacy=True, sized_by_data=_axis(-1))
_declare("arange|range_v2", sized_by_data=_every_axis, sizes=lambda args: args[:3])
_declare("linspace|logspace", sizes=lambda args: args[2:3])
_declare("(nearest|linear|bilinear|bicubic|trilinear)_interp", sizes=lambda args: args[1:4])


# Arithmetic and linear algebra.

_declare(".*(div|remainder|mod).*", safe_integer=1)
_declare("lu_unpack_?|lu_solve", legacy=True, safe_integer=1)  # Pivots count from 1.
_declare("lu_unpack_?", check=hazards.check_pivots)
_declare("lu_solve", check=lambda b, lu, pivots, _: hazards.check_pivots(lu, pivots))
_declare("einsum", scratch=slice(1, None))


# Layers and optimizers.


def _updated_statistics(args: Args) -> Args:
    is_test, _, _, _, use_global_stats, trainable_statistics = args[5:]
    return () if use_global_stats or (is_test and not trainable_statistics) else args[1:3]


def _spread_over_ranks(args: Args) -> str | None:
    return "`class_center_sample` is spread over several ranks" if args[5] != 1 else None


_declare("conv[23]d|depthwise_conv2d", check=hazards.check_windows)
_declare(
    "depthwise_conv[23]d_bias",
    check=lambda x, weight, _, *options: hazards.check_windows(x, weight, *options),
)
_declare("batch_norm", writes=_updated_statistics, is_versioned=False, scratch=slice(1, None))
_declare("batch_norm", learn_together=(3, 4))
_declare("instance_norm", learn_together=(1, 2), tapes_first=True)
_declare("(dropout|rrelu)_?", draws=lambda args: args[3] is not True)
_declare("rnn_?", draws=lambda args: args[12] is not True and args[5] != 0, scratch=slice(1, 2))
_declare("class_center_sample", legacy=True, sized_by_data=_axis(0))
_declare("class_center_sample", refusal=_spread_over_ranks)
_declare("(sgd|(merged_)?(momentum|adam)|adamw|rmsprop|adagrad|lamb)_", is_versioned=False)


# Sequences. These kernels read the last step of each, so a length must not be 0.


def _needing_lengths(kernel: str) -> Callable[[Args], str | None]:
    reason = f"`{kernel}` is given no lengths"
    return lambda args: reason if any(x is None for x in args[2:4]) else None


_declare("warpctc|warprnnt|edit_distance|viterbi_decode", legacy=True, safe_integer=1)
_declare("warpctc", refusal=_needing_lengths("warpctc"))
_declare("edit_distance", refusal=_needing_lengths("edit_distance"))
_declare("viterbi_decode", legacy=True, sized_by_data=_every_axis)


# Graphs.

_declare("segment_pool", legacy=True, sized_by_data=_axis(0), checks_its_sizes=True)
_declare(".*send_u.*", checks_its_sizes=True)
_declare("reindex_graph", sized_by_data=_axis(0), counts=(2, 1))
_declare("(graph|weighted)_sample_neighbors", legacy=True, sized_by_data=_axis(0))


# Detection. Data decides the rows of a table of boxes, while a vector has a count for each image.

_ROWS = _axis(-2)

_declare(".*(roi_|_nms|proposals|yolo_box).*", checks_its_sizes=True)
_declare("roi_align|roi_pool|psroi_pool", legacy=True, counts=(2, 1))
_declare("nms", legacy=True, sized_by_data=_axis(0))
_declare("multiclass_nms|matrix_nms", legacy=True, sized_by_data=_ROWS, scores=1)
_declare("multiclass_nms3", legacy=True, sized_by_data=_ROWS, scores=1, counts=(2, 0))
_declare("generate_proposals(_v2)?", legacy=True, sized_by_data=_ROWS)
_declare("collect_fpn_proposals", legacy=True, sized_by_data=_ROWS, counts=(2, 1))
_declare(
    "distribute_fpn_proposals",
    legacy=True,
    # The table with one column has the place of each box that was given.
    sized_by_data=lambda shape, axis: shape[-1] != 1 and _ROWS(shape, axis),
    counts=(1, 0),
)
# A box at 1 lies beyond the last cell of the grid.
_declare("yolo_loss|yolov3_loss", legacy=True, safe_float=0.5)

# Its time grows with the square of the axis, which is hours at the sizes that saving makes up.
_declare("log_softmax", stand_in="softmax")
