"""Says in the user's terms why a call fits none of the graphs that were compiled before."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from oarlock.capture.segments import Trace
from oarlock.capture.state.guards import VARIABLE, brief
from oarlock.graph import Condition, Graph, Input, Polynomial, Size, Symbol, Value, sizes
from oarlock.host import eager

_MOST_CHANGES = 4


def what_changed(traces: Sequence[Trace], values: Sequence[Any]) -> str | None:
    """Against the nearest trace: the one whose inputs differ least, or whose guards hold longest.

    The guards run once more here, one at a time, so that calls that hit keep no record for this.
    """
    failures: list[tuple[int, str]] = []
    misfits: list[list[str]] = []
    for traced in reversed(traces):
        scope = traced.guards.namespace | {f"a{i}": value for i, value in enumerate(values)}
        failure = _failed_guard(traced, scope)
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
    return max(failures, key=lambda failure: failure[0])[1] if failures else None


def _inputs(traced: Trace, values: Sequence[Any]) -> list[Any]:
    """What the segment gives its graph. The stand-in refuses them, so that nothing happens."""
    inputs: list[Any] = []
    if traced.graph.body.params:
        traced.link(lambda *given: inputs.extend(given), None)(*values)
    return inputs


def _failed_guard(traced: Trace, scope: dict[str, Any]) -> tuple[int, str] | None:
    """How many guards hold, and what is wrong with the next."""
    paths: dict[str, str] = {}
    for count, check in enumerate(traced.guards.lines):
        name, code, claim = check.name, str(check.code), check.description
        try:
            value = eval(code, scope)
            holds = bool(name or value)
        except Exception:
            holds = False
        if not holds:
            subjects = [] if name else [x for x in VARIABLE.findall(code) if x in scope]
            if not subjects:
                return count, _no_longer(claim)
            path = paths.get(subjects[0]) or re.split(r"\)? (?:is|==) ", claim)[0].removeprefix(
                "len("
            )
            return count, _value_change(path, scope[subjects[0]], code, claim, scope)
        if name:
            scope[name], paths[name] = value, claim.removesuffix(" exists")
    return None


def _no_longer(claim: str) -> str:
    return f"it no longer holds that {claim}"


def _value_change(path: str, value: Any, test: str, claim: str, scope: dict[str, Any]) -> str:
    if found := re.fullmatch(rf"len\({re.escape(path)}\) == (\d+)", claim):
        if type(value) in (tuple, list, dict, set):
            return f"the length of `{path}` changed from {found[1]} to {len(value)}"
    elif found := re.fullmatch(rf"`?{re.escape(path)}`? (?:is|==) (?!not |empty)(.*)", claim):
        before, now = found[1], _described(value)
        if issubclass(type(value), np.generic) and before.startswith("the same "):
            for constant in re.findall(r"\bc\d+\b", test)[:1]:
                before = _described(scope[constant])
        if now == f"a {type(value).__name__}" and re.search(r" is [av]\d+$", test):
            return f"`{path}` is no longer the same object as `{before}`"
        if before == now or before.startswith("the same "):
            return f"`{path}` is another {type(value).__name__} than before"
        return f"`{path}` changed from {before} to {now}"
    if type(value) is tuple and all(type(key) is str for key in value):
        return f"{_no_longer(claim)}: now {textwrap.shorten(repr(value), 80)}"
    return _no_longer(claim)


def _described(value: Any) -> str:
    if issubclass(type(value), np.generic):
        return str(value)
    text = brief(value)
    return f"a {type(value).__name__}" if text.startswith("the same ") else text


def _input_changes(graph: Graph, inputs: Sequence[Any]) -> Iterator[str]:
    names: dict[Symbol, str] = {}
    found: dict[Symbol, int] = {}

    def bind(size: Size, actual: int, name: str) -> None:
        if isinstance(size, Polynomial) and size.symbol:
            names.setdefault(size.symbol, name)
            found.setdefault(size.symbol, actual)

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
        if found.keys() >= set(symbols) and not condition.evaluate(found):
            moves = [
                f"`{names[x]}` changed from {x.hint} to {found[x]}"
                for x in symbols
                if x.hint != found[x]
            ]
            yield f"{' and '.join(moves)}, and the graph needs {_spelled(condition, names)}"


def _spelled(condition: Condition, names: dict[Symbol, str]) -> str:
    """`n <= 6` for `-n + 6 >= 0`."""
    size, relation = condition.size, str(condition.relation)
    if sizes.format_size(size, names.__getitem__).startswith("-"):
        size, relation = -size, relation.replace(">", "<")
    last = re.fullmatch(r"(.*) ([-+]) (\d+)", text := sizes.format_size(size, names.__getitem__))
    if last is None:
        return f"{text} {relation} 0"
    return f"{last[1]} {relation} {'-' * (last[2] == '+')}{last[3]}"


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
