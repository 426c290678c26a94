"""Writes single calls of kernels as Python, with their arguments as eager wants them."""

from collections.abc import Sequence

import paddle

from oarlock.formats.errors import Malformed
from oarlock.formats.files.program import Operation, PaddleProgram, Var
from oarlock.formats.to_python import loaded_ops, old_kernels
from oarlock.formats.to_python.arguments import check_attribute, check_sizes, guarded
from oarlock.formats.to_python.numbers import Item, Numbers
from oarlock.formats.to_python.statements import Source
from oarlock.host import eager
from oarlock.host.files import NO_DTYPE
from oarlock.host.kernels import kernel_named
from oarlock.host.signatures import REQUIRED, OpParameter, OpSignature, signature_of
from oarlock.ops.formulas import op_def


class CallWriter:
    def __init__(self, program: PaddleProgram) -> None:
        self.program, self.source = program, Source()
        self.names: dict[Var, str] = {}
        self.changing: set[Var | None] = set()
        self.numbers = Numbers(self.source, self.names.__getitem__, self.changing, program.release)
        self.lengths: dict[Var, str] = {}  # The list that each fresh `array_length` measured.

    def declare(self, variables: Sequence[Var]) -> list[str]:
        self.names.update((var, self.source.variable()) for var in variables)
        return [self.names[var] for var in variables]

    def kernel_call(self, name: str, operation: Operation) -> list[str]:
        """An expression for each of the op's results that eager gives."""
        signature = signature_of(name)
        try:
            function = old_kernels.old_kernel(name, self.program.release)
            function = function or loaded_ops.ADAPTERS.get(name) or kernel_named(name).function
        except KeyError:
            signature = None
        if signature is None:
            raise Malformed(f"it has the op {operation.name!r}, which oarlock cannot run")
        if len(operation.inputs) > len(signature.operands):
            raise ValueError(f"it has {len(operation.inputs)} operands")
        arguments = [self.argument(operation, signature, p) for p in signature.parameters]
        call = self.source.call(guarded(name, function), *arguments)
        if len(signature.results) == 1:
            return [call]
        results = self.source.let(call)
        if state := op_def(name).state:  # Eager updates it in place.
            self.source.do(results)
            named = zip(signature.parameters, arguments, strict=True)
            return [f"{results}[0]", *(text for p, text in named if p.name in state)]
        return [f"{results}[{position}]" for position in range(len(signature.results))]

    def argument(self, operation: Operation, signature: OpSignature, parameter: OpParameter) -> str:
        source, kind = self.source, parameter.kind
        var = dict(zip(signature.operands, operation.inputs, strict=False)).get(parameter.name)
        if kind == "place":
            return source.literal(eager.place_of(paddle.get_device()))
        if var is None:
            value = operation.attrs.get(parameter.name, parameter.default)
            if value is REQUIRED:
                raise ValueError(f"it lacks {parameter.name!r}")
            check_attribute(operation.name, parameter, value)
            return source.literal(NO_DTYPE if kind == "dtype" and not value else value)
        if kind == "intarray" and (items := self.numbers.items(var)) is not None:
            check_sizes(operation, parameter.name, items)
            return f"[{', '.join(map(self.numbers.text, items))}]"
        if kind == "scalar" and len(known := self.numbers.known.get(var, [])) == 1:
            return self.numbers.text(known[0])
        return self.names[var]

    def truth(self, var: Var) -> str:
        known = self.numbers.known.get(var)
        return self.numbers.text(known[0]) if known else self.names[var]

    def integer(self, var: Var) -> str:
        (item,) = self.integers(var)
        return self.numbers.text(item)

    def integers(self, var: Var, count: int | None = None) -> list[Item]:
        if (items := self.numbers.items(var)) is None:
            items = [
                self.source.let(f"int({self.names[var]}[{i}].item())") for i in range(count or 1)
            ]
        return items

    def passed(self, variables: Sequence[Var | None]) -> list[str]:
        """What crosses the edge of a block. A list does so as a copy."""
        pairs = [(self.names[var], var.kind) for var in variables if var]
        return [f"list({name})" if kind == "array" else name for name, kind in pairs]
