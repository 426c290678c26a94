"""The gradient of a host call, as another host call."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from oarlock.graph import DType, Node, Value, current_builder, sizes
from oarlock.host import eager, tape
from oarlock.host.kernels import PaddleOp, kernel_named
from oarlock.ops import primitives as p
from oarlock.ops.calls import PaddleCall, Slot, call_of, called_name
from oarlock.ops.execution import bind_call
from oarlock.ops.formulas import expand, op_def
from oarlock.ops.taping import has_sparse_gradient, integer_edges, mark_integer_edges
from oarlock.transforms.autodiff.activity import NotDifferentiable

_MOVEMENTS = (p.cast, p.reshape, p.transpose, p.strided_slice, p.concat)
_EXACT = (
    *(*_MOVEMENTS, p.broadcast, p.gather, p.select, p.reduce_sum),
    *(p.add, p.subtract, p.multiply, p.negate, p.absolute),
)
_BARRIERS = (p.detach, p.less, p.less_equal, p.equal)


def pull_back(node: Node, grads: dict[int, Value], wanted: list[int]) -> list[Value]:
    """The gradients of the inputs at `wanted`, given those of some outputs by position."""
    op, args, kwargs, *_ = call_of(node)
    if op.is_ordered:
        raise NotDifferentiable(f"`{op.name}` draws random numbers")
    if has_sparse_gradient(op, args):
        raise NotDifferentiable("the gradient of `embedding` is sparse")
    count, needs_result = op_def(op.name).grad_kernel or (0, False)
    fits = args[:count] == tuple(map(Slot, range(count))) and len(node.inputs) == count
    if op.name == "cast":
        inputs, results = [grads[0]], tuple(wanted)
        args = Slot(0), eager.PADDLE_DTYPES[node.inputs[0].dtype]
    elif count and fits and not kwargs:
        inputs = [*node.inputs, *node.outputs[:needs_result], grads[0]]
        op = kernel_named(f"{op.name}_grad")
        args, results = (*map(Slot, range(len(inputs))), *args[count:]), tuple(wanted)
    else:
        inputs = [*node.inputs, *grads.values()]
        symbols = sorted(sizes.symbols_in(node.attrs), key=lambda symbol: symbol.serial)
        op = PaddleOp(f"{op.name}_grad", _Rerun(node, list(grads), wanted, symbols))
        args = ([*map(Slot, range(len(inputs)))], [symbol.size for symbol in symbols])
        results = tuple(range(len(wanted)))
    gradient = PaddleCall(op, args, {}, results, is_gradient=op.name != "cast")
    new = gradient.emit(inputs, [node.inputs[i].type for i in wanted])
    if integer_edges(node):  # For a derivative of higher order.
        taped = [i for i in range(len(inputs)) if i in wanted or i >= len(inputs) - len(grads)]
        mark_integer_edges(new, taped, range(len(wanted)))
    return new.outputs


def is_integer_gradient(node: Node) -> bool:
    return bool(integer_edges(node)) and type(call_of(node).op.function) is _Rerun


def in_primitives(node: Node, operands: Sequence[Value]) -> list[Value] | None:
    """What a node that `is_integer_gradient` computes, in primitives if those give eager's.

    Eager computes such a gradient in the integer dtype, so a cast back to a float truncates it.
    """
    rerun, (*inputs, grad) = call_of(node).op.function, operands
    assert type(rerun) is _Rerun
    if len(rerun.given) > 1:
        return None
    inputs = [p.reshape.emit(x, shape=x.shape) for x in inputs]  # One value may be given twice.
    expansion = expand(rerun.call, inputs)
    if expansion is None or [x.type for x in expansion[1]] != [grad.type]:
        return None
    nodes, (output,) = expansion
    active = {inputs[i] for i in rerun.wanted}
    for node in nodes:
        if _positions(node, active):
            if node.op not in (_MOVEMENTS if node.outputs[0].dtype is DType.BOOL else _EXACT):
                return None
            active.add(node.output)
    if output not in active:
        return None
    current_builder().block.nodes += nodes
    terms = {output: [grad]}
    for node in reversed(nodes):
        if (positions := _positions(node, active)) and node.output in terms:
            assert isinstance(node.op, p.Primitive)
            total = reduce(p.add, terms[node.output])
            for i in positions:
                terms.setdefault(node.inputs[i], []).append(node.op.pull_back(node, total, i))
    return [reduce(p.add, terms.get(inputs[i]) or [p.zeros(inputs[i].type)]) for i in rerun.wanted]


def _positions(node: Node, active: set[Value]) -> list[int]:
    """The positions of the operands that get a gradient."""
    if node.op in _BARRIERS:
        return []
    count = 1 if node.op is p.gather else len(node.inputs)
    return [i for i in range(node.op is p.select, count) if node.inputs[i] in active]


class _Rerun:
    """A generic VJP: runs a call again under Paddle's tape, and then its backward."""

    def __init__(self, node: Node, given: list[int], wanted: list[int], symbols: Any) -> None:
        self.run: Callable[..., list[Any]] = bind_call(node)
        self.call = call_of(node)
        self.count, self.given, self.wanted, self.symbols = len(node.inputs), given, wanted, symbols
        self.starts = {*wanted, 0} if op_def(called_name(node)).tapes_first else wanted

    def __call__(self, tensors: Sequence[Any], values: Sequence[int]) -> list[Any]:
        seeds = tensors[self.count :]
        # A derivative of this derivative calls it with tensors on the tape.
        is_taped = eager.is_grad_enabled() and not all(x.stop_gradient for x in tensors)
        inputs = [x if is_taped else x.detach() for x in tensors[: self.count]]
        with eager.grad_mode(True):
            for i in self.starts:
                inputs[i] = (
                    tape.as_leaf(inputs[i]) if inputs[i].stop_gradient else inputs[i].clone()
                )
            targets = [inputs[i] for i in self.wanted]
            outputs = self.run(inputs, dict(zip(self.symbols, values, strict=True)))
            taped = [n for n, i in enumerate(self.given) if not outputs[i].stop_gradient]
            outputs, seeds = [outputs[self.given[n]] for n in taped], [seeds[n] for n in taped]
            grads = [None] * len(targets)
            if taped and is_taped:
                grads = tape.gradients(outputs, seeds, targets, create_graph=True)
            elif taped:
                tape.backward(outputs, seeds)
                grads = [x.grad for x in targets]
        pairs = zip(grads, targets, strict=True)
        return [x.new_zeros(x.shape) if grad is None else grad for grad, x in pairs]
