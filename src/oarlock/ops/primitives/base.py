"""What every primitive has: a type rule, a meaning stated in NumPy, and a gradient."""

from typing import Any, TypeAlias

import numpy as np

from oarlock.graph import Node, Op, TensorType, Value, current_builder

Array: TypeAlias = np.ndarray[Any, Any]


class OperandsRefused(TypeError):
    """A primitive is not defined for these dtypes, shapes or attributes."""


class Primitive(Op):
    """An op with one tensor as its result. Calling it adds a node to the current builder."""

    def infer(self, *operands: Any, **attrs: Any) -> TensorType:
        """The type of the result, from the types of the operands."""
        raise NotImplementedError

    def evaluate(self, *operands: Any, **attrs: Any) -> Array:
        """The result, from arrays and from attributes whose sizes are plain integers."""
        raise NotImplementedError

    def pull_back(self, node: Node, grad: Value, position: int) -> Value:
        """The gradient of the float operand at `position`, given that of the result."""
        raise NotImplementedError

    def emit(self, *operands: Value, **attrs: Any) -> Value:
        result = self.infer(*(value.type for value in operands), **attrs)
        return current_builder().add(self, operands, [result], attrs).output

    def verify(self, node: Node) -> None:
        expected = self.infer(*(value.type for value in node.inputs), **node.attrs)
        self.expect(node.output.type == expected, "{} should be {}", node.output.type, expected)

    def expect(self, condition: bool, problem: str, *subjects: object) -> None:
        """Refuses the operands unless it holds. Only then are the slow `subjects` formatted."""
        if not condition:
            raise OperandsRefused(f"{self.name}: {problem.format(*subjects)}")
