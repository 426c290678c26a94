"""`save` and `export_onnx`."""

import dataclasses
import importlib.util
import math
from collections.abc import Sequence
from typing import Any

from paddle.nn import Layer

from oarlock.api.saving.methods import (
    WeightNames,
    as_deployed,
    compiled_methods,
    main_function,
    trace_method,
    unwrapped,
)
from oarlock.api.saving.translated_layer import TranslatedLayer
from oarlock.capture.whole import WholeTrace, check_methods
from oarlock.formats.export.preparing import Traced
from oarlock.formats.files.locating import as_path, prefix_to_save
from oarlock.formats.files.record import Layout
from oarlock.formats.files.writing import write_model
from oarlock.formats.to_paddle.model import to_paddle
from oarlock.host.tensors import has_hooks

DEFAULT_OPSET = 18


@dataclasses.dataclass(frozen=True)
class _Configs:
    output_spec: Any = None
    with_hook: bool = False
    combine_params: bool = False
    clip_extra: bool = True
    skip_forward: bool = False
    input_names_after_prune: Sequence[str] | None = None
    skip_prune_program: bool = False
    separate_parameters: bool = False


def save(layer: Any, path: Any, input_spec: Any = None, **configs: Any) -> None:
    """Writes a Layer or a function as Paddle's `.json` and `.pdiparams`, in eval mode.

    Every compiled method of a Layer is saved, and the Layer is left as it was. The files replace
    those of an earlier model at `path` all at once, or not at all.

    Args:
        path: The prefix of the files, as in `"folder/model"`.
        input_spec: An `InputSpec` or an example tensor for each argument of `forward`. By default
            it is the decorator's, or else the shapes of the latest compiled call.
        configs: Those of `paddle.jit.save`. docs/reference/export.md lists them.

    Raises:
        ConversionError: The code is not one graph, or would fix a size that is declared free.
    """
    for name in configs.keys() - {field.name for field in dataclasses.fields(_Configs)}:
        raise ValueError(f"save() has no config {name!r}")
    chosen, target, prefix = _Configs(**configs), unwrapped(layer), prefix_to_save(path)
    if chosen.combine_params and chosen.separate_parameters:
        raise ValueError("combine_params and separate_parameters exclude each other")
    with as_deployed(target):
        traced, properties = _traced_methods(target, input_spec, chosen)
    programs, tensors = {}, {}
    for name, method in traced.items():
        programs[name], weights = to_paddle(method, name, prunes=not chosen.skip_prune_program)
        tensors.update(weights)
    layout = Layout.COMBINED if chosen.combine_params else Layout.PER_METHOD
    layout = Layout.SEPARATE if chosen.separate_parameters else layout
    write_model(prefix, programs, tensors, properties, type(target).__name__, layout)


def export_onnx(
    layer: Any, path: Any, input_spec: Any = None, opset_version: int = DEFAULT_OPSET
) -> None:
    """Writes a function, or a Layer's `forward`, as an ONNX model, in eval mode.

    Args:
        path: The file. `.onnx` is added unless it ends so.
        input_spec: As for `save`. A loaded model has its own.

    Raises:
        ConversionError: As for `save`, or an op has no form in ONNX.
    """
    if importlib.util.find_spec("onnx") is None:
        raise ImportError("export_onnx needs the onnx package: pip install 'oarlock[onnx]'")
    from oarlock.formats.to_onnx.model import write_onnx

    target = unwrapped(layer)
    file = as_path(path)
    if file.suffix != ".onnx":
        file = file.with_name(f"{prefix_to_save(path).name}.onnx")
    with as_deployed(target):
        traced = trace_method(main_function(target), input_spec, WeightNames(), has_hooks(target))
    write_onnx(traced, file, opset_version)


def _traced_methods(
    target: Any, input_spec: Any, configs: _Configs
) -> tuple[dict[str, Traced], dict[str, Any]]:
    names, traced, properties = WeightNames(), {}, {}
    others = compiled_methods(target) if isinstance(target, Layer) else {}
    others.pop("forward", None)
    methods: list[WholeTrace] = []
    if _has_forward(target) and not configs.skip_forward:
        traced["forward"] = trace_method(
            main_function(target),
            input_spec,
            names,
            configs.with_hook or has_hooks(target),
            configs.output_spec,
            configs.input_names_after_prune,
            methods if others else None,
        )
    for name, method in others.items():
        if method.is_property:
            properties[name] = _property_value(name, method.dygraph_function())
        else:
            traced[name] = trace_method(method, None, names, methods=methods)
    check_methods(methods)
    if isinstance(target, TranslatedLayer):
        properties.update((name, vars(target)[name]) for name in target._properties)
    if not traced:
        raise ValueError(f"{type(target).__name__} has no `forward` or compiled method to save")
    return traced, properties


def _has_forward(target: Any) -> bool:
    if not isinstance(target, Layer) or "forward" in vars(target):
        return True
    return type(target).forward not in (Layer.forward, TranslatedLayer.forward)


def _property_value(name: str, value: Any) -> Any:
    items = list(value) if isinstance(value, list | tuple) else [value]
    kinds = {type(item) for item in items}
    is_plain = len(kinds) <= 1 and kinds <= {bool, int, float, str}
    if not is_plain or any(type(x) in (int, float) and not math.fabs(x) < 2**63 for x in items):
        raise TypeError(
            f"the property `{name}` must be a finite number, a str, or a list of one such kind"
        )
    return items if isinstance(value, list | tuple) else value
