"""Writes the calls, branches and loops of a graph as Paddle's ops."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from oarlock.formats.export.binding import Bound, bound
from oarlock.formats.files.program import Region, Var
from oarlock.formats.to_paddle.ops import OpWriter, padded_var, var_of
from oarlock.formats.to_paddle.primitives import PRIMITIVES
from oarlock.graph import MOST_AXES, Block, DType, Node, Polynomial, TensorType, Type, Value, sizes
from oarlock.ops import primitives as p
from oarlock.ops.calls import called_name, leaves
from oarlock.ops.operands import Scalar
from oarlock.ops.registry import Declined


def has_form(node: Node) -> bool:
    """Whether one op stands for the call. Its attributes must be constants, and real."""
    if (binding := bound(node)) is None:
        return False
    signature = binding.signature
    for parameter in signature.parameters:
        given = leaves(binding.arguments[parameter.name])
        if parameter.kind == "unknown[]" or any(isinstance(x, complex) for x in given):
            return False
        varies = any(isinstance(x, Value | Scalar | Polynomial) for x in given)
        if varies and parameter.name not in signature.operands:
            return False
    return True


class PaddleWriter(OpWriter):
    primitives = PRIMITIVES
    is_in_loop = False

    def why_declined(self, node: Node) -> str:
        if name := called_name(node):
            return f"`{name}` with these arguments has no form in Paddle's files"
        if any(x.rank > MOST_AXES for x in node.outputs):
            return f"a step needs more than the {MOST_AXES} axes that Paddle's tensors can have"
        return f"`{node.op}` has no form in Paddle's files"

    def call(self, node: Node) -> list[Var]:
        binding = bound(node)
        if binding is None or not has_form(node):
            raise Declined
        known = dict(zip(binding.results, (var_of(x.type) for x in node.outputs), strict=True))
        outputs, arguments = _outputs(binding, known, node), binding.arguments
        if binding.signature.name == "rnn":
            arguments = {**arguments, "dropout_state_in": self.full(Var(DType.UINT8), 0)}
        operation = self.apply(binding.signature, arguments, outputs)
        if operation.name == "batch_norm":  # As Paddle writes it, and as its passes look for it.
            operation.name = "batch_norm_"
        if operation.name == "unique":
            operation.attrs["is_sorted"], operation.kinds["is_sorted"] = True, "bool"
        return list(known.values())

    @contextmanager
    def region(self) -> Iterator[Region]:
        outer, region = self.operations, Region()
        self.operations = region.operations
        with self.scope():
            yield region
        self.operations = outer

    def owned(self, results: Sequence[Var], params: Sequence[Var | None] = ()) -> list[Var]:
        """Each result as a value of this block alone, since Paddle hands over its memory."""
        made = {var for operation in self.operations for var in operation.outputs}
        outputs: list[Var] = []
        latest: dict[Var, Var] = {}  # Paddle Inference would merge two copies of one value.
        for position, var in enumerate(results):
            is_unchanged = position < len(params) and params[position] is var
            is_local = var in made or (is_unchanged and var not in outputs)
            latest[var] = var if is_local else self.copy(latest.get(var, var))
            outputs.append(latest[var])
            made.discard(var)
        return outputs

    def axes_to_pad(self, type: Type, is_in_loop: bool) -> list[int]:
        """The axes that may be empty. Paddle Inference keeps a block's old result for an empty one.

        A loop pads no axis that only an empty input leaves empty: that would copy on every trip.
        """
        return [
            axis
            for axis, size in enumerate(type.shape if isinstance(type, TensorType) else ())
            if sizes.bounds(size)[0] < 1
            and not (is_in_loop and sizes.symbols_in(size) <= self.size_names.keys())
        ]

    def branch(self, node: Node) -> list[Var]:
        regions, axes = [], [self.axes_to_pad(x.type, self.is_in_loop) for x in node.outputs]
        for block in node.blocks:
            with self.region() as region:
                region.results = self.owned(list(map(self.padded, self.block(block), axes)))
            regions.append(region)
        outputs = [padded_var(var_of(x.type), at) for x, at in zip(node.outputs, axes, strict=True)]
        self.add("if", [self.handles[node.inputs[0]]], outputs).regions = regions
        for output, *results in zip(outputs, *(x.results for x in regions), strict=True):
            output.stop_gradient = all(result.stop_gradient for result in results)
        return list(map(self.cropped, outputs, axes, (var_of(x.type) for x in node.outputs)))

    def loop(self, node: Node) -> list[Var]:
        """Writes a `while` op, which tests first and carries all its results."""
        (block,) = node.blocks
        starts = [self.handles[value] for value in node.inputs]
        starts = [
            self.copy(var, var_of(param.type))
            if var.kind == "tensor" or node in self.shared_lists
            else var
            for var, param in zip(starts, block.params, strict=True)
        ]
        if (parts := _tested_first(block)) is not None:
            return self.rotated(block, starts, *parts)
        starts += [self.placeholder(value.type) for value in node.outputs[len(starts) :]]
        types = [value.type for value in (*block.params, *node.outputs[len(block.params) :])]
        enter = self.full(Var(DType.BOOL), True)
        return self.repeat(block, enter, starts, types, lambda params: self.trip(block, params))

    def trip(self, block: Block, params: Sequence[Var]) -> list[Var]:
        for value, var in zip(block.params, params, strict=False):
            self.define(value, var)
        return self.block(block)

    def repeat(
        self,
        block: Block,
        enter: Var,
        starts: list[Var],
        types: list[Any],
        body: Callable[..., Any],
    ) -> list[Var]:
        axes = [self.axes_to_pad(value.type, True) for value in block.results[1:]][: len(types)]

        def passed() -> list[Var]:
            return list(map(padded_var, map(var_of, types), axes))

        def cropped(given: list[Var]) -> list[Var]:
            return list(map(self.cropped, given, axes, map(var_of, types)))

        starts = list(map(self.padded, starts, axes))
        was_in_loop, self.is_in_loop = self.is_in_loop, True
        with self.region() as region:
            region.params = passed()
            for var in region.params:
                var.stop_gradient = not var.dtype.is_float
            again, *results = body(cropped(region.params))
            results = [again, *map(self.padded, results, axes)]
            region.results = self.owned(results, [None, *region.params])
        self.is_in_loop, outputs = was_in_loop, passed()
        self.add("while", [enter, *starts], outputs).regions = [region]
        for output, start, last in zip(outputs, starts, region.results[1:], strict=True):
            output.stop_gradient = start.stop_gradient and last.stop_gradient
        return cropped(outputs)

    def rotated(
        self, block: Block, starts: list[Var], head: list[Node], branch: Node, tail: list[Node]
    ) -> list[Var]:
        """Loop rotation: the test becomes the loop's, since a branch per trip costs Paddle much."""
        around, count = self.known_sizes, len(starts)
        pure = [node for node in head if not node.op.is_ordered(node)]

        def test(carried: Sequence[Var]) -> Var:
            with self.scope(around):
                return self.trip(Block(block.params, pure, branch.inputs), carried)[0]

        def through(arm: Block, carried: Sequence[Var]) -> list[Var]:
            results = self.trip(Block(block.params, head + arm.nodes, arm.results), carried)
            return self.trip(Block(branch.outputs, tail, block.results[1:]), results)

        def body(params: Sequence[Var]) -> list[Var]:
            carried = through(branch.blocks[0], params)[:count]
            return [test(carried), *carried]

        last = self.repeat(
            block, test(starts), starts, [value.type for value in block.params], body
        )
        with self.scope():
            return through(branch.blocks[1], last)


