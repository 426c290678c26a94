"""Builds graphs of primitives, and holds their native code against the primitives' meaning."""

from dataclasses import replace

import numpy as np
import paddle
from harness.comparing import assert_close

from oarlock.codegen.compiler import compile_native
from oarlock.codegen.cpu.target import chosen_target, host_target
from oarlock.graph import Block, Builder, DType, Graph, Input, TensorType, Value, current_builder
from oarlock.ops import primitives as p
from oarlock.runtime.loading import load
from oarlock.runtime.replay import replay

COMPUTABLE = ["float32", "float64", "int32", "int64", "bool"]
FLOATS = COMPUTABLE[:2]


def sample(shape, dtype="float32", seed=0):
    values = np.random.default_rng([seed, *shape]).normal(size=shape)
    if dtype == "bool":
        return np.asarray(values > 0)
    return np.asarray(values * (1 if "float" in dtype else 5), dtype)


def tensor(item):
    return paddle.to_tensor(item) if isinstance(item, np.ndarray | np.generic) else item


def trace(function, *examples, shapes=None):
    """The graph of a function of values. `shapes` replaces those of the examples."""
    graph, params = Graph(), []
    for position, example in enumerate(map(tensor, examples)):
        shape = shapes[position] if shapes else example.shape
        strides = None if example.is_contiguous() else tuple(example.strides)
        type = TensorType(DType(example.dtype.name.lower()), tuple(shape))
        params.append(graph.add_input(type, Input(strides)))
    with Builder(graph):
        results = function(*params)
    graph.body.results = [results] if isinstance(results, Value) else list(results)
    return graph


def wide_target():
    """The tiles and vectors of AVX-512, which LLVM splits into what this machine has."""
    return replace(host_target(), vector_bytes=64, registers=32)


def compiled(graph, target=None):
    """The graph just as it is, with nothing simplified away."""
    return compile_native(graph, target or chosen_target(), {})


def native(graph, target=None):
    return load(compiled(graph, target))


def kernel_names(graph):
    lines = compiled(graph).llvm_ir.splitlines()
    names = [line.split("@")[1].split(".")[0] for line in lines if line.startswith("define")]
    return [name for name in names if name in ("map", "reduce", "matmul")]


def compare(run, graph, *inputs, tolerance=1e-5):
    inputs = [tensor(item) for item in inputs]
    got, expected = run(*inputs), replay(graph)(*inputs)
    assert len(got) == len(expected)
    for position, (a, b) in enumerate(zip(got, expected, strict=True)):
        assert a.is_contiguous()
        limit = tolerance if a.dtype == paddle.float32 else tolerance * 1e-7
        assert_close(a, b, limit, where=f"result {position}")


def agree(function, *examples, tolerance=1e-5):
    graph = trace(function, *examples)
    compare(native(graph), graph, *examples, tolerance=tolerance)
    return graph


def branch(flag, first, second, types=None, binds=()):
    builder, blocks = current_builder(), [Block(), Block()]
    for block, arm in zip(blocks, (first, second), strict=True):
        with builder.inside(block):
            block.results = list(arm())
    types = types or [value.type for value in blocks[0].results]
    return builder.add(p.branch, [flag], types, blocks=blocks, binds=binds).outputs


def loop(body, start, carried=None, binds=(), types=None, final_binds=()):
    builder = current_builder()
    carried = carried or [value.type for value in start]
    block = Block([Value(type) for type in carried], binds=tuple(binds))
    with builder.inside(block):
        block.results = list(body(*block.params))
    types = types or [value.type for value in block.results[1:]]
    return builder.add(p.loop, start, types, blocks=[block], binds=final_binds).outputs


def softmax(x, axis):
    e = p.exp(x - p.reduce_max(x, [axis]))
    return e / p.reduce_sum(e, [axis])


def layer_norm(x, axis):
    centred = x - p.reduce_sum(x, [axis]) / x.shape[axis]
    return centred / p.sqrt(p.reduce_sum(centred * centred, [axis]) / x.shape[axis] + 1e-2)
