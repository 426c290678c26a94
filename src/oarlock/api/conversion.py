"""`to_static`."""

import dataclasses
import types
from typing import Any

from paddle.nn import Layer
from paddle.static import BuildStrategy

from oarlock.api.specs import as_specs
from oarlock.api.static_function import Options, StaticFunction, Unbound
from oarlock.host import jit
from oarlock.runtime.program import Backend

_BACKENDS: dict[str | None, Backend] = {
    None: "native",
    "CINN": "native",
    "native": "native",
    "paddle": "paddle",
}


def to_static(
    function: Any = None,
    input_spec: Any = None,
    build_strategy: Any = None,
    backend: str | None = None,
    **options: Any,
) -> Any:
    """Compiles a Layer, a function or a bound method; with no `function`, gives a decorator.

    A Layer is changed in place and returned: its `forward` becomes a `StaticFunction`.

    Args:
        input_spec: An `InputSpec` for each argument, or nests of them. Sizes that it gives as
            `None` or -1 are symbolic from the first call, and other shapes are refused.
        build_strategy: Accepted for Paddle's sake. Its switches are for Paddle's own passes.
        backend: `"native"` generates machine code, and `"paddle"` replays Paddle's kernels.
            `None` and `"CINN"` mean `"native"`.
        options: `full_graph=True` raises `ConversionError` where the graph would break.
            `freeze=True` lets calls that need no gradient keep the parameters and buffers as they
            first find them, which is faster. Later changes to those may go unseen.
    """
    checked = _checked_options(input_spec, build_strategy, backend, options)
    if function is None:
        return lambda function: _convert(function, checked)
    return _convert(function, checked)


def _checked_options(
    input_spec: Any, build_strategy: Any, backend: Any, options: dict[str, Any]
) -> Options:
    if not (input_spec is None or isinstance(input_spec, list | tuple)):
        raise TypeError(f"input_spec must be a list or a tuple, not {type(input_spec).__name__}")
    if not (build_strategy is None or isinstance(build_strategy, BuildStrategy)):
        kind = type(build_strategy).__name__
        raise TypeError(f"build_strategy must be a paddle.static.BuildStrategy, not {kind}")
    if not isinstance(backend, str | None):
        raise TypeError(f"backend must be a str or None, not {type(backend).__name__}")
    if backend not in _BACKENDS:
        raise ValueError(f"backend must be 'native', 'paddle', 'CINN' or None, not {backend!r}")
    for name, value in options.items():
        if name not in ("full_graph", "property", "freeze"):
            raise TypeError(f"to_static() got an unexpected keyword argument {name!r}")
        if not isinstance(value, bool | None):
            raise TypeError(f"{name} must be a bool, not {type(value).__name__}")
    return Options(
        None if input_spec is None else as_specs(tuple(input_spec)),
        _BACKENDS[backend],
        bool(options.get("full_graph")),
        bool(options.get("property")),
        bool(options.get("freeze")),
        # Paddle's default mode ignores the spec, and scripts written for it have wrong ones.
        enforces_spec=bool(options.get("full_graph")) or not jit.are_names_replaced(),
    )


def adopted(function: Any) -> Any:
    """Our form of a function that `paddle.jit` has decorated. Anything else stays as it is."""
    if not isinstance(function, jit.Decorated):
        return function
    original, instance, input_spec, is_property = jit.decoration(function)
    specs = None if input_spec is None else as_specs(tuple(input_spec))
    options = Options(specs, is_property=is_property, enforces_spec=False)
    return StaticFunction(original, options, instance)


def _convert(target: Any, options: Options) -> Any:
    if isinstance(target, Layer):
        compiled = _compile(target.forward, options)
        if compiled._instance is None:
            compiled = StaticFunction(Unbound(compiled._function), compiled._options, target)
        vars(target)["forward"] = compiled
        return target
    if isinstance(target, staticmethod | classmethod):
        return type(target)(_convert(target.__func__, options))
    if isinstance(target, type) or not callable(target):
        kind = f"the class {target.__name__}" if isinstance(target, type) else type(target).__name__
        raise TypeError(f"function must be a Layer, a function or a method, not {kind}")
    return _compile(target, options)


def _compile(function: Any, options: Options) -> StaticFunction:
    function = adopted(function)
    if isinstance(function, StaticFunction):
        if options.input_spec is None:
            options = dataclasses.replace(options, input_spec=function._options.input_spec)
        return StaticFunction(function._function, options, function.class_instance)
    if isinstance(function, types.MethodType) and isinstance(function.__self__, Layer):
        return StaticFunction(function.__func__, options, function.__self__)
    return StaticFunction(function, options)
