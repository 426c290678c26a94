"""The ops of autograd within a program, such as `paddle.grad`. Differentiation removes them."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from oarlock.graph import Block, DType, Node, Op, TensorType, Value, current_builder

Presence: TypeAlias = tuple[bool, ...]
"""Which of several results have a gradient."""

_serials = itertools.count()


class Identity(Op):
    """An identity op whose result is a distinct tensor, which no pass merges with another."""

    def __call__(self, x: Value) -> Value:
        return current_builder().add(self, [x], [x.type], {"serial": next(_serials)}).output

    def describe(self, node: Node, operands: list[str]) -> str:
        return f"{self.name}({operands[0]})"


class GradientOperands(NamedTuple):
    outputs: list[Value]
    seeds: list[Value]
    targets: list[Value]
    stops: list[Value]


class Gradient(Op):
    """`paddle.grad`: the gradient of each target, given a seed for each output.

    Nothing flows back through the `stops`. The results have gradients in turn if `create_graph`.
    A target that nothing reaches fails the graph. If the node `reports`, it gets zeros instead, and
    the gradients are followed by a flag for each that says whether it was reached.
    """

    def __call__(
        self,
        operands: GradientOperands,
        create_graph: bool,
        reports: bool = False,
        allow_unused: bool = False,
    ) -> list[Value]:
        counts = tuple(map(len, operands))
        attrs = {"counts": counts, "create_graph": create_graph, "reports": reports}
        attrs["allow_unused"] = allow_unused
        types = [target.type for target in operands.targets]
        types += [TensorType(DType.BOOL, ())] * (len(types) * reports)
        return current_builder().add(self, itertools.chain(*operands), types, attrs).outputs

    def operands(self, node: Node) -> GradientOperands:
        rest = iter(node.inputs)
        return GradientOperands(*(list(itertools.islice(rest, n)) for n in node.attrs["counts"]))


class TracedBackward(NamedTuple):
    """A traced backward. Its block takes the results, then the gradients of those `given` one.

    It yields a gradient for each of the sources at the positions `yields`.
    """

    given: Presence
    yields: tuple[int, ...]
    block: Block


class CustomGradient(Op):
    """A custom VJP: returns its `results`, whose gradients reach the `sources` through a block.

    With `fills_zeros` there is one block, and it takes zeros for a gradient that is absent.
    Otherwise there is a block for each set of gradients that may be present.
    """

    def __call__(
        self,
        results: Sequence[Value],
        sources: Sequence[Value],
        backwards: Sequence[TracedBackward],
        fills_zeros: bool = True,
        is_pylayer: bool = False,
    ) -> list[Value]:
        cases = tuple(case[:2] for case in backwards)
        attrs = {"cases": cases, "fills_zeros": fills_zeros, "is_pylayer": is_pylayer}
        types, blocks = [x.type for x in results], [case.block for case in backwards]
        return current_builder().add(self, [*results, *sources], types, attrs, blocks).outputs

    def sources(self, node: Node) -> list[Value]:
        return node.inputs[len(node.outputs) :]

    def is_pylayers(self, value: Value) -> bool:
        """Whether it is the result of a PyLayer, where Paddle drops what a hook returns."""
        return value.node is not None and value.node.op is self and value.node.attrs["is_pylayer"]

    def is_hook(self, node: Node) -> bool:
        return node.op is self and not node.attrs["is_pylayer"] and len(set(node.inputs)) == 1

    def backward(self, node: Node, present: Presence) -> TracedBackward | None:
        for (given, yields), block in zip(node.attrs["cases"], node.blocks, strict=True):
            if node.attrs["fills_zeros"] or given == present:
                return TracedBackward(given, yields, block)
        return None

    def is_ordered(self, node: Node) -> bool:
        return False


leaf = Identity("leaf")
"""What `stop_gradient = False` makes of a tensor: gradients reach it, and go no further."""

optimization_barrier = Identity("optimization_barrier")
"""An optimization barrier: a value that stays distinct while the graph around it is simplified."""

snapshot = Identity("snapshot")
"""A parameter as the forward pass saw it. The backward pass recomputes from this."""

grad_defined = Identity("grad_defined")
"""A flag by which a `select` puts zeros for an absent gradient. Nothing flows back from those."""

gradient = Gradient("gradient")
custom_gradient = CustomGradient("custom_gradient")
