"""Random programs with nested control flow on tensors, compiled against eager.

OARLOCK_PROGRAMS=5000 runs more of them.
"""

import os
import random
import types

import paddle
import pytest
from harness.programs import ProgramWriter
from harness.twins import observed, tensor

import oarlock
from oarlock.api.explaining.report import report_of

PROGRAMS = int(os.environ.get("OARLOCK_PROGRAMS", "60"))
TENSORS = ["a", "b", "box.value", "pair[0]", "table['key']"]
NUMBERS = ["n", "box.count"]

PRELUDE = """
def program(a, b, limit, box, log):
    n, maybe, pair, table, rows = 0, None, [a, b], {'key': b}, [a]
    def helper(x, y):
        nonlocal n
        if x.sum() > y.sum():
            n += 1
            return x - y
        return y * 0.5 if n % 2 else x
    def stream(x):
        for k in range(3):
            yield x + k
"""
RESULT = "return a, b, n, maybe, pair, table, paddle.stack(rows)"


class PythonWriter(ProgramWriter):
    """Every value stays a small multiple of a power of two, so no comparison hangs on rounding."""

    prelude, result = PRELUDE, RESULT

    def place(self):
        return self.random.choice(TENSORS)

    def tensor(self):
        return self.pick(
            self.place,
            lambda: f"({self.place()} + {self.place()}).clip(-9, 9)",
            lambda: f"({self.place()} - {self.random.choice(NUMBERS)} % 3)",
            lambda: f"-{self.place()}.flip(0)",
            lambda: f"helper({self.place()}, {self.place()}).floor()",
            lambda: f"({self.place()} if {self.test(0)} else {self.place()} + 1)",
            lambda: "(a if maybe is None else maybe)",
            lambda: "rows[-1]",
        )

    def test(self, depth=2):
        simple = [
            lambda: f"{self.place()}.sum() > {self.random.randint(-3, 6)}",
            lambda: f"{self.place()}[{self.random.randint(0, 2)}]",
            lambda: f"-2 < {self.place()}.min() < 3",
            lambda: f"{self.random.choice(NUMBERS)} % 2",
            lambda: "len(rows) < limit",
        ]
        compound = [
            lambda: f"({self.test(depth - 1)} and {self.test(depth - 1)})",
            lambda: f"({self.test(depth - 1)} or {self.test(depth - 1)})",
            lambda: f"(not {self.test(depth - 1)})",
            lambda: f"any(v > 2 for v in {self.place()})",
        ]
        return self.pick(*simple, *compound * (depth > 0))

    def simple_statements(self, in_loop):
        return [
            *[lambda: [f"{self.place()} = {self.tensor()}"]] * 4,
            lambda: [f"{self.random.choice(NUMBERS)} += {self.random.randint(1, 3)}"],
            lambda: [f"maybe = {self.pick(self.tensor, lambda: 'None')}"],
            lambda: [f"rows.append({self.tensor()})"],
            lambda: [f"log.append({self.tensor()})"],
            lambda: ["a, b = b, a"],
            lambda: ["pair = [pair[1], a]"],
            lambda: ["b = b + 0", f"b[{self.random.randint(0, 2)}] = a[0]"],
            lambda: [f"if {self.test()}:", f"    {self.jump(in_loop)}"],
        ]

    def compound_statements(self):
        return [*super().compound_statements(), self.attempt]

    def jump(self, in_loop):
        return self.random.choice([RESULT, "print(n)", *["break", "continue"] * (2 * in_loop)])

    def loop_head(self, i):
        return self.pick(
            lambda: [f"for {i} in range(limit):"],
            lambda: [f"for {i} in range(2):"],
            lambda: [f"for {i}, b in enumerate(stream(a)):"],
            lambda: [f"{i} = 0", f"while {i} < 3 and {self.test(1)}:", f"    {i} += 1"],
        )

    def attempt(self, depth, in_loop):
        body = [*self.block(depth, in_loop), f"    if {self.test()}:", "        raise KeyError"]
        ending = ["finally:", "    n += 1"] * (self.random.random() < 0.5)
        return ["try:", *body, "except KeyError:", *self.block(0, in_loop), *ending]


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_program_is_one_graph_and_agrees_with_eager(seed):
    (source, program), draw = PythonWriter(seed).write(), random.Random(seed)
    compiled = oarlock.to_static(
        program, full_graph=True, backend=["native", "paddle"][seed % 3 > 0]
    )
    for _ in range(6):
        a, b, c = (tensor([draw.randint(-3, 4) for _ in range(3)]) for _ in range(3))
        box = types.SimpleNamespace(value=c, count=0)
        args = a, b, paddle.to_tensor(draw.randint(0, 3)), box, []
        assert observed(compiled, args) == observed(program, args), source
    report = report_of(compiled._engine)
    assert (compiled.get_traced_count(), report.breaks) == (1, []), source
