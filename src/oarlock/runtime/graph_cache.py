"""The graph cache: keeps what the compiler makes of a graph on disk, so a hit skips its stages.

Entries are pickles. They are as trusted as the code in them, and `disk_cache` gives back only what
nobody else could have written. Only the compiler's own data is stored: whatever holds another kind
of object, such as a function of the user's, is simply made afresh.
"""

import contextlib
import dataclasses
import functools
import hashlib
import io
import pickle
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import llvmlite
import numpy as np
import paddle

from oarlock.artifact import disk_cache
from oarlock.artifact.format import aligned_array
from oarlock.graph import Block, Graph, Node, Op, Symbol, Value
from oarlock.graph.ir import OPS
from oarlock.host import eager, tensors
from oarlock.host.kernels import PaddleOp, kernel_named, kernel_of
from oarlock.ops.autograd import Identity
from oarlock.ops.inference import probing

_T = TypeVar("_T")
_MOST_ARRAY_BYTES = 2**22
_MOST_PROBES = 2000
_LAYERS = ("artifact", "codegen", "graph", "host", "ops", "schedule", "transforms")
_PACKAGES = tuple(f"oarlock.{name}" for name in (*_LAYERS, "runtime.dropout_masks"))
_PLAIN = (slice, range, complex, type(...), np.generic, np.dtype)
_ENUMS = (paddle.dtype, type(tensors.DENSE))
_REFUSALS = (pickle.PicklingError, RecursionError)


def _versions() -> str | None:
    """A digest of the source and versions, or None. It is taken at import, as files may change."""
    digest, package = hashlib.sha256(), Path(__file__).parent.parent
    try:
        for path in (paths := sorted(package.rglob("*.py"))):
            digest.update(hashlib.sha256(path.read_bytes()).digest())
    except OSError:
        return None
    libraries = [module.__version__ for module in (llvmlite, np, paddle)]
    return (
        f"{digest.hexdigest()} {sys.version} {libraries} {paddle.version.commit}" if paths else None
    )


_VERSIONS = _versions()


def is_enabled() -> bool:
    return _VERSIONS is not None and disk_cache.is_enabled()


def load(description: str) -> Any:
    """What was stored under the description, or None."""
    pickled = disk_cache.read(f"{_VERSIONS} {description}") if is_enabled() else None
    return pickled and pickle.loads(pickled)


def store(description: str, value: Any) -> None:
    if is_enabled() and disk_cache.is_writing():
        with contextlib.suppress(*_REFUSALS):
            _Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
            disk_cache.write(f"{_VERSIONS} {description}", file.getvalue())


def cached(description: str, graph: Graph | None, make: Callable[[], _T]) -> _T:
    """`make()`, cached. It must follow from the description and the graph, and stand on its own.

    One that is recalled has values and symbols of its own, in place of the graph's.
    """
    if not is_enabled():
        return make()
    try:
        description += f" {graph and _Fingerprint().of(graph)}"
    except _REFUSALS:
        description = ""
    if not description:
        return make()
    if (result := load(description)) is None:
        store(description, result := make())
    return result


@functools.lru_cache(maxsize=1)
def _adopt_flags(flags: str) -> None:
    """Clears the probe results when Paddle's flags change: they decide such things as views."""
    probing.outcomes.clear()


def load_probes(subject: str) -> Callable[[], None]:
    """Loads the stored outcomes of probes, and gives a function that stores those that follow.

    Outcomes hold for any caller. The subject only groups those that are wanted together.
    """
    if not is_enabled():
        return lambda: None
    flags = repr([(name, tensors.flags[name]) for name in sorted(tensors.flags.keys())])
    _adopt_flags(flags)
    description = f"probes of {subject} under {flags}"
    known = load(description) or {}
    probing.outcomes.update(known)
    count = len(probing.outcomes)

    def store_new() -> None:
        latest = list(probing.outcomes.items())[count:]
        # A refusal may have been for want of memory.
        if new := [(key, x) for key, x in latest if type(x) is probing.ProbeResult]:
            store(description, dict([*known.items(), *new][-_MOST_PROBES:]))

    return store_new


