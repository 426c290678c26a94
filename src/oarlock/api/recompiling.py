"""Says in the user's terms why a call fits none of the graphs that were compiled before."""

import textwrap
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from oarlock.capture.guards import expr
from oarlock.capture.guards.guard_set import Guards, brief, spelling
from oarlock.capture.segments import Trace
from oarlock.graph import Condition, Graph, Input, Polynomial, Size, Symbol, Value, sizes
from oarlock.host import eager

_MOST_CHANGES = 4


class _GuardFailure(NamedTuple):
    guards_held: int
    change: str


def what_changed(traces: Sequence[Trace], values: Sequence[Any]) -> str | None:
    """Why a call misses the nearest trace: whose inputs differ least, or guards hold longest.

    The guards run once more here, one at a time, so that calls that hit keep no record for this.
    """
    failures: list[_GuardFailure] = []
    misfits: list[list[str]] = []
    for traced in reversed(traces):
        scope = traced.guards.namespace | dict(zip(traced.parameters, values, strict=True))
        failure = _failed_guard(traced.guards, scope)
        scope.clear()
        if failure:
            failures.append(failure)
        elif changes := list(_input_changes(traced.graph, _inputs(traced, values))):
            misfits.append(changes)
            if len(changes) == 1:
                break
    if misfits:
        changes = min(misfits, key=len)
        rest = len(changes) - _MOST_CHANGES
        return "; ".join(changes[:_MOST_CHANGES]) + f"; and {rest} more" * (rest > 0)
    return max(failures, key=lambda failure: failure.guards_held).change if failures else None


def _inputs(traced: Trace, values: Sequence[Any]) -> list[Any]:
    """What the segment gives its graph. The stand-in refuses them, so that nothing happens."""
    inputs: list[Any] = []
    if traced.graph.body.params:
        traced.link(lambda *given: inputs.extend(given), None)(*values)
    return inputs


def _failed_guard(guards: Guards, scope: dict[str, Any]) -> _GuardFailure | None:
    for held, check in enumerate(guards.lines):
        try:
            value = eval(str(check.code), scope)
            holds = bool(check.name or value)
        except Exception:
            holds = False
        if not holds:
            change = _value_change(check.code, guards.paths, scope)
            return _GuardFailure(held, change or f"it no longer holds that {check.description}")
        if check.name:
            scope[check.name] = value
    return None


def _value_change(test: expr.Code, paths: dict[str, str], scope: dict[str, Any]) -> str | None:
    """What a test that failed has found, if it is a test of one variable."""
    match test:
        case expr.Is(str(subject), other) if subject in paths and other in paths:
            return f"`{paths[subject]}` is no longer the same object as `{paths[other]}`"
        case (
            expr.Is(str(subject), constant)
            | expr.Equals(subject, constant)
            | expr.Alike(subject, constant)
        ) if subject in paths:
            return _changed(paths[subject], _described(eval(constant, scope)), scope[subject])
        case expr.HasType(subject, cls) if subject in paths:
            return _changed(paths[subject], f"a {brief(scope[cls])}", scope[subject])
        case expr.HasLength(subject, length) if type(scope.get(subject)) is tuple:
            actual = len(scope[subject])
            return f"the length of `{paths[subject]}` changed from {length} to {actual}"
    return None


def _changed(path: str, before: str, value: Any) -> str:
    if before == (now := _described(value)):
        return f"`{path}` is another {type(value).__name__} than before"
    return f"`{path}` changed from {before} to {now}"


def _described(value: Any) -> str:
    if issubclass(type(value), np.generic):
        return str(value)
    if type(value) is tuple and all(map(spelling, value)):
        items = ", ".join(map(brief, value)) + "," * (len(value) == 1)
        return f"({textwrap.shorten(items, 80, placeholder=' ...')})"
    return spelling(value) or f"a {type(value).__name__}"


def _input_changes(graph: Graph, inputs: Sequence[Any]) -> Iterator[str]:
    names: dict[Symbol, str] = {}
    values: dict[Symbol, int] = {}

    def bind(size: Size, actual: int, name: str) -> None:
        if isinstance(size, Polynomial) and size.symbol:
            names.setdefault(size.symbol, name)
            values.setdefault(size.symbol, actual)

    for param, passed, given in zip(graph.body.params, graph.inputs, inputs, strict=False):
        if not passed.is_number:
            if changes := list(_tensor_changes(param, passed, given)):
                yield from (f"`{param.name}` {change}" for change in changes)
                continue
            for axis, (size, actual) in enumerate(zip(param.shape, given.shape, strict=True)):
                bind(size, actual, f"{param.name}.shape[{axis}]")
            for axis, size in enumerate(passed.strides or ()):
                bind(size, given.strides[axis], f"{param.name}.strides[{axis}]")
        elif type(given) is int and not -(2**63) <= given < 2**63:
            yield f"`{param.name}` no longer fits in an int64"
        elif passed.symbol:
            bind(passed.symbol.size, int(given), str(param.name))
    for condition in graph.conditions:
        symbols = sorted(sizes.symbols_in(condition), key=lambda symbol: symbol.serial)
        if values.keys() >= set(symbols) and not condition.evaluate(values):
            moves = [
                f"`{names[x]}` changed from {x.hint} to {values[x]}"
                for x in symbols
                if x.hint != values[x]
            ]
            yield f"{' and '.join(moves)}, and the graph needs {_spelled(condition, names)}"


def _spelled(condition: Condition, names: dict[Symbol, str]) -> str:
    """A condition in readable form: `n <= 6` for `-n + 6 >= 0`."""
    size, relation = condition.size, str(condition.relation)
    if sizes.format_size(size, names.__getitem__).startswith("-"):
        size, relation = -size, relation.replace(">", "<")
    constant = dict(size.terms).get((), 0) if isinstance(size, Polynomial) else 0
    return f"{sizes.format_size(size - constant, names.__getitem__)} {relation} {-constant}"


def _tensor_changes(param: Value, passed: Input, given: Any) -> Iterator[str]:
    if not eager.is_plain(given):
        yield "is no longer a dense tensor"
        return
    if (dtype := eager.dtype_of(given.dtype)) is not param.dtype:
        yield f"changed dtype from {param.dtype} to {dtype or given.dtype}"
    if not _fits(param.shape, given.shape):
        yield f"changed shape from {_pattern(param.shape)} to {list(given.shape)}"
    elif not (_fits(passed.strides, given.strides) if passed.strides else given.is_contiguous()):
        before = _pattern(passed.strides) if passed.strides else "contiguous"
        yield f"changed strides from {before} to {list(given.strides)}"
    if (device := eager.device_of(given)) != passed.device:
        yield f"changed device from {passed.device} to {device}"


def _fits(declared: Sequence[Size], actual: Sequence[int]) -> bool:
    ranges = map(sizes.bounds, declared)
    return len(declared) == len(actual) and all(
        low <= size <= high for (low, high), size in zip(ranges, actual, strict=True)
    )


def _pattern(declared: Sequence[Size]) -> list[int | None]:
    return [size if isinstance(size, int) else None for size in declared]
