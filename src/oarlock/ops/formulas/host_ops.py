"""The families of ops that have no formulas: linear algebra, statistics, sampling and graphs."""

from collections.abc import Sequence
from typing import Any

from oarlock.graph import Shape
from oarlock.ops.registry import SAFE, TOTAL, Arguments, define, on_axis, on_every_axis, with_legacy


def _check_pivots(lu: Any, pivots: Any, *_: Any) -> None:
    *batch, rows, columns = lu.shape
    if list(pivots.shape) != [*batch, min(rows, columns)]:
        raise IndexError(f"pivots of shape {pivots.shape} do not fit a matrix of {lu.shape}")
    if ((pivots < 1) | (pivots > rows)).numpy().any():
        raise IndexError(f"a pivot is not within 1..{rows}")


define("det", "slogdet", safety=SAFE | TOTAL)
define("cholesky", "inverse", "solve", "qr", "svd", "eigh", "matrix_power", "dist", safety=SAFE)
define(*with_legacy("lstsq"), sized_by_data=on_every_axis)
define(*with_legacy("lu_unpack", "lu_solve"), safe_integer=1)  # Pivots count from 1.
define("lu_unpack", check=_check_pivots)
define("lu_solve", check=lambda b, lu, pivots, _: _check_pivots(lu, pivots))
define("fft_c2c", "fft_c2r", "fft_r2c", safety=TOTAL)


def _ranks_fit_labels(shapes: Sequence[Shape]) -> bool:
    if len(shapes) != 3:
        return False
    scores, ranks, labels = shapes
    return len(ranks) == 2 and 0 not in ranks and (scores, labels) == (ranks, (ranks[0], 1))


define("accuracy", is_safe_at=_ranks_fit_labels)
define("cummax", "cummin", "logcumsumexp", "median", "nanmedian", "mode", safety=SAFE | TOTAL)
define("maxout", safety=SAFE)
define("unique", "unique_consecutive", safety=TOTAL, sized_by_data=on_every_axis)
define("legacy.unique", "legacy.unique_consecutive", sized_by_data=on_every_axis)
define(*with_legacy("bincount"), sized_by_data=on_axis(0))


def _spread_over_ranks(args: Arguments) -> str | None:
    return "`class_center_sample` is spread over several ranks" if args["nranks"] != 1 else None


define("uniform", "uniform_inplace", "gaussian", "gaussian_inplace", "exponential_", safety=SAFE)
define("truncated_gaussian_random", "randint", "randperm", "bernoulli", "poisson", safety=SAFE)
define("multinomial", "gumbel_softmax", safety=SAFE)
define("class_center_sample", sized_by_data=on_axis(0), refusal=_spread_over_ranks)
define("legacy.class_center_sample", sized_by_data=on_axis(0))

define(*with_legacy("segment_pool"), sized_by_data=on_axis(0), checks_its_sizes=True)
define("send_u_recv", "send_ue_recv", "send_uv", checks_its_sizes=True)
define("legacy.graph_send_ue_recv", "legacy.graph_send_uv", checks_its_sizes=True)
define("reindex_graph", sized_by_data=on_axis(0), counts=("count", "neighbors"))
define(
    *with_legacy("graph_sample_neighbors", "weighted_sample_neighbors"), sized_by_data=on_axis(0)
)