def _tested_first(body: Block) -> tuple[list[Node], Node, list[Node]] | None:
    """A loop's branch on the flag that also ends it, with the nodes before and after."""
    for position, node in enumerate(body.nodes):
        if node.op is p.branch and node.inputs[0] is body.results[0]:
            return body.nodes[:position], node, body.nodes[position + 1 :]
        is_check = node.op in (p.require, p.check)
        if node.blocks or node.op is p.list_append or (node.op.is_ordered(node) and not is_check):
            return None  # The test is written twice, so it must have no effect.
    return None


def _outputs(binding: Bound, known: dict[int, Var], node: Node) -> list[Var]:
    """All the op's results. The types of those that nothing reads need only be plausible."""
    signature, arguments = binding.signature, binding.arguments
    lists = sum(signature.results)
    singles = len(signature.results) - lists
    length = -(-(max(known, default=0) + 1 - singles) // lists) if lists else 0
    if signature.name == "einsum":
        length = len(arguments["x"])
    like = node.outputs[0] if node.outputs else node.inputs[0]
    dtype = DType.UINT8 if signature.name in ("dropout", "rnn") else like.dtype
    positions = iter(range(singles + lists * length + signature.output_count))

    def tensor() -> Var:
        return known.get(next(positions)) or Var(dtype, (-1,))

    is_list = [*signature.results, *[False] * (signature.output_count - len(signature.results))]
    return [
        Var(kind="vector", items=tuple(tensor() for _ in range(length))) if is_vector else tensor()
        for is_vector in is_list
    ]
