"""Gives names to the arguments of a recorded call, as the op has them in a program."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from oarlock.graph import Node
from oarlock.host.eager import dtype_of
from oarlock.host.kernels import parameter_names
from oarlock.host.signatures import REQUIRED, OpParameter, OpSignature, signature_of
from oarlock.ops.calls import call, call_of, fill_slots
from oarlock.ops.formulas import op_def
from oarlock.ops.registry import ALIASES

# The old functions that detection models call, under the names of today's ops.
_LEGACY = {
    "generate_proposals_v2": "generate_proposals",
    **{
        name: name
        for name in (
            *("box_coder", "distribute_fpn_proposals", "matrix_nms", "multiclass_nms3"),
            *("argsort", "prior_box", "psroi_pool", "roi_align", "roi_pool", "yolo_box"),
        )
    },
}


@dataclass(frozen=True)
class Bound:
    """A call's arguments by name: constants, sizes, Values and Scalars. `results` is the node's."""

    signature: OpSignature
    arguments: dict[str, Any]
    results: tuple[int, ...]


def bound(node: Node) -> Bound | None:
    """The node's arguments by name, or None unless one pure op of a program can stand for it."""
    if node.op is not call:
        return None
    op, args, kwargs, results, writes, *_ = call_of(node)
    name, (args, kwargs) = op.name, fill_slots((args, kwargs), node.inputs)
    kwargs.pop("name", None)
    is_redirected = kwargs.pop("out", None) is not None or name.endswith("_")
    if writes and (state := op_def(name).state):
        results = (*results, *map(parameter_names(name).index, state))
    elif writes and is_redirected and not results:
        results = tuple(range(len(writes)))
    elif writes:
        return None
    is_legacy = name.startswith("legacy.")
    name = _LEGACY.get(name.removeprefix("legacy."), "") if is_legacy else name.removesuffix("_")
    if (signature := signature_of(name)) is None:
        return None
    if is_legacy:
        args, kwargs = _legacy_arguments(signature, args)
        if name == "distribute_fpn_proposals":  # Its index came before the counts of the levels.
            levels = kwargs["max_level"] - kwargs["min_level"] + 1
            results = tuple(2 * levels if i == levels else i - (i > levels) for i in results)
    elif public_form := op_def(name).public_form:
        keywords = {ALIASES.get(key, key): value for key, value in kwargs.items()}
        args, kwargs = public_form(*args, **keywords), {}
    arguments = by_name(signature, args, kwargs)
    return None if arguments is None else Bound(signature, arguments, results)


def by_name(signature: OpSignature, args: Any, kwargs: dict[str, Any]) -> dict[str, Any] | None:
    names = [parameter.name for parameter in signature.parameters]
    if any(not isinstance(extra, str | None) for extra in args[len(names) :]):
        return None  # Public functions take a `name` last, and nothing else.
    given = dict(zip(names, args, strict=False))
    given.update((key if key in names else ALIASES.get(key, key), kwargs[key]) for key in kwargs)
    if not given.keys() <= set(names):
        return None
    arguments = {
        parameter.name: _plain(parameter, given.get(parameter.name, parameter.default))
        for parameter in signature.parameters
    }
    return None if any(value is REQUIRED for value in arguments.values()) else arguments


def _plain(parameter: OpParameter, value: Any) -> Any:
    if parameter.kind == "dtype":
        is_absent = value is None or getattr(value, "name", "") in ("UNDEFINED", "ALL_DTYPE")
        return None if is_absent else dtype_of(value) or REQUIRED
    if parameter.kind == "place":
        return None
    if value is None and not parameter.kind.startswith("tensor"):
        is_list = parameter.kind == "intarray" or parameter.kind.endswith("[]")
        return [] if is_list else parameter.default
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [item.item() if isinstance(item, np.generic) else item for item in value]
    return [value] if parameter.kind.endswith("[]") else value


def _legacy_arguments(signature: OpSignature, args: Any) -> tuple[Any, dict[str, Any]]:
    """Parses a legacy call: tensors, then counts of results, then attribute names and values."""
    start = next((i for i, item in enumerate(args) if isinstance(item, str)), len(args))
    names = {p.name.replace("_", ""): p.name for p in signature.parameters}
    pairs = zip(args[start::2], args[start + 1 :: 2], strict=True)
    kwargs = {names.get(key.replace("_", "").lower(), key): value for key, value in pairs}
    return [item for item in args[:start] if not isinstance(item, int)], kwargs