class _Pickler(pickle.Pickler):
    """Pickles the compiler's data. A graph must precede its values, or this recurses along it."""

    def reducer_override(self, item: Any) -> Any:
        cls = type(item)
        if cls is Value or cls is Node:
            return NotImplemented
        if cls is Symbol:
            return _symbol, (item.hint, item.low, item.high, item.serial)
        if isinstance(item, Op):
            return _op, (item.name,)
        if cls is PaddleOp and _is_known_by_name(item):
            return _kernel, (dataclasses.replace(item, function=_function),)
        if cls is np.ndarray and not item.dtype.hasobject and item.nbytes <= _MOST_ARRAY_BYTES:
            return aligned_array, (item.tobytes(), item.dtype.str, item.shape)
        if cls in _ENUMS:
            return getattr, (cls, item.name)
        if cls in tensors.PLACE_TYPES and repr(item) == "Place(cpu)":
            return _cpu, (cls is type(eager.place_of("cpu")),)
        if isinstance(item, type | types.FunctionType | types.BuiltinFunctionType):
            is_local = "<" in item.__qualname__
            module = "" if is_local else item.__module__ or ""
            is_known = module.startswith((*_PACKAGES, __name__, "builtins", "copyreg", "numpy"))
            is_known |= isinstance(item, type) and module.startswith("paddle")
        else:
            is_known = cls.__module__.startswith(_PACKAGES) or isinstance(item, _PLAIN)
        if not is_known:
            raise pickle.PicklingError(f"a {cls.__name__} is not the compiler's own")
        return NotImplemented


def _is_known_by_name(kernel: PaddleOp) -> bool:
    known = kernel_of(kernel.function)
    return known is not None and (known.name, known.function) == (kernel.name, kernel.function)


def _symbol(hint: int, low: float, high: float, serial: int) -> Symbol:
    """Unpickles a symbol. Sizes sort by serial, so it keeps its own, and later ones are larger."""
    while Symbol(0).serial < serial:
        pass
    return Symbol(hint, low, high, serial)


def _op(name: str) -> Op:
    return OPS[name]


def _function(name: str) -> Any:
    return kernel_named(name).function


def _kernel(bare: PaddleOp) -> PaddleOp:
    return dataclasses.replace(bare, function=_function(bare.name))


def _cpu(is_cpu_place: bool) -> Any:
    return eager.place_of("cpu") if is_cpu_place else tensors.place_of_tensors("cpu")


class _Fingerprint(_Pickler):
    """A structural hash of a graph, which ignores the identity of its values and symbols."""

    def __init__(self) -> None:
        self.digest, self.numbers = hashlib.sha256(), dict[Any, int]()
        super().__init__(types.SimpleNamespace(write=self.digest.update), pickle.HIGHEST_PROTOCOL)
        self.fast = True  # Which equal objects are one must not show.

    def of(self, graph: Graph) -> str:
        self.dump(vars(graph) | {"body": self._block(graph.body)})
        return self.digest.hexdigest()

    def reducer_override(self, item: Any) -> Any:
        if type(item) is Symbol:
            return tuple, ((self._number(item), item.hint, item.low, item.high),)
        if type(item) is tensors.Tensor and tensors.is_placeholder(item):
            return str, ("placeholder",)
        if type(item) in (Value, Node):
            raise pickle.PicklingError("an attribute holds a part of another graph")
        return super().reducer_override(item)

    def _number(self, item: Any) -> int:
        return self.numbers.setdefault(item, len(self.numbers))

    def _declared(self, values: list[Value]) -> list[Any]:
        return [
            (self._number(x), x.name, type(x.type).__name__, x.dtype.value, x.type.shape)
            for x in values
        ]

    def _block(self, block: Block) -> Any:
        params, nodes = self._declared(block.params), [*map(self._node, block.nodes)]
        return params, nodes, [*map(self._number, block.results)], block.binds

    def _node(self, node: Node) -> Any:
        attrs = self._number(node.attrs["serial"]) if type(node.op) is Identity else node.attrs
        operands = [*map(self._number, node.inputs)], [*map(self._block, node.blocks)]
        location = node.location and tuple(node.location)
        return node.op.name, attrs, operands, self._declared(node.outputs), node.binds, location
