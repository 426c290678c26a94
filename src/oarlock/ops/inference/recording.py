"""Turns the call of a kernel into a node, with the types and aliasing that eager would give."""

from dataclasses import replace
from typing import Any

from oarlock.graph import Polynomial, TensorType, Value, current_builder, sizes
from oarlock.host.collectives import Collective, filled_by
from oarlock.host.kernels import GETITEM, PaddleOp, attribute_positions
from oarlock.ops import primitives as p
from oarlock.ops.calls import PaddleCall, Slot, call, called_name, leaves, map_nest, operands_in
from oarlock.ops.constant_values import known_elements
from oarlock.ops.formulas import op_def
from oarlock.ops.inference.probing import Probe, ProbedTensor, ProbeResult
from oarlock.ops.inference.result_shapes import result_shapes
from oarlock.ops.operands import KernelRaises, Operand, Recording, Result, Scalar, Unrecordable
from oarlock.ops.subscripts import gives_a_view
from oarlock.ops.taping import (
    all_or_none_taped,
    cut,
    detached,
    has_sparse_gradient,
    is_overwritten,
    mark_recorded_call,
    on_tape_of,
)


def record(
    op: PaddleOp, args: tuple[Any, ...], kwargs: dict[str, Any], grad_enabled: bool
) -> Recording:
    """Adds the call to the current builder, or raises Unrecordable and adds nothing.

    A call that only hands back its argument adds no node, and `Tensor.detach` at most a `detach`.
    """
    if op.name == "Tensor.detach" and len(args) == 1:
        (x,) = args
        return Recording(Result(cut(x), view_of=x))
    if op.name == "Tensor._tensor_use_gpudnn":  # It only picks among kernels for a GPU.
        x, *_ = args
        return Recording(Result(replace(x), view_of=x))
    if type(op) is Collective:
        return _record_collective(op, args, kwargs)
    if op.name == "as_strided":
        _check_window(*args)
    if has_sparse_gradient(op, args) and grad_enabled:
        _check_sparse_table(op.bind(args)["weight"])
    if kwargs.get("out") is not None and grad_enabled:
        _check_untaped(op, operands_in((args, kwargs)))
    definition = op_def(op.name)
    if definition.grad_mode is not None:
        grad_enabled = definition.grad_mode
    if grad_enabled and definition.learn_together:
        args = all_or_none_taped(op.bind(args), definition.learn_together)
    elements = {x: known_elements(x.value) for x in _size_operands(op, args, kwargs)}
    return _record_probed(Probe(op, args, kwargs, grad_enabled, elements))


def _size_operands(op: PaddleOp, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Operand]:
    """The operands whose few elements may decide the sizes of the results."""
    numbers = [args[i] for i in attribute_positions(op.name) if i < len(args)]
    numbers += [kwargs.get("axis"), kwargs.get("dim")]
    integers = [x for x in operands_in(numbers) if x.value.dtype.is_integer]
    size_arguments = op_def(op.name).sizes
    return operands_in(size_arguments and size_arguments(op.bind(args))) + integers


def _record_probed(probe: Probe) -> Recording:
    outcome = probe.outcome
    returned = leaves(outcome.result)
    positions = tuple(i for i, leaf in enumerate(returned) if _is_new(leaf, outcome))
    values: dict[int, Value] = {}
    writes: dict[Operand, Operand] = {}
    if positions or outcome.writes or probe.op.is_ordered:
        outputs = _add_node(probe, outcome, positions)
        values = dict(zip(positions, outputs, strict=False))
        for (index, after), value in zip(
            outcome.writes.items(), outputs[len(positions) :], strict=True
        ):
            old = probe.operands[index]
            new = replace(old, value=value, stop_gradient=after.stop_gradient)
            writes[old] = new if probe.grad_enabled else on_tape_of(old, new)
    count = iter(range(len(returned)))

    def result(leaf: Any) -> Any:
        position = next(count)
        if type(leaf) is not ProbedTensor:
            return leaf
        same_as, view_of = (
            None if index is None else probe.operands[index]
            for index in (leaf.same_as, leaf.view_of)
        )
        if same_as is not None:
            return Result(writes.get(same_as, same_as), same_as=same_as)
        if position not in values:  # Another tensor on the memory that was written.
            assert view_of is not None
            return Result(writes[view_of], same_as=view_of)
        operand = Operand(values[position], leaf.strides, leaf.stop_gradient, leaf.device)
        # An empty result has no memory to tell by, but this one is empty only at the hints.
        if 0 in leaf.shape and 0 not in operand.value.shape and _takes_a_view(probe):
            view_of = probe.args[0]
        # Even under no_grad a slice of everything is on the tape, but only the hints made it one.
        if view_of and not probe.grad_enabled and operand.value.shape != view_of.value.shape:
            operand = cut(operand)
        return Result(operand, view_of=view_of)

    return Recording(map_nest(result, outcome.result), writes)


