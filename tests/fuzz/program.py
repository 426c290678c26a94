"""A generated program as plain data, and the Layer and tensors that it stands for."""

import dataclasses
import functools
import re
from typing import NamedTuple

import numpy as np
import paddle

from fuzz.data import OUTLIERS, tensor_for

CALLS = 3
"""A program is called so many times, with other numbers and free sizes at each."""
EXPORTS = ("loaded", "onnx")


class Given(NamedTuple):
    """An argument, or a weight if its name starts with `w`."""

    dtype: str
    shapes: tuple  # One for each call.
    below: int = 0  # For indices, what they stay below.
    view: str = ""  # How the caller makes it of `x0`, whose memory it then shares.
    is_wild: bool = False  # It has NaN and infinities.
    is_turned: bool = False  # At the last call, its memory is in the order of its transpose.
    pattern: str = ""  # One of those in `data.py`. Without one the numbers are dense.

    def __repr__(self):
        options = {name: getattr(self, name) for name in self._field_defaults}
        listed = "".join(f", {name}={value!r}" for name, value in options.items() if value)
        is_fixed = len(set(self.shapes)) == 1
        shapes = f"({self.shapes[0]},) * {CALLS}" if is_fixed else self.shapes
        return f"Given({self.dtype!r}, {shapes}{listed})"


@dataclasses.dataclass(frozen=True)
class Program:
    seed: int
    engine: str  # A name in `engines.ENGINES`.
    mode: str  # "infer", "backward" after the call, or a "step" of the optimizer within it.
    given: dict
    lines: tuple  # One that ends in a mark, such as `# sums`, gets noise in `rounding.py`.
    outputs: tuple
    optimizer: str = ""
    has_small_limits: bool = False
    cpu: str = ""
    is_optimised: bool = False  # By LLVM, which then takes four times as long.
    left_out: str = ""  # An output that is not in the loss. Eager ops then make the arguments.
    calls: tuple = tuple(range(CALLS))

    @property
    def is_wild(self):
        return any(self.given[name].is_wild for name in self.names("x"))

    @property
    def has_outliers(self):
        names = self.names("x") + self.names("w")
        return any(self.given[name].pattern in OUTLIERS for name in names)

    @property
    def may_swap_zeros(self):
        """Whether it has a derivative for which zeros and no gradient are a known difference."""
        orders = self.source().count("create_graph=True")
        has_blocks = bool(re.search(r"\b(if|for|while) ", self.source()))
        return orders > 1 or (orders == 1 and has_blocks)

    def without_handlers(self):
        """The same program, but what it would catch is raised."""
        lines = tuple(line.replace("except Exception:", "except ():") for line in self.lines)
        return dataclasses.replace(self, lines=lines)

    def widened(self):
        """The same program in float64."""
        wide = lambda text: text.replace("float32", "float64")  # noqa: E731
        given = {name: spec._replace(dtype=wide(spec.dtype)) for name, spec in self.given.items()}
        return dataclasses.replace(self, given=given, lines=tuple(map(wide, self.lines)))

    def names(self, initial):
        used = set(re.findall(r"\w+", " ".join((*self.lines, *self.outputs))))
        return [name for name in self.given if name in used and name[0] == initial]

    def makes_leaf(self, name):
        """And writes to no new tensor of that name, which eager may give a `grad` by accident."""
        _, made, rest = self.source().rpartition(f"{name}.stop_gradient")
        is_written = re.search(rf"{name} = .*^ *{name}(\[|\.\w+_\()", rest, re.S | re.M)
        return bool(made) and not is_written

    def source(self, lines=None):
        body = [f"{name} = self.{name}" for name in self.names("w")]
        body += self.lines if lines is None else lines
        if self.mode == "step":
            body += [f"total([{', '.join(self.outputs)}]).backward()"]
            body += ["self.optimizer.step()", "self.optimizer.clear_grad()"]
        body += [f"return [{', '.join(self.outputs)}]"]
        return "\n    ".join([f"def forward({', '.join(['self', *self.names('x')])}):", *body])

    def script(self):
        """Python that runs it again."""
        given = {name: self.given[name] for name in self.names("x") + self.names("w")}
        given |= {"x0": self.given["x0"]} if any(spec.view for spec in given.values()) else {}
        parts = ["from fuzz.program import Given, Program", "from fuzz.search import replay", ""]
        parts.append("program = Program(")
        for field, value in (vars(self) | {"given": given}).items():
            if field == "given":
                parts += [
                    "    given={",
                    *(f"        {k!r}: {v}," for k, v in given.items()),
                    "    },",
                ]
            elif field == "lines":
                parts += ["    lines=(", *(f"        {line!r}," for line in value), "    ),"]
            elif value != getattr(Program, field, None):
                parts.append(f"    {field}={value!r},")
        return "\n".join([*parts, ")", 'if __name__ == "__main__":', "    replay(program)"])


