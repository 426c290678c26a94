"""Adds calls of a program's ops to the graph that is being built."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from oarlock.graph import DType, Node, Polynomial, Symbol, TensorType, Value, current_builder
from oarlock.host.kernels import kernel_named
from oarlock.ops import primitives as p
from oarlock.ops.calls import PaddleCall, Slot, map_nest
from oarlock.ops.operands import Scalar
from oarlock.ops.registry import Declined, only_if


def unless_declined(rule: Callable[..., Value], *args: Any) -> Value | None:
    nodes = current_builder().block.nodes
    start = len(nodes)
    try:
        return rule(*args)
    except Declined:
        del nodes[start:]
        return None


def add_call(name: str, type: Any, *args: Any, binds: Sequence[Symbol] = ()) -> Value:
    inputs: list[Value] = []

    def slot(leaf: Any) -> Any:
        if not isinstance(leaf, Value | Scalar):
            return leaf
        inputs.append(leaf.value if isinstance(leaf, Scalar) else leaf)
        return Slot(len(inputs) - 1)

    payload = PaddleCall(kernel_named(name), map_nest(slot, args), {}, results=(0,))
    return payload.emit(inputs, [type], binds).output


def call_like(node: Node, name: str, *args: Any) -> Value:
    return add_call(name, node.output.type, *args, binds=node.binds)


def as_dtype(dtype: DType, x: Any) -> Value:
    """A tensor or a number of any kind, with the given dtype."""
    if isinstance(x, Polynomial | Scalar):
        x = p.size_value(x) if isinstance(x, Polynomial) else x.value
    if isinstance(x, Value):
        return x if x.dtype is dtype else add_call("cast", TensorType(dtype, x.shape), x, dtype)
    is_number = isinstance(x, int | float | np.generic | np.ndarray)
    only_if(is_number or (isinstance(x, complex) and dtype.is_complex))
    if dtype is DType.BFLOAT16:
        return as_dtype(dtype, p.constant(x, DType.FLOAT32))
    return p.constant(np.asarray(x).astype(dtype.value))
