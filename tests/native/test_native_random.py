"""Seeded random graphs. `OARLOCK_RANDOM_GRAPHS=first:last` runs other seeds."""

import os
import random

import pytest
from graphs import branch, compare, layer_norm, loop, native, sample, softmax, trace, wide_target

from oarlock.graph import DType, Symbol, sizes
from oarlock.ops import primitives as p

SEEDS = range(*map(int, os.environ.get("OARLOCK_RANDOM_GRAPHS", "0:100").split(":")))


class Writer:
    """Grows a pool of float64 values, with smooth ops so that rounding stays small."""

    def __init__(self, seed, pool, depth=0):
        self.random, self.pool, self.depth = random.Random(seed), list(pool), depth

    def pick(self):
        return self.random.choice(self.pool[-3:] if self.random.random() < 0.7 else self.pool)

    def like(self, shape):
        """Some value, brought to a shape."""
        for x in self.random.sample(self.pool, len(self.pool)):
            if x.shape != shape and sizes.product(x.shape) == sizes.product(shape):
                return p.reshape(x, shape)
            pairs = zip(x.shape[::-1], shape[::-1], strict=False)
            if x.rank <= len(shape) and all(a in (1, b) for a, b in pairs):
                return p.broadcast(x, shape)
        return p.reshape(p.sin(p.cast(p.iota(sizes.product(shape)), DType.FLOAT64)), shape)

    def grow(self, count):
        moves = [self.unary, self.binary, self.binary, self.reduce, self.normalise, self.transpose]
        moves += [self.reshape, self.slice, self.concat, self.update, self.matmul, self.index]
        moves += [self.branch, self.loop] if self.depth < 2 else []
        for _ in range(count):
            x = self.pick()
            if x.rank:
                made = self.random.choice(moves)(x, self.random.randrange(x.rank))
                if sizes.hint(made.type.size) < 5000:
                    self.pool.append(made)

    def unary(self, x, axis):
        return self.random.choice([p.tanh, p.sigmoid, p.negate, p.absolute, p.erf])(x)

    def binary(self, x, axis):
        op = self.random.choice([p.add, p.subtract, p.maximum, lambda a, b: a * p.tanh(b)])
        return op(x, self.like(x.shape))

    def reduce(self, x, axis):
        op = self.random.choice([p.reduce_sum, p.reduce_max])
        return op(x, [axis, self.random.choice([axis, x.rank - 1])])

    def normalise(self, x, axis):
        y = self.random.choice([softmax, layer_norm])(x, axis)
        if self.random.random() < 0.6:
            return y
        starts, shape = [0] * x.rank, list(x.shape)
        starts[axis], shape[axis] = self.random.choice([0, 0, x.shape[axis] - 1]), 1
        return y + p.strided_slice(self.random.choice([x, y]), starts, [1] * x.rank, shape)

    def transpose(self, x, axis):
        return p.transpose(x, self.random.sample(range(x.rank), x.rank))

    def reshape(self, x, axis):
        before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        if size % 2 == 0 and x.rank < 5:
            return p.reshape(x, [*before, *self.random.sample([2, size // 2], 2), *after])
        return p.reshape(x, [*before, size * sizes.product(after[:1]), *after[1:]])

    def window(self, x, axis):
        size, step = x.shape[axis], self.random.choice([1, 2, -1])
        starts, steps, shape = [0] * x.rank, [1] * x.rank, list(x.shape)
        starts[axis] = size - 1 if step < 0 else size // 2 if step == 1 else 0
        steps[axis], shape[axis] = step, size if step < 0 else size - size // 2
        return starts, steps, tuple(shape)

    def slice(self, x, axis):
        return p.strided_slice(x, *self.window(x, axis))

    def update(self, x, axis):
        starts, steps, shape = self.window(x, axis)
        is_from_x = self.random.random() < 0.5
        part = (
            p.strided_slice(x, [0] * x.rank, [1] * x.rank, shape) if is_from_x else self.like(shape)
        )
        return p.update_slice(x, part, starts, steps)

    def concat(self, x, axis):
        return p.concat([x, self.like(x.shape)], axis)

    def matmul(self, x, axis):
        if x.rank < 2:
            return x
        other = self.like((*x.shape[:-2], x.shape[-1], self.random.choice([*x.shape, 1, 12])))
        return p.tanh(p.matmul(x, p.tanh(other)) * 0.25)

    def index(self, x, axis):
        rows = p.remainder(p.iota(x.shape[0]) * 2 + 1, x.shape[0])
        if self.random.random() < 0.5:
            return p.gather(x, [rows])
        return p.scatter(x, self.like(x.shape), [rows], self.random.random() < 0.5)

    def inner(self, shape, *params):
        writer = Writer(self.random.random(), [*self.pool, *params], self.depth + 1)
        writer.grow(3)
        return writer.like(shape)

    def branch(self, x, axis):
        flag = p.reshape(p.reduce_sum(x, range(x.rank)), []) < 0.123
        arms = [lambda: [self.inner(x.shape), self.inner(x.shape)]] * 2
        first, second = branch(flag, *arms)
        return first + second

    def loop(self, x, axis):
        def body(i, a, b):
            return [i < 2, i + 1, p.tanh(self.inner(x.shape, b, a)), a]

        return loop(body, [p.constant(0, DType.INT64), x, self.like(x.shape)])[1]


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph(seed):
    choose = random.Random(seed).choice
    known = [choose([1, 2, 3, 4, 6, 8, 14, 20, 35]) for _ in range(3)]
    declared = [Symbol(n, 1).size if choose([0, 0, 1]) else n for n in known]

    def shapes(a, b, c):
        return [(a, b, c), (b, c), (a, 1, c)]

    def program(*inputs):
        writer = Writer(seed, inputs[::-1])
        writer.grow(choose([4, 8, 16]))
        return [writer.pool[-1], writer.pick(), writer.pick()]

    def inputs(actual):
        return [sample(shape, "float64", seed) for shape in shapes(*actual)]

    graph = trace(program, *inputs(known), shapes=shapes(*declared))
    run = native(graph, wide_target() if seed % 4 == 0 else None)
    compare(run, graph, *inputs(known), tolerance=1e-2)
    other = [n if isinstance(n, int) else choose([1, 2, 5, 9]) for n in declared]
    if declared != known and not graph.conditions:
        compare(run, graph, *inputs(other), tolerance=1e-2)
