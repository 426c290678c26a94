"""Turns a Paddle program into a Python function that calls eager kernels.

That function is compiled like any other, so a loaded model runs natively, trains, and saves again.
"""

from collections.abc import Callable, Sequence
from typing import Any

from oarlock.formats.errors import Malformed
from oarlock.formats.files.program import CURRENT, Operation, PaddleProgram, Region, Var, walk
from oarlock.formats.to_python import loaded_ops, old_kernels
from oarlock.formats.to_python.calls import CallWriter
from oarlock.formats.to_python.forms import EXPRESSIONS, STATEMENTS

_WRITTEN_OPERAND = {"assign_out_": 1}  # Other ops in place write to their first.
_NOT_IN_PLACE = ("batch_norm_", "share_data_")
_MOVERS = ("builtin.combine", "array_write", "select_input")  # They pass on any operand.


def to_python(program: PaddleProgram) -> Callable[..., list[Any]]:
    """A function of the weights, as a list in the program's order, and then of the inputs."""
    translator = _ProgramTranslator(program)
    try:
        return translator.function()
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        detail = f"{type(error).__name__}: {error}"[:200]
        raise Malformed(f"its op {translator.current!r} is not well-formed ({detail})") from None


def _written(operation: Operation) -> Var | None:
    if operation.name.endswith("_") and operation.name not in _NOT_IN_PLACE and operation.inputs:
        return operation.inputs[_WRITTEN_OPERAND.get(operation.name, 0)]
    return None


def _weight_views(program: PaddleProgram) -> set[Var | None]:
    """The values that may share memory with a weight. An op's view is of its first operand."""
    views: set[Var | None] = set(program.weights.values())
    count = 0
    while count < len(views):
        count = len(views)
        for operation in walk(program.operations):
            is_mover = operation.regions or operation.name.startswith(_MOVERS)
            results = [var for region in operation.regions for var in region.results]
            if views.intersection([*operation.inputs[: None if is_mover else 1], *results]):
                views.update(operation.outputs, *(region.params for region in operation.regions))
                views.add(_written(operation))
                views.discard(None)
    return views


class _ProgramTranslator(CallWriter):
    current = ""  # The op to blame for an error.

    def function(self) -> Callable[..., list[Any]]:
        program, source = self.program, self.source
        self.changing.update(map(_written, walk(program.operations)))
        # An op in place gives its variable a new tensor, so that no view sees the change.
        for position, var in enumerate(program.weights.values()):
            self.names[var] = source.let(
                f"weights[{position}]{'.clone()' * (var in self.changing)}"
            )
        parameters = self.declare(list(program.inputs.values()))
        written = {var: self.names[var] for var in program.inputs.values() if var in self.changing}
        for (label, var), name in zip(program.inputs.items(), parameters, strict=True):
            if var in written and len(parameters) > 1:
                others = f"[{', '.join(x for x in parameters if x != name)}]"
                source.do(source.call(loaded_ops.check_apart, source.literal(label), name, others))
        for var, name in written.items():
            self.names[var] = source.let(f"{name}.clone()")
        self.operations(program.operations)
        for var, name in written.items():  # The caller's tensor may be a view.
            source.do(f"{name}[...] = {self.names[var]}")
        for position, var in enumerate(program.weights.values()):
            if var in self.changing:
                source.do(source.call(loaded_ops.store, f"weights[{position}]", self.names[var]))
        views = _weight_views(program)  # A caller could write to a frozen weight through one.
        results = [self.names[var] + ".clone()" * (var in views) for _, var in program.outputs]
        source.do(f"return [{', '.join(results)}]")
        return source.function(["weights", *parameters])

    def operations(self, operations: Sequence[Operation]) -> None:
        for operation in operations:
            self.current = operation.name
            self.numbers.follow(operation)
            if operation.name == "if":
                self.branch(operation)
            elif operation.name == "while":
                self.loop(operation)
            elif operation.name == "pylayer":
                self.region(operation.regions[0], self.declare(operation.outputs))
            elif operation.name in STATEMENTS:
                STATEMENTS[operation.name](self, operation, *operation.inputs)
            elif not operation.name.startswith(("cf.", "builtin.shadow_output")):
                self.compute(operation)  # Paddle keeps stacks, in `cf`, for gradients alone.

    def compute(self, operation: Operation) -> None:
        source, target, outputs = self.source, _written(operation), operation.outputs
        name = operation.name.removesuffix("_").replace("legacy_reshape", "reshape")
        if name in EXPRESSIONS:
            values = [EXPRESSIONS[name](self, operation, *operation.inputs)]
        else:
            values = self.kernel_call(name, operation)
        is_taped = any(var and not var.stop_gradient for var in operation.inputs)
        for var, value in zip(outputs, values, strict=False):
            value = self.as_declared(name, var, value)
            if is_taped and var.stop_gradient and var.kind == "tensor" and var.dtype.is_float:
                value += ".detach()" if name not in ("array_read", "array_to_tensor") else ""
            if target is None or var is not outputs[0]:
                self.names[var] = source.let(value)
            else:
                self.names[var] = self.names[target]
                source.assign([self.names[var]], [value])

    def as_declared(self, op: str, var: Var, value: str) -> str:
        """A result with the dtype and rank that it had in the release that wrote the program."""
        release, source = self.program.release, self.source
        if release >= CURRENT or var.kind != "tensor":
            return value
        if op in old_kernels.NARROWER_RESULTS and release < (3, 0):
            value = f"{value}.astype({source.literal(var.dtype)})"
        if var.shape[-1:] == (1,) and (op == "slice" or release < old_kernels.ZERO_RANK):
            value = source.call(old_kernels.with_rank, value, source.literal(len(var.shape)))
        return value

    def region(self, region: Region, targets: list[str]) -> None:
        self.lengths.clear()
        self.operations(region.operations)
        if len(region.results) != len(targets):
            raise ValueError(f"a block gives {len(region.results)} values for {len(targets)}")
        self.source.assign(targets, self.passed(region.results))
        self.lengths.clear()

    def branch(self, operation: Operation) -> None:
        (flag,), (first, second) = operation.inputs, operation.regions
        if flag is None:
            raise ValueError("it has no condition")
        targets = self.declare(operation.outputs)
        with self.source.suite(f"if {self.truth(flag)}"):
            self.region(first, targets)
        with self.source.suite("else"):
            self.region(second, targets)

    def loop(self, operation: Operation) -> None:
        (body,) = operation.regions
        targets = [self.source.variable(), *self.declare(body.params)]
        if len(targets) != len(operation.inputs):
            raise ValueError("its block takes other values than it is given")
        self.source.assign(targets, self.passed(operation.inputs))
        first = operation.inputs[0]
        # A loop that is always entered is traced from its body, where its values get their types.
        is_entered = self.numbers.constants(first) == [True]
        with self.source.suite("while True" if is_entered else f"while {targets[0]}"):
            self.region(body, targets)
            if is_entered:
                with self.source.suite(f"if not {targets[0]}"):
                    self.source.do("break")
        self.names.update(zip(operation.outputs, targets[1:], strict=True))
