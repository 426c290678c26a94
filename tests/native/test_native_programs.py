"""What `compile_graph` promises: the guard, fresh results, threads, sharing and clean-up."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import pytest
from graphs import compiled, kernel_names, layer_norm, sample, softmax, tensor, trace

from oarlock.codegen.cpu.target import TARGETS, chosen_target
from oarlock.graph import DType, Graph, GraphFailure, Input, Symbol, TensorType, sizes
from oarlock.ops import primitives as p
from oarlock.runtime import compile_graph

F32 = DType.FLOAT32


def guard(*inputs, conditions=()):
    graph = Graph(conditions=list(conditions))
    for dtype, shape, passed in inputs:
        graph.add_input(TensorType(dtype, shape), passed)
    return compile_graph(graph, "native").run


def test_the_guard_refuses_all_but_the_declared_tensor():
    run, x = guard((F32, (2, 3), Input())), paddle.ones([2, 3])
    assert run(x) == run(paddle.create_parameter([2, 3], "float32")) == ()
    cleared, freed = x + 1, x + 1
    cleared._clear_data()
    freed._clear_dataptr()
    with paddle.LazyGuard():
        lazy = paddle.nn.Linear(2, 3).weight
    others = [x.astype("int32"), x.astype("float64"), x[:1], x.reshape([6]), x.unsqueeze(0)]
    others += [paddle.ones([3, 2]).T, x.to_sparse_coo(2), paddle.Tensor(), cleared, freed, lazy]
    for other in [*others, x.numpy(), None, 1.0, object()]:
        assert run(other) is None
    assert run() is None and run(x, x) is None


def test_the_guard_checks_symbols_strides_and_conditions():
    n, step = Symbol(4, 2, 6).size, Symbol(8).size
    inputs = [(F32, (n, 2 * n), Input()), (F32, (n,), Input((step,)))]
    run = guard(*inputs, conditions=[sizes.at_least(step, n)])

    def accepts(rows, columns, length, stride):
        return run(paddle.ones([rows, columns]), paddle.ones([length, stride])[:, 0]) == ()

    assert accepts(2, 4, 2, 3) and accepts(6, 12, 6, 6)
    for wrong in [(1, 2, 1, 3), (7, 14, 7, 9), (3, 5, 3, 3), (3, 6, 2, 3), (3, 6, 3, 2)]:
        assert not accepts(*wrong)
    turned = guard((F32, (2, 3), Input((1, 2))))
    assert turned(paddle.ones([3, 2]).T) == () and turned(paddle.ones([2, 3])) is None


def test_numbers_are_checked_and_passed():
    graph, n = Graph(), Symbol(3, -5, 2**40)
    for dtype, symbol in ((DType.BOOL, None), (DType.INT64, n), (DType.FLOAT64, None)):
        graph.add_input(TensorType(dtype, ()), Input(is_number=True, symbol=symbol))
    graph.body.results = list(graph.body.params)
    run = compile_graph(graph, "native").run
    assert [x.item() for x in run(True, -5, 0.1)] == [True, -5, 0.1]
    assert [x.item() for x in run(False, 2**40, -1.0)] == [False, 2**40, -1.0]
    for wrong in [
        (1, 1, 0.1),
        (True, True, 0.1),
        (True, 1, 1),
        (True, -6, 0.1),
        (True, 2**64, 0.1),
    ]:
        assert run(*wrong) is None
    assert run(True, 1, np.float64(1)) is None


def test_results_are_fresh():
    def repeat(x):
        y = x + 1
        return [x, y, y, p.reshape(y, [2, 2]), p.constant([1.0, 2.0])]

    x = paddle.zeros([4])
    run = compile_graph(trace(repeat, x), "native").run
    results = [x, *run(x), *run(x)]
    assert len({result.data_ptr() for result in results}) == len(results)
    assert all(result.stop_gradient for result in results)


def test_a_result_outlives_its_program_and_goes_through_dlpack():
    x = paddle.zeros([4])
    (y,) = compile_graph(trace(lambda x: x + 1, x), "native").run(x)
    twin = paddle.from_dlpack(y)
    del y
    assert twin.tolist() == [1] * 4


def test_threads_share_a_program():
    x, w = sample((64, 64)), tensor(sample((64, 64), seed=1))
    graph = trace(lambda x, w: softmax(p.matmul(softmax(p.matmul(x, w), 1), w), 1), x, w)
    run = compile_graph(graph, "native").run
    inputs = [tensor(x * scale) for scale in range(4)]
    expected = [run(x, w)[0].numpy() for x in inputs]

    def repeat(number):
        return all(
            (run(inputs[number], w)[0].numpy() == expected[number]).all() for _ in range(200)
        )

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(repeat, range(4)))


def test_nothing_is_kept_after_a_call_or_a_failure():
    x, good, bad = paddle.ones([4]), paddle.to_tensor(1), paddle.to_tensor(9)
    run = compile_graph(trace(lambda x, i: p.gather(x + 1, [i]), x, good), "native").run
    before = sys.getrefcount(x)
    (y,) = run(x, good)
    with pytest.raises(GraphFailure):
        run(x, bad)
    assert (sys.getrefcount(x), sys.getrefcount(y)) == (before, 2)


def test_a_result_is_not_retained_before_a_later_one_can_fail():
    n, m = Symbol(4).size, Symbol(2).size

    def results(x, _):
        return [x + 1, p.reshape(x * 2, [n // m, n // (n // m)])]

    graph = trace(results, sample((4,)), sample((2,)), shapes=[(n,), (m,)])
    _, handing_out = compiled(graph).llvm_ir.split("call i64 @oarlock_retain(", 1)
    assert "label %failed" not in handing_out


def test_dropping_a_program_frees_it_without_the_collector():
    program = compile_graph(trace(lambda x: x + 1, sample((4,))), "native")
    program.run(tensor(sample((4,))))
    *_, library, _, definition = program.run.__self__
    references = [weakref.ref(definition), weakref.ref(library)]
    gc.disable()
    try:
        del program, definition, library, _
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def gated_norm(x, gate):
    x = x / p.sqrt(p.reduce_sum(x * x, [1]) / 50 + 1e-6)
    return softmax(x * (gate * p.sigmoid(gate)) + x, 1)


def test_rows_fuse_into_one_kernel_that_computes_each_exp_once():
    x = sample((6, 64))
    graph = trace(gated_norm, x, x)
    assert kernel_names(graph) == ["reduce"]
    rounders = compiled(trace(lambda x: softmax(x, 1), sample((6, 8)))).llvm_ir.count(" = ashr ")
    assert rounders == 1


def test_a_product_takes_in_its_epilogue():
    x, w = sample((20, 20)), sample((20, 20))
    assert kernel_names(trace(lambda x, w: p.tanh(p.matmul(x, w) + w) + x, x, w)) == ["matmul"]


def test_equal_kernels_are_generated_once():
    def layers(count):
        def apply(x, w):
            for _ in range(count):
                x = layer_norm(p.tanh(p.matmul(x, w)) + x, 1)
            return x

        return kernel_names(trace(apply, sample((20, 32)), sample((32, 32))))

    assert layers(40) == layers(2)


@pytest.mark.parametrize("name", TARGETS)
def test_code_compiles_for_every_target(name):
    def model(x, w, rows):
        hidden = p.erf(p.matmul(p.gather(x, [rows]), p.transpose(w, [1, 0])))
        return softmax(p.sin(hidden), 1), layer_norm(hidden, 0)

    shapes = [(9, 40), (Symbol(9).size, 40), (Symbol(9).size,)]
    graph = trace(model, sample((9, 40)), sample((9, 40)), sample((9,), "int64"), shapes=shapes)
    assert all(compiled(graph, TARGETS[name]).objects)


def test_an_unknown_cpu_is_named(monkeypatch):
    monkeypatch.setenv("OARLOCK_CPU", "z80")
    with pytest.raises(ValueError, match="OARLOCK_CPU is 'z80'"):
        chosen_target()
