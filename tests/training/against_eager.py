"""Trains through a program eagerly and compiled, and compares all that the tape gives."""

import numpy as np
import paddle
from paddle import nn

import oarlock
from oarlock.api.explaining.report import report_of


def data(*shape, seed=0, dtype="float32"):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def leaf(*shape, **options):
    return paddle.to_tensor(data(*shape, **options), stop_gradient=False)


def tensors_in(nest):
    if isinstance(nest, list | tuple):
        return [tensor for item in nest for tensor in tensors_in(item)]
    return [nest] if isinstance(nest, paddle.Tensor) else []


def weighted(outputs):
    """Uneven weights, so that a transposed or misrouted gradient shows."""
    return sum(
        (y * paddle.to_tensor(np.cos(np.arange(n, n + y.size)).reshape(y.shape), y.dtype)).sum()
        for n, y in enumerate(outputs)
    )


def same(got, wanted, tolerance=1e-4):
    if isinstance(wanted, list | tuple):
        assert len(got) == len(wanted)
        for pair in zip(got, wanted, strict=True):
            same(*pair, tolerance)
    elif isinstance(wanted, paddle.Tensor):
        assert isinstance(got, paddle.Tensor), f"{got} where eager has {wanted}"
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(got.numpy(), wanted.numpy(), tolerance, tolerance)
    else:
        assert not isinstance(got, paddle.Tensor) and got == wanted, f"{got}, eager has {wanted}"


def report(compiled):
    function = compiled.forward if isinstance(compiled, nn.Layer) else compiled
    return report_of(function._engine)


def check_native(compiled, graphs=1, breaks=0, host_calls=(), replayed=False):
    """`host_calls` are the names of those in the forward graphs and in the backward ones."""
    found = report(compiled)
    assert (len(found.graphs), len(found.breaks)) == (graphs, breaks), found
    assert any(graph.replayed_because for graph in found.graphs) == replayed, found
    every = [own for graph in found.graphs for own in (graph, *graph.backward)]
    names = {call.name for graph in every for call in graph.host_calls}
    assert replayed or names == set(host_calls), found


def _argument(given):
    if not isinstance(given, np.ndarray):
        return given
    return paddle.to_tensor(given, stop_gradient=given.dtype.kind != "f")


def _observe(program, run, call, order):
    arguments = list(map(_argument, call))
    sources = [*tensors_in(arguments), *getattr(program, "parameters", list)()]
    sources = [x for x in sources if not x.stop_gradient]
    outputs = tensors_in(run(*arguments))
    seen = [outputs, [y.stop_gradient for y in outputs], [x.stop_gradient for x in sources]]
    taped = [y for y in outputs if not y.stop_gradient]
    for _ in range(order - 1):
        taped = paddle.grad(weighted(taped), sources, create_graph=True, allow_unused=True)
        seen.append(taped)
        taped = [grad * grad for grad in taped if grad is not None]
    if taped:
        weighted(taped).backward()
    seen.append([None if x.grad is None else x.grad.clone() for x in sources])
    seen.append([x.clone() for x in getattr(program, "state_dict", dict)().values()])
    for x in sources:
        x.clear_gradient(set_to_zero=False)
    return seen


def agree(make, *calls, order=1, backend="native", tolerance=1e-4, **counts):
    """`make()` gives a function or a Layer. In a call, an array of floats needs a gradient."""
    paddle.seed(0)
    eager = make()
    paddle.seed(0)
    twin = make()
    compiled = oarlock.to_static(twin, backend=backend, full_graph=not counts.get("breaks"))
    for call in calls:
        same(_observe(twin, compiled, call, order), _observe(eager, eager, call, order), tolerance)
    if backend == "native":
        check_native(compiled, **counts)
    return compiled
