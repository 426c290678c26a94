"""Random programs with nested control flow, whose gradients are held against eager's.

OARLOCK_PROGRAMS=500 runs more of them.
"""

import os

import numpy as np
import paddle
import pytest
from harness.comparing import same
from harness.programs import ProgramWriter
from harness.twins import data, weighted

import oarlock

PROGRAMS = int(os.environ.get("OARLOCK_PROGRAMS", "6"))
NAMES = ["a", "b", "c"]


class GradientWriter(ProgramWriter):
    """Tests read only counters and an input, so that no path hangs on rounding."""

    prelude = "def program(a, b, w, v, flags, limit):\n    c, n, rows = a * b, limit * 0, [b]\n"
    result = "return a * paddle.concat(rows).mean(), b * c"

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

    def simple_statements(self, in_loop):
        name = self.random.choice(NAMES)
        jumps = ["return a, b * c", *["break", "continue"] * in_loop]
        return 2 * [
            *[lambda: [f"{name} = {self.tensor()}", "n = n + 1"]] * 3,
            lambda: [f"rows.append({self.tensor()})"],
            lambda: [f"row = ({self.tensor()})[0]", f"{name} = {name} * 0.5", f"{name}[1] = row"],
            lambda: [f"if {self.test()}:", f"    {self.random.choice(jumps)}"],
        ]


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
    source, program = GradientWriter(seed).write()
    print(source)
    # Eager has no second derivative of a write, or of some of these ops.
    order = 1 if any(word in source for word in ("[1] =", "atan", "flip")) else 2
    compiled = oarlock.to_static(program, full_graph=True)
    for call in range(5):
        same(gradients(compiled, call, order), gradients(program, call, order), 1e-8)
