"""Each primitive's code against its `evaluate`."""

import itertools

import numpy as np
import pytest
from graphs import COMPUTABLE, FLOATS, agree, compare, native, sample, tensor, trace, wide_target

from oarlock.codegen.cpu.target import chosen_target
from oarlock.graph import DType, Symbol
from oarlock.graph.ir import OPS
from oarlock.ops import primitives as p

ELEMENTWISE = [op for op in OPS.values() if isinstance(op, p.Elementwise)]
REDUCTIONS = [p.reduce_sum, p.reduce_prod, p.reduce_max, p.reduce_min]


@pytest.fixture(params=["", "avx2", "sse2", "wide"], ids=["host", "avx2", "sse2", "wide"])
def any_cpu(request, monkeypatch):
    if request.param == "wide":
        return monkeypatch.setattr("graphs.chosen_target", wide_target)
    monkeypatch.setenv("OARLOCK_CPU", request.param)
    try:
        chosen_target()
    except ValueError:
        pytest.skip("this machine does not run that code")


def edge_values(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if "int" in dtype:
        limits = np.iinfo(dtype)
        return np.array([0, 1, -1, 2, -2, 7, -7, 100, limits.min, limits.max], dtype)
    limits = np.finfo(dtype)
    sizes = [0, 0.5, 1, 2, 2.5, 3, 1e-20, 1e10, limits.smallest_subnormal, limits.max, np.inf]
    return np.array([*sizes, *(-float(size) for size in sizes), np.nan], dtype)


def every_elementwise(a, b):
    results = []
    for op in ELEMENTWISE:
        if a.dtype in op.dtypes:
            divides = op in (p.floor_divide, p.remainder) and a.dtype.is_integer
            second = p.select(p.equal(b, 0), p.constant(3, b.dtype), b) if divides else b
            is_binary = divides or op in (p.remainder, p.drop)
            is_binary |= getattr(op.meaning, "nin", 1) == 2
            results.append(op(a, second) if is_binary else op(a))
    return [*results, p.select(a < b, a, b)]


@pytest.mark.parametrize("dtype", COMPUTABLE)
def test_elementwise_on_every_pair_of_edge_values(dtype, any_cpu):
    values = edge_values(dtype)
    agree(every_elementwise, np.repeat(values, len(values)), np.tile(values, len(values)))


@pytest.mark.parametrize("dtype", COMPUTABLE)
@pytest.mark.parametrize("shapes", [((), ()), ((0, 3), (3,)), ((5, 1), (11,))], ids=str)
def test_elementwise_broadcasts(dtype, shapes):
    agree(every_elementwise, sample(shapes[0], dtype), sample(shapes[1], dtype, 1))


@pytest.mark.parametrize("dtype", COMPUTABLE)
def test_elementwise_at_every_length(dtype):
    n = Symbol(5).size
    graph = trace(every_elementwise, *[sample((5,), dtype)] * 2, shapes=[(n,), (n,)])
    run = native(graph)
    for length in (0, 1, 7, 8, 9, 33, 70):
        compare(run, graph, sample((length,), dtype), sample((length,), dtype, 1))


@pytest.mark.parametrize("dtype", COMPUTABLE)
def test_casts(dtype):
    agree(lambda x: [p.cast(x, DType(to)) for to in COMPUTABLE], edge_values(dtype))


@pytest.mark.parametrize("dtype", COMPUTABLE)
def test_strided_inputs(dtype):
    x = tensor(sample((19, 22), dtype))
    views = [x.T[:11, :9], x[1:12, 2:20:2], x[:11, 3:4], x[4, :9]]
    agree(lambda *v: [*v, p.maximum(p.minimum(v[0], v[1]), p.minimum(v[2], v[3]))], *views)


@pytest.mark.parametrize("dtype", COMPUTABLE)
@pytest.mark.parametrize("shape", [(3, 5, 37), (18, 2, 3), (2, 0, 4)], ids=str)
def test_reductions(dtype, shape):
    ops = [op for op in REDUCTIONS if DType(dtype) in op.combine.dtypes]
    choices = [(0,), (1,), (2,), (0, 2), (0, 1, 2)]
    x = sample(shape, dtype)
    agree(lambda x: [op(x, axes) for op in ops for axes in choices], x, tolerance=1e-4)


@pytest.mark.parametrize("dtype", FLOATS)
def test_reductions_of_unknown_sizes_with_nan_and_infinities(dtype, any_cpu):
    graph = trace(
        lambda x: [op(x, [axis]) for op in REDUCTIONS for axis in (0, 1)],
        sample((2, 2), dtype),
        shapes=[(Symbol(5).size, Symbol(5).size)],
    )
    run = native(graph)
    for shape in [(0, 3), (3, 0), (1, 1), (7, 45), (45, 7), (33, 64)]:
        x = sample(shape, dtype)
        compare(run, graph, x, tolerance=1e-4)
        x.flat[::17], x.flat[5::29], x.flat[3::31] = np.nan, np.inf, -np.inf
        compare(run, graph, x, tolerance=1e-4)


def test_unused_lanes_of_a_quotient_stay_out_of_a_sum():
    x, y = sample((14, 3), "float64"), sample((3,), "float64")
    agree(lambda x, y: [quotient := x / y, p.reduce_sum(quotient, [0, 1])], x, y)


@pytest.mark.parametrize(("shape", "axis"), [((1, 3_000_001), 1), ((300_001, 8), 0)])
def test_long_sums_stay_accurate(shape, axis):
    x = np.full(shape, 0.1, "float32")
    (total,) = native(trace(lambda x: p.reduce_sum(x, [axis]), x))(tensor(x))
    np.testing.assert_allclose(total.numpy(), shape[axis] * 0.1, 3e-6)


@pytest.mark.parametrize("dtype", COMPUTABLE)
def test_movement(dtype):
    def move(x, y):
        turned = p.transpose(x, [2, 0, 1])
        backwards = p.strided_slice(x, [3, 0, 9], [-1, 2, -3], [4, 3, 4])
        return [
            p.reshape(turned, [10, 24]),
            p.reshape(turned, [40, 6]),
            p.reshape(backwards, [2, 2, 12]),
            p.broadcast(y, [2, 4, 3, 4]),
            p.concat([backwards, y, p.strided_slice(y, [0] * 3, [1] * 3, [4, 0, 4]), y], 1),
            p.update_slice(x, y, [0, 5, 1], [1, -2, 2]),
            p.update_slice(p.maximum(y, backwards), backwards, [3, 0, 0], [-1, 1, 1]),
            p.detach(x),
        ]

    agree(move, sample((4, 6, 10), dtype), sample((4, 3, 4), dtype))


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_transposed_operands_of_any_size(dtype):
    def mix(x, y):
        return p.transpose(x, [0, 2, 1]) + y

    m, n = Symbol(9).size, Symbol(9).size
    examples = sample((2, 75, 131), dtype), sample((131, 75), dtype)
    agree(mix, *examples)
    graph = trace(mix, *examples, shapes=[(2, m, n), (n, m)])
    compare(native(graph), graph, *examples)


def test_sources():
    n = Symbol(4).size

    def make(x):
        grid = p.reshape(p.iota(n * 3), [n, 3])
        return [
            p.transpose(grid, [1, 0]),
            p.size_value((n - 7) // 2 + n * n),
            p.constant(sample((3, 9))) + 1,
            p.constant([True, False]),
            p.constant(-0.0, DType.FLOAT32),
            p.matmul(p.broadcast(p.constant(2, DType.FLOAT32), [5, n]), x),
        ]

    graph = trace(make, sample((4, 6)), shapes=[(n, 6)])
    run = native(graph)
    for length in (0, 1, 4, 13):
        compare(run, graph, sample((length, 6)))


@pytest.mark.parametrize("dtype", COMPUTABLE)
def test_gather_and_scatter(dtype):
    def index(x, rows, columns):
        picked, single = p.gather(x, [rows]), p.gather(x, [rows, columns])
        return [
            picked,
            single,
            p.gather(p.transpose(x, [1, 0]), [columns]),
            p.gather(x, [p.constant(2, DType.INT64)]),
            *(
                p.scatter(x, p.transpose(updates, [1, 0, *range(2, updates.rank)]), at, adds)
                for updates, at in ((picked, [rows]), (single, [rows, columns]))
                for adds in (False, True)
            ),
        ]

    random = np.random.default_rng(0)
    indices = [random.integers(0, size, (5, 5)) for size in (7, 19)]
    agree(index, sample((7, 19), dtype), *indices)


def product(a, b, bias, turn_a, turn_b):
    a = p.transpose(a, [1, 0]) if turn_a else a
    b = p.transpose(b, [1, 0]) if turn_b else b
    return p.maximum(p.matmul(a, b) + bias, -1)


def operands(m, k, n, turn_a, turn_b, dtype="float32"):
    shapes = (k, m) if turn_a else (m, k), (n, k) if turn_b else (k, n), (n,)
    return [sample(shape, dtype, seed) for seed, shape in enumerate(shapes)]


TURNS = list(itertools.product([False, True], repeat=2))
SIZES = [(1, 1, 1), (1, 33, 70), (4, 128, 64), (13, 5, 3), (3, 0, 4), (20, 9, 1), (17, 600, 203)]


@pytest.mark.parametrize("turns", TURNS, ids=str)
@pytest.mark.parametrize("size", [*SIZES, (2, 700, 300), (290, 530, 24)], ids=str)
def test_matmul(size, turns):
    dtype = FLOATS[(sum(size) + turns[0]) % 3 == 0]
    agree(lambda *xs: product(*xs, *turns), *operands(*size, *turns, dtype), tolerance=2e-4)


@pytest.mark.parametrize("turns", [TURNS[0], TURNS[3]], ids=str)
def test_matmul_of_unknown_sizes(turns, any_cpu):
    m, k, n = (Symbol(9).size for _ in range(3))
    shapes = [(k, m) if turns[0] else (m, k), (n, k) if turns[1] else (k, n), (n,)]
    graph = trace(lambda *xs: product(*xs, *turns), *operands(9, 9, 9, *turns), shapes=shapes)
    run = native(graph)
    for size in [*SIZES, (0, 2, 2), (2, 2, 0), (5, 16, 32), (275, 513, 17)]:
        compare(run, graph, *operands(*size, *turns), tolerance=2e-4)


def test_batched_matmul_of_views():
    def multiply(a, b, w):
        heads = p.transpose(a, [0, 2, 1, 3])
        every_other = p.strided_slice(b, [0, 0, 19], [1, 1, -2], [3, 8, 10])
        mixed = p.transpose(p.matmul(heads, b), [0, 2, 1, 3])
        return [p.reshape(mixed, [2, 7, 60]), p.matmul(heads, every_other), p.matmul(a, w)]

    agree(multiply, sample((2, 7, 3, 8)), sample((3, 8, 20)), sample((8, 5)))
