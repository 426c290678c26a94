"""What `paddle.jit` has been told, and where its names stand. None of its code runs here."""

import sys
import types
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import paddle
from paddle.jit.dy2static import convert_call_func, program_translator, utils

Decorated: Any = program_translator.StaticFunction
"""The class of what Paddle's own `to_static` gives."""
DYNAMIC_DIMS: str = utils.DYNAMIC_DIMS_ATTR_NAME

_Translator = program_translator.ProgramTranslator
_UNIFIED = utils.TransformOptions.TRANSFORM_OPTIONS_ATTR_NAME
_BREAKS = "paddle.jit.sot.utils.paddle_api_config"  # Imported by the first `force_dynamic`.
_ABSENT = object()

_is_enabled = True
_replaced: list[tuple[Any, str, Any]] = []


class Decoration(NamedTuple):
    function: Any
    instance: Any
    input_spec: Any
    is_property: bool


def decoration(decorated: Any) -> Decoration:
    function, reference = decorated._dygraph_function, decorated._class_instance
    instance = None if reference is None else reference()
    if reference is not None and instance is None:
        raise RuntimeError(f"the instance of the compiled `{function.__name__}` has been deleted")
    return Decoration(function, instance, decorated._input_spec, decorated._property)


def call_undecorated(decorated: Any, /, *args: Any, **kwargs: Any) -> Any:
    if decorated._class_instance is not None:
        args = (decorated._class_instance(), *args)
    return decorated._dygraph_function(*args, **kwargs)


def bind_undecorated(decorated: Any, instance: Any, owner: Any = None) -> Any:
    if instance is None:
        return decorated
    return types.MethodType(decorated._dygraph_function, instance)


def is_forced_dynamic(function: Any, cls: Any) -> bool:
    """Whether Paddle's `force_dynamic` marks the function, or `cls`, its first argument's class."""
    marks = sys.modules.get(_BREAKS)
    return marks is not None and (
        function in marks.break_graph_functions
        or any(cls is c and function is c.forward for c in marks.break_graph_layer_classes)
    )


def is_not_to_static(function: Any) -> bool:
    return _UNIFIED in vars(function) or any(
        vars(module) is function.__globals__ for module in convert_call_func.BUILTIN_LIKELY_MODULES
    )


def is_enabled() -> bool:
    """Whether compiling is on. `enable_to_static` or Paddle's `ProgramTranslator` turns it off."""
    translator = _Translator._instance
    return _is_enabled and (translator is None or getattr(translator, "enable_to_static", True))


def set_enabled(flag: bool) -> None:
    global _is_enabled
    _is_enabled = flag
    if flag and _Translator._instance is not None:
        vars(_Translator._instance)["enable_to_static"] = True


def _enable_through(translator: Any, flag: bool) -> None:
    if "enable_to_static" in vars(translator):
        set_enabled(flag)
    else:  # The default that its constructor writes, which nobody has asked for.
        vars(translator)["enable_to_static"] = flag


def are_names_replaced() -> bool:
    return bool(_replaced)


def replace_names(replacements: Mapping[str, Any], call_decorated: Any) -> None:
    """Patches every module of `paddle.jit`. `call_decorated` runs what Paddle has decorated."""
    if _replaced:
        return
    set_enabled(is_enabled())
    for path, module in list(sys.modules.items()):
        if f"{path}.".startswith("paddle.jit."):
            for name in replacements.keys() & vars(module).keys():
                _replace(module, name, replacements[name])
    _replace(paddle.jit.api, "_save_pre_hooks", [_refuse_earlier_import])
    _replace(Decorated, "__call__", call_decorated)
    _replace(_Translator, "enable_to_static", property(lambda _: _is_enabled, _enable_through))


def _refuse_earlier_import(*arguments: Any) -> None:
    """A hook that stops Paddle's own `save`, which would fail on the names that we replaced."""
    raise RuntimeError(
        "this `save` was taken from paddle.jit before oarlock.install(): install first"
    )


def _replace(owner: Any, name: str, value: Any) -> None:
    _replaced.append((owner, name, vars(owner).get(name, _ABSENT)))
    setattr(owner, name, value)


def restore_names() -> None:
    while _replaced:
        owner, name, original = _replaced.pop()
        if original is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, original)


@contextmanager
def dynamic_mode() -> Iterator[None]:
    """Enters dynamic mode, which `paddle.Model.save` leaves before it calls `paddle.jit.save`."""
    if paddle.in_dynamic_mode():
        yield
    else:
        with paddle.base.dygraph.guard():
            yield
