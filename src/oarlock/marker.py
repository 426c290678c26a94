"""Marks on functions, Layers and tensors, under the names that `paddle.jit.marker` has."""

import functools
import operator
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import paddle

from oarlock.capture.interpreter import frames
from oarlock.capture.rules.calls import FORCE_DYNAMIC
from oarlock.capture.state.inputs import FREE_AXES

__all__ = ["capture_control_flow", "dynamic_dims", "force_dynamic", "not_to_static", "unified"]


def _function_of(target: Any, mark: str) -> Any:
    if issubclass(target if isinstance(target, type) else type(target), paddle.nn.Layer):
        return target.forward
    if not callable(target):
        raise TypeError(f"{mark} takes a function or a Layer, not {type(target).__name__}")
    return target


def not_to_static(func: Any = None) -> Any:
    """Marks a function as a library's. As in Paddle, its ops are still recorded.

    If it meets a break before any tensor op, it is called as a whole.
    """
    if func is None:
        return not_to_static
    function = _function_of(func, "not_to_static")
    if code := getattr(function, "__code__", None):
        frames.ignore_code(code)
    return func


def unified(fn: Any = None, *, for_sot: bool = True, for_ast: bool = True) -> Any:
    """Says that a function needs no conversion, which is what `not_to_static` says."""
    if fn is None:
        return functools.partial(unified, for_sot=for_sot, for_ast=for_ast)
    return not_to_static(fn) if for_sot or for_ast else fn


def capture_control_flow(fn: Any = None) -> Any:
    """Asks for what always happens: branches and loops on tensors are captured."""
    if fn is None:
        return capture_control_flow
    _function_of(fn, "capture_control_flow")
    return fn


def force_dynamic(fn: Any = None) -> Any:
    """Makes a function, or the `forward` of a Layer or of its class, a break that runs eagerly."""
    if fn is None:
        return force_dynamic
    function = _function_of(fn, "force_dynamic")

    @functools.wraps(function)
    def eagerly(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    setattr(eagerly, FORCE_DYNAMIC, True)
    if function is fn:
        return eagerly
    fn.forward = eagerly
    return fn


def dynamic_dims(tensor: Any, dims: int | Sequence[int]) -> None:
    """Makes these sizes of a tensor symbolic from the first compilation that sees it."""
    if not isinstance(tensor, paddle.Tensor):
        raise TypeError(f"tensor must be a paddle.Tensor, not {type(tensor).__name__}")
    axes = [operator.index(axis) for axis in (dims if isinstance(dims, Sequence) else [dims])]
    if any(not -tensor.ndim <= axis < tensor.ndim for axis in axes):
        raise ValueError(f"dims {axes} are out of range for a tensor of {tensor.ndim} dimensions")
    setattr(tensor, FREE_AXES, {axis % tensor.ndim for axis in axes})


def ignore_module(modules: Sequence[ModuleType]) -> None:
    """Treats every function of these modules as `not_to_static` does."""
    if not isinstance(modules, list | tuple) or not all(isinstance(m, ModuleType) for m in modules):
        raise TypeError("modules must be a list of modules")
    for module in modules:
        for path in getattr(module, "__path__", None) or [getattr(module, "__file__", None)]:
            if path:
                frames.ignore_path(path)
