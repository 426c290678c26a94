"""Runs a program eagerly and compiled, and compares all that can be seen of the two.

Falling back to eager passes every comparison, so graphs, breaks and host calls are counted too.
"""

import contextlib
import copy
import dataclasses
import io

import numpy as np
import paddle
from paddle import nn

import oarlock
from harness.comparing import Snapshot, fields_of
from oarlock.api.explaining.report import report_of


def tensor(*values, dtype="float32"):
    return paddle.to_tensor(np.array(values[0] if len(values) == 1 else values, dtype))


def ramp(*shape):
    return paddle.to_tensor(np.sin(np.arange(np.prod(shape, dtype=int))).reshape(shape), "float32")


def data(*shape, seed=0, dtype="float32"):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def leaf(*shape, **options):
    return paddle.to_tensor(data(*shape, **options), stop_gradient=False)


def _is_record(value):
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def as_tensors(nest, grad):
    """A copy with tensors in place of arrays. With `grad`, those of floats need a gradient."""
    if isinstance(nest, np.ndarray):
        return paddle.to_tensor(nest, stop_gradient=not (grad and nest.dtype.kind == "f"))
    if type(nest) in (list, tuple):
        return type(nest)(as_tensors(item, grad) for item in nest)
    if type(nest) is dict:
        return {key: as_tensors(item, grad) for key, item in nest.items()}
    if _is_record(nest):
        nest = copy.copy(nest)
        for name, item in fields_of(nest).items():
            object.__setattr__(nest, name, as_tensors(item, grad))
    return nest


def tensors_in(nest):
    if _is_record(nest):
        nest = fields_of(nest)
    if isinstance(nest, dict):
        nest = list(nest.values())
    if isinstance(nest, list | tuple):
        return [tensor for item in nest for tensor in tensors_in(item)]
    return [nest] if isinstance(nest, paddle.Tensor) else []


def weighted(outputs):
    """Uneven weights, so that a transposed or misrouted gradient shows."""
    return sum(
        (y * paddle.to_tensor(np.cos(np.arange(n, n + y.size)).reshape(y.shape), y.dtype)).sum()
        for n, y in enumerate(outputs)
    )


def _gradients(outputs, sources, order):
    seen = {"stop_gradient": [x.stop_gradient for x in (*outputs, *sources)]}
    taped = [y for y in outputs if not y.stop_gradient]
    for lower in range(1, order):
        taped = paddle.grad(weighted(taped), sources, create_graph=True, allow_unused=True)
        seen[f"gradients of order {lower}"] = taped
        taped = [grad * grad for grad in taped if grad is not None]
    if taped:
        weighted(taped).backward()
    seen["gradients"] = [None if x.grad is None else x.grad.clone() for x in sources]
    for x in sources:
        x.clear_gradient(set_to_zero=False)
    return seen


def observe(run, args, order=0, may_raise=False):
    """A snapshot of one call: its result or error, what it prints, its arguments, a Layer's state,
    and the gradients up to `order` of the arguments and parameters."""
    is_layer = isinstance(run, nn.Layer)
    sources = [*tensors_in(args), *(run.parameters() if is_layer else ())]
    sources = [x for x in sources if not x.stop_gradient]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            result = run(*args)
        except Exception as error:
            if not may_raise or isinstance(error, oarlock.ConversionError):
                raise
            result = error
    seen = {"result": result, "printed": printed.getvalue(), "args": args}
    if is_layer:
        seen["state"] = dict(run.state_dict())
    if order:
        seen |= _gradients(tensors_in(result), sources, order)
    return Snapshot(seen)


def observed(run, args):
    """A snapshot of a call on copies of the arguments, which may raise."""
    return observe(run, copy.deepcopy(args), may_raise=True)


def compare_twins(make, calls, tolerance, order=0, may_raise=False, **options):
    """Gives the compiled one of two programs from `make()`, once it has matched the eager one.

    Each is a function or a Layer. In a call, arrays stand for tensors.
    """

    def history(wrap):
        paddle.seed(0)
        run = wrap(make())
        return run, [observe(run, as_tensors(call, order), order, may_raise) for call in calls]

    _, expected = history(lambda program: program)
    compiled, actual = history(lambda program: oarlock.to_static(program, **options))
    for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        got.assert_same(wanted, tolerance, tolerance, f"call {index}")
    return compiled, expected


def report(compiled):
    function = compiled.forward if isinstance(compiled, nn.Layer) else compiled
    return report_of(function._engine)


def check_native(compiled, graphs=1, breaks=0, host_calls=(), replayed=False):
    """`host_calls` are the names of those in the forward graphs and in the backward ones."""
    told = report(compiled)
    assert (len(told.graphs), len(told.breaks)) == (graphs, breaks), told
    assert any(graph.replayed_because for graph in told.graphs) == replayed, told
    every = [graph for forward in told.graphs for graph in (forward, *forward.backward)]
    names = {call.name for graph in every for call in graph.host_calls}
    assert replayed or names == set(host_calls), told


def agree(make, *calls, order=1, backend="native", tolerance=1e-4, **counts):
    """Trains through `make()`. In a call, an array of floats needs a gradient."""
    options = {"backend": backend, "full_graph": not counts.get("breaks")}
    compiled, _ = compare_twins(make, calls, tolerance, order, **options)
    if backend == "native":
        check_native(compiled, **counts)
    return compiled


def agrees(function, *calls, graphs=1, breaks=(), fallbacks=(), **options):
    """Also asserts how many graphs all the calls took, and the names of their breaks."""
    compiled = oarlock.to_static(function, **options)
    for args in calls:
        observed(compiled, args).assert_same(observed(function, args))
    told = report_of(compiled._engine)
    assert {cause.name for cause in told.breaks} == {*breaks, *fallbacks}, told
    assert graphs is None or len(told.graphs) == graphs, told
    return told