def total(outputs):
    """A loss that weighs neighbouring elements differently."""
    loss = 0
    for y in outputs:
        if y.is_floating_point() and not y.stop_gradient:
            flat = y.reshape([-1])
            weights = paddle.arange(flat.shape[0]) % 7 - 2
            loss = loss + (flat * weights.astype(flat.dtype)).sum().astype("float64")
    return loss


def scope():
    return {"np": np, "paddle": paddle, "F": paddle.nn.functional, "total": total}


class Subject:
    """A fresh Layer of the program. `place` moves a tensor to the memory that it is to have."""

    def __init__(self, program, place=lambda tensor: tensor, lines=None, **names):
        self.program, self.place = program, place
        names |= scope()
        exec(program.source(lines), names)
        self.layer = layer = type("Net", (paddle.nn.Layer,), {"forward": names["forward"]})()
        layer.log, layer.count = [], 0
        for name in program.names("w"):
            value = place(tensor_for(name, program.given[name], 0, program.seed, False))
            weight = paddle.base.framework.EagerParamBase(value.shape, value.dtype)
            value._share_buffer_to(weight)
            layer.add_parameter(name, weight)
        if program.mode == "step":
            layer.optimizer = eval(program.optimizer, names | {"weights": layer.parameters()})

    def arguments(self, call):
        program = self.program

        @functools.cache
        def argument(name):
            given = program.given[name]
            if given.view:
                return eval(given.view, {"x0": argument("x0")})
            tensor = tensor_for(name, given, call, program.seed, False)
            is_turned = given.is_turned and call == CALLS - 1
            tensor = self.place(tensor.T.clone()).T if is_turned else self.place(tensor)
            tensor.stop_gradient = program.mode != "backward" or not tensor.is_floating_point()
            return tensor

        return [*map(argument, program.names("x"))]

    def observe(self, function, call):
        """All that a call gives or changes, as arrays by name."""
        program, arguments, layer = self.program, self.arguments(call), self.layer
        paddle.seed(program.seed + call)
        paddle.rand([program.seed % 700 + 1])  # The generator may be anywhere in its state.
        with paddle.set_grad_enabled(program.mode != "infer"):
            outputs = function(*(x.clone() if program.left_out else x for x in arguments))
        outputs = outputs if isinstance(outputs, list | tuple) else [outputs]
        seen = dict(zip([f"result {name}" for name in program.outputs], outputs, strict=True))
        held = dict(zip(program.names("x"), arguments, strict=True), **layer.state_dict())
        if program.mode == "backward":
            terms = [y for name, y in seen.items() if name != f"result {program.left_out}"]
            if paddle.is_tensor(loss := total(terms)):
                loss.backward()
            leaves = {
                f"the new leaf {name}": y
                for name, y in zip(program.outputs, outputs, strict=True)
                if program.makes_leaf(name) and not y.stop_gradient
            }
            for name, x in (held | leaves).items():
                if not program.may_swap_zeros:
                    seen[f"whether {name} has a gradient"] = x.grad is not None
                seen[f"gradient of {name}"] = paddle.zeros_like(x) if x.grad is None else x.grad
        seen["the generator's next draws"] = paddle.randint(0, 2**30, [2])
        seen |= held | {f"log {i}": x for i, x in enumerate(layer.log)} | {"count": layer.count}
        seen = {name: np.array(x.numpy() if paddle.is_tensor(x) else x) for name, x in seen.items()}
        layer.clear_gradients()
        layer.log.clear()
        return seen
