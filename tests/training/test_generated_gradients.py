"""Random programs with nested control flow, whose gradients are held against eager's.

OARLOCK_PROGRAMS=500 runs more of them.
"""

import os
import random

import numpy as np
import paddle
import pytest
from harness.comparing import same
from harness.twins import data, weighted

import oarlock

PROGRAMS = int(os.environ.get("OARLOCK_PROGRAMS", "6"))
NAMES = ["a", "b", "c"]


class Writer:
    """Tests read only counters and an input, so that no path hangs on rounding."""

    def __init__(self, seed):
        self.random, self.loops = random.Random(seed), 0

    def tensor(self):
        x, y = self.random.choices(NAMES, k=2)
        return self.random.choice(
            [
                *(x, f"({x} * {y}).sin()", f"({x} @ w).tanh()", f"{x}.detach() - {y}.flip(0)"),
                *(f"({x} + v).cos()", f"rows[-1] * {x}.mean(0).sin()", f"{x}.atan()"),
                *(
                    f"({x} if {self.test()} else {y} * v)",
                    f"paddle.stack(rows).mean(0) + {x}[n % 2]",
                ),
            ]
        )

    def test(self):
        return f"flags[(n + {self.random.randint(0, 4)}) % 5]"

    def block(self, depth, in_loop):
        count = self.random.randint(1, 3)
        return [f"    {line}" for _ in range(count) for line in self.statement(depth, in_loop)]

    def statement(self, depth, in_loop):
        kind, name = self.random.randrange(10 if depth else 6), self.random.choice(NAMES)
        if kind < 3:
            return [f"{name} = {self.tensor()}", "n = n + 1"]
        if kind == 3:
            return [f"rows.append({self.tensor()})"]
        if kind == 4:
            return [f"row = ({self.tensor()})[0]", f"{name} = {name} * 0.5", f"{name}[1] = row"]
        if kind == 5:
            jumps = ["return a, b * c", *["break", "continue"] * in_loop]
            return [f"if {self.test()}:", f"    {self.random.choice(jumps)}"]
        inner = self.block(depth - 1, in_loop or kind > 7)
        if kind < 8:
            return [f"if {self.test()}:", *inner, "else:", *self.block(depth - 1, in_loop)]
        self.loops += 1
        return [f"for i{self.loops} in range(limit):", *inner]

    def source(self):
        lines = [
            "def program(a, b, w, v, flags, limit):",
            "    c, n, rows = a * b, limit * 0, [b]",
            *self.block(2, False),
            *self.block(2, False),
            "    return a * paddle.concat(rows).mean(), b * c",
        ]
        return "\n".join(lines)


def gradients(run, seed, order):
    draw = np.random.default_rng(seed)
    shapes = [(2, 3), (2, 3), (3, 3), (3,)]
    arrays = [data(*shape, seed=seed + n, dtype="float64") for n, shape in enumerate(shapes)]
    inputs = [paddle.to_tensor(array, stop_gradient=False) for array in arrays]
    results = run(*inputs, paddle.to_tensor(draw.random(5) < 0.4), paddle.to_tensor(seed % 4))
    loss = weighted(results)
    if order == 2:
        grads = paddle.grad(loss, inputs, create_graph=True, allow_unused=True)
        loss = loss + weighted([grad * grad for grad in grads if grad is not None])
    loss.backward()
    # Eager's own second derivatives give zeros in some ops, and nothing in others.
    grads = [paddle.zeros_like(x) if x.grad is None and order == 2 else x.grad for x in inputs]
    return [results, grads]


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_gradients_of_a_program(seed):
    source, namespace = Writer(seed).source(), {"paddle": paddle}
    print(source)
    exec(source, namespace)
    program = namespace["program"]
    # Eager has no second derivative of a write, or of some of these ops.
    order = 1 if any(word in source for word in ("[1] =", "atan", "flip")) else 2
    compiled = oarlock.to_static(program, full_graph=True)
    for call in range(5):
        same(gradients(compiled, call, order), gradients(program, call, order), 1e-8)
