"""Writes random Python functions with nested control flow."""

import abc
import random

import paddle


class ProgramWriter(abc.ABC):
    """The control flow of a function called `program`. A subclass gives its expressions."""

    prelude: str  # The function's first lines.
    result: str  # Its last statement.

    def __init__(self, seed):
        self.random, self.loops = random.Random(seed), 0

    @abc.abstractmethod
    def test(self):
        """A condition."""

    @abc.abstractmethod
    def simple_statements(self, in_loop):
        """Functions that each give the lines of a statement with no block in it."""

    def loop_head(self, counter):
        return [f"for {counter} in range(limit):"]

    def compound_statements(self):
        return [self.branch, self.branch, self.loop, self.loop]

    def pick(self, *makers):
        return self.random.choice(makers)()

    def block(self, depth, in_loop):
        count = self.random.randint(1, 3)
        return [f"    {line}" for _ in range(count) for line in self.statement(depth, in_loop)]

    def statement(self, depth, in_loop):
        nested = [lambda x=x: x(depth - 1, in_loop) for x in self.compound_statements()]
        return self.pick(*self.simple_statements(in_loop), *nested * (2 * (depth > 0)))

    def otherwise(self, depth, in_loop):
        return ["else:", *self.block(depth, in_loop)] if self.random.random() < 0.4 else []

    def branch(self, depth, in_loop):
        return [f"if {self.test()}:", *self.block(depth, in_loop), *self.otherwise(depth, in_loop)]

    def loop(self, depth, in_loop):
        self.loops += 1
        head = self.loop_head(f"i{self.loops}")
        return [*head, *self.block(depth, True), *self.otherwise(depth, in_loop)]

    def write(self):
        """The source, and its function."""
        lines = [*self.block(2, False), *self.block(2, False), f"    {self.result}"]
        source, namespace = self.prelude + "\n".join(lines), {"paddle": paddle}
        exec(source, namespace)
        return source, namespace["program"]
