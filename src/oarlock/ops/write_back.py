"""The kernel calls that carry a write to a view over to its base."""

from dataclasses import replace
from typing import Any

from oarlock.graph import DType, sizes
from oarlock.host.eager import PADDLE_DTYPES, place_of
from oarlock.host.kernels import GETITEM, SETITEM, PaddleOp, kernel_named
from oarlock.ops import primitives as p
from oarlock.ops.calls import leaves, map_nest
from oarlock.ops.formulas import op_def
from oarlock.ops.inference.recording import record
from oarlock.ops.operands import Operand, Recording, Result, Scalar, ViewCall
from oarlock.ops.subscripts import slices_in
from oarlock.ops.taping import cut, on_tape_of

_INVERSES = {"as_real": "as_complex", "as_complex": "as_real"}


def write_through(view: ViewCall, base: Operand, part: Operand) -> Operand:
    """The contents of `base` after `part` is written to a view of it.

    As in eager, the base keeps its place on the tape: such a write passes no gradient to `part`.
    A slice of everything is the exception, since it has the very place of its base.
    """
    if view.is_whole:
        return part
    contents = _written_back(view, base, part)
    if contents.value.shape != base.value.shape:
        contents = replace(contents, value=p.broadcast.emit(contents.value, shape=base.value.shape))
    return on_tape_of(base, replace(base, value=contents.value, stop_gradient=True))


def _record_untaped(op: PaddleOp, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Recording:
    def untaped(leaf: Any) -> Any:
        return cut(leaf) if type(leaf) is Operand and not leaf.stop_gradient else leaf

    return record(op, map_nest(untaped, args), map_nest(untaped, kwargs), False)


def _has_varying_bounds(subscript: Any) -> bool:
    """Whether a slice bound varies. The part's made-up size then need not fit a probe's bounds."""
    return any(type(bound) in (Operand, Scalar) for bound in leaves(slices_in(subscript)))


def _written_back(view: ViewCall, base: Operand, part: Operand) -> Operand:
    def run(name: str, *args: Any) -> Operand:
        recording = _record_untaped(kernel_named(name), args, {})
        return next(iter(recording.writes.values()), None) or recording.result.operand

    name, named, shape = view.op.name, view.arguments, list(base.value.shape)
    if 0 in part.value.shape:
        return base
    if op_def(name).is_reshape:
        # A size from data was made up anew for `base`, and its hint may not fit `part`.
        return run("reshape", part, list(view.base.value.shape))
    if name == GETITEM and not _has_varying_bounds(subscript := named["subscript"]):
        return run(SETITEM, Operand(base.value, None, base.stop_gradient), subscript, part)
    if name == "transpose":
        order = [axis % len(shape) for axis in named["perm"]]
        return run("transpose", part, [order.index(axis) for axis in range(len(order))])
    if name == "view_dtype":
        return run(name, run("Tensor.contiguous", part), PADDLE_DTYPES[base.value.dtype])
    if name in _INVERSES:
        return run(_INVERSES[name], run("Tensor.contiguous", part))
    if name == "real":
        return run("complex", part, run("imag", base))
    if name == "imag":
        return run("complex", run("real", base), part)

    # Any other view, taken of the elements' own positions, says where each of its elements goes.
    int64, place = PADDLE_DTYPES[DType.INT64], place_of(base.device)
    bounds = [run("full", [1], bound, int64, place) for bound in (0, sizes.product(shape), 1)]
    positions = run("Tensor.clone", run("reshape", run("arange", *bounds, int64, place), shape))
    args, kwargs = map_nest(lambda x: positions if x is view.base else x, (view.args, view.kwargs))
    if name == "as_strided" and (offset := named["offset"]) is not None:  # It is in bytes.
        args = (*args[:-1], offset // base.value.dtype.itemsize * DType.INT64.itemsize)
    taken = _record_untaped(view.op, args, kwargs).result
    results = [x for x in leaves(taken) if type(x) is Result]
    flat, where, what = (
        run("reshape", x, [-1]) for x in (base, results[view.position].operand, part)
    )
    if what.value.shape != where.value.shape:  # One size from data, which was made up twice.
        what = replace(what, value=p.broadcast.emit(what.value, shape=where.value.shape))
    return run("reshape", run("index_put", flat, [where], what, False), shape)
