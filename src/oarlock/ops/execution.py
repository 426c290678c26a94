"""Runs a call node on Paddle's kernel."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

from oarlock.graph import GraphFailure, Node, Polynomial, Symbol, sizes
from oarlock.host.eager import Tensor
from oarlock.ops.calls import Slot, call_of, leaves
from oarlock.ops.formulas import op_def

Sizes: TypeAlias = Mapping[Symbol, int]
Getter: TypeAlias = Callable[[Sequence[Any], Sizes], Any]
BoundCall: TypeAlias = Callable[[list[Any], Sizes], list[Any]]
Watcher: TypeAlias = Callable[[Node, BoundCall], BoundCall]

_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


@contextmanager
def calls_watched(watcher: Watcher) -> Iterator[None]:
    """Graphs that are compiled inside make their host calls through what `watcher` gives."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def bind_call(node: Node, may_write: bool = False) -> BoundCall:
    """A function from the node's inputs and the values of the symbols to its outputs.

    It changes none of its inputs unless it `may_write`, though an output may share memory with
    one. An input that is passed on as a Python number may be anything with `item()`.
    """
    call = call_of(node)
    function, check = call.op.function, op_def(call.op.name).check
    get_args, get_kwargs = _getter(call.args), _getter(call.kwargs)
    results, writes = call.results, call.writes

    def run(inputs: list[Any], symbols: Sizes) -> list[Any]:
        if writes and not may_write:
            inputs = [x.clone() if i in writes else x for i, x in enumerate(inputs)]
        args, kwargs = get_args(inputs, symbols), get_kwargs(inputs, symbols)
        if check is not None:
            try:
                check(*args, **kwargs)
            except IndexError as error:
                raise GraphFailure(str(error), node.location, error) from None
        result = function(*args, **kwargs)
        if type(result) is Tensor and results and not writes:
            return [result]
        returned = leaves(result) if results else []
        return [returned[i] for i in results] + [inputs[i] for i in writes]

    return watcher(node, run) if (watcher := _watcher.get()) else run


def _varies(nest: Any) -> bool:
    return any(type(leaf) in (Slot, Polynomial) for leaf in leaves(nest))


def _getter(nest: Any) -> Getter:
    """Builds the nest for one run. Its constant parts are built once."""
    kind = type(nest)
    if not _varies(nest):
        return lambda inputs, symbols: nest
    if kind is Slot:
        index = nest.index
        if nest.is_number:
            return lambda inputs, symbols: inputs[index].item()
        return lambda inputs, symbols: inputs[index]
    if kind is Polynomial:
        return lambda inputs, symbols: sizes.evaluate(nest, symbols)
    if kind is slice:
        get_parts = _getter((nest.start, nest.stop, nest.step))
        return lambda inputs, symbols: slice(*get_parts(inputs, symbols))
    items = nest.items() if kind is dict else enumerate(nest)
    getters = [(key, _getter(item)) for key, item in items if _varies(item)]
    template = nest if kind is dict else list(nest)

    def build(inputs: Sequence[Any], symbols: Sizes) -> Any:
        built = template.copy()
        for key, get in getters:
            built[key] = get(inputs, symbols)
        return tuple(built) if kind is tuple else built

    return build