def _takes_a_view(probe: Probe) -> bool:
    return probe.definition.is_window and (
        probe.op.name != GETITEM or gives_a_view(probe.arguments["subscript"])
    )


def _record_collective(op: Collective, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Recording:
    """Records a collective. It cannot be probed, but the tensors that it fills keep their types."""
    operands = operands_in((args, kwargs))
    filled = list(dict.fromkeys(filled_by(op.method, args)))
    if Scalar in map(type, leaves((args, kwargs))) or not set(filled) <= set(operands):
        raise Unrecordable(f"`{op.name}` is given something else than a tensor with elements")
    if any(x.strides is not None for x in operands):
        raise KernelRaises(f"`{op.name}` raises for a tensor that is not contiguous")

    def slot(leaf: Any) -> Any:
        return Slot(operands.index(leaf)) if type(leaf) is Operand else leaf

    writes = tuple(map(operands.index, filled))
    collective = PaddleCall(op, map_nest(slot, args), map_nest(slot, kwargs), writes=writes)
    node = collective.emit(map(detached, operands), [x.value.type for x in filled])
    pairs = zip(filled, node.outputs, strict=True)
    return Recording(None, {x: on_tape_of(x, replace(x, value=new)) for x, new in pairs})


def _is_new(leaf: Any, outcome: ProbeResult) -> bool:
    return (
        type(leaf) is ProbedTensor and leaf.same_as is None and leaf.view_of not in outcome.writes
    )


def _add_node(probe: Probe, outcome: ProbeResult, positions: tuple[int, ...]) -> list[Value]:
    slots: dict[Operand | Scalar, Slot] = {}

    def slot(leaf: Any) -> Any:
        if type(leaf) is Scalar:
            return slots.setdefault(leaf, Slot(len(slots), True, leaf.hint))
        return slots.setdefault(leaf, Slot(len(slots))) if type(leaf) is Operand else leaf

    op, draws = probe.op, probe.definition.draws
    if op.is_ordered and draws and not draws(probe.arguments):
        op = replace(op, is_ordered=False)
    written = [probe.operands[index] for index in outcome.writes]
    args, kwargs = map_nest(slot, (probe.args, probe.kwargs))
    payload = PaddleCall(op, args, kwargs, positions, tuple(slots[x].index for x in written))
    shapes, fresh = result_shapes(probe, payload, [given.value for given in slots])
    returned = leaves(outcome.result)
    results = [returned[position] for position in positions]
    types = [TensorType(x.dtype, shape) for x, shape in zip(results, shapes, strict=True)]
    types += [TensorType(x.value.dtype, x.value.shape) for x in written]

    # A write under no_grad leaves `stop_gradient` as it was, and yet records nothing.
    is_taped = [not x.stop_gradient for x in results]
    is_taped += [probe.grad_enabled and not x.stop_gradient for x in outcome.writes.values()]
    is_inexact = [type_.dtype.is_float or type_.dtype.is_complex for type_ in types]
    cuts_all = any(is_inexact) and not any(is_taped)
    untaped = set(probe.operands if cuts_all else (probe.operands[i] for i in outcome.unreached))
    inputs = [detached(x) if type(x) is Operand and x in untaped else x.value for x in slots]
    node = payload.emit(inputs, types, fresh)
    mark_recorded_call(node, [None if x in untaped else x for x in slots], is_taped, outcome.result)
    return [
        p.detach(value) if inexact and not taped and not cuts_all else value
        for value, inexact, taped in zip(node.outputs, is_inexact, is_taped, strict=True)
    ]


def _check_untaped(op: PaddleOp, operands: list[Operand]) -> None:
    """Refuses `out` with gradients: its place on the tape depends on what no probe shows."""
    if not all(x.stop_gradient for x in operands):
        raise Unrecordable(f"`{op.name}` is given `out`, and a tensor that needs a gradient")


def _check_sparse_table(table: Operand) -> None:
    """Refuses a written table: it is a copy by now, and a sparse gradient must end in a leaf."""
    if is_overwritten(table.value) and not table.stop_gradient:
        raise Unrecordable("`embedding` has a sparse gradient, and its table has been written")


def _check_window(x: Operand, shape: Any = (), strides: Any = (), offset: Any = 0) -> None:
    """Refuses an `as_strided` that may read outside its operand, which is all a graph has."""
    node = x.value.node
    is_whole = x.strides is None and (
        node is None or (node.op is call and not op_def(called_name(node)).is_window)
    )
    numbers = [*shape, *strides, offset]
    if is_whole and all(isinstance(number, int | Polynomial) for number in numbers):
        holds = current_builder().holds
        last = offset // x.value.dtype.itemsize
        last += sum((size - 1) * step for size, step in zip(shape, strides, strict=False))
        if all(holds(sizes.at_least(number, 0)) for number in numbers) and holds(
            sizes.at_least(sizes.product(x.value.shape) - 1, last)
        ):
            return
    raise Unrecordable("`as_strided` reads memory that its argument may not cover")
