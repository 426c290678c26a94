"""The "paddle" back end: runs a graph node by node, so that Paddle's tape records its calls."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from oarlock.graph import (
    Block,
    DType,
    Graph,
    GraphFailure,
    Input,
    ListType,
    Node,
    Polynomial,
    Size,
    Symbol,
    TensorType,
    Value,
    sizes,
)
from oarlock.host import eager, tape
from oarlock.host.kernels import kernel_named
from oarlock.ops import primitives as p
from oarlock.ops.autograd import custom_gradient, gradient, leaf
from oarlock.ops.calls import call, call_of, map_nest
from oarlock.ops.execution import bind_call
from oarlock.runtime.replay_autograd import custom_gradient_step, take_gradient
from oarlock.transforms.queries import reads

# A value is held as a tensor, as an array if a primitive made it, or as a tuple if it is a list.
Values: TypeAlias = dict[Value, Any]
Symbols: TypeAlias = dict[Symbol, int]
Step: TypeAlias = Callable[[list[Any], Values, Symbols], Sequence[Any]]

_NUMBER_DTYPES = {bool: DType.BOOL, int: DType.INT64, float: DType.FLOAT64}


def replay(graph: Graph, copies: bool = True) -> Callable[..., tuple[Any, ...] | None]:
    """A function that runs the graph, or returns None if its inputs do not fit the graph.

    Without `copies`, the results are the very tensors that the graph has, and may not be fresh.
    """
    body = _block_runner(graph.body)
    params = list(zip(graph.body.params, graph.inputs, strict=True))
    is_taped = any(passed.requires_grad for passed in graph.inputs)
    is_taped = is_taped or any(node.op is leaf for node in graph.body.walk())

    def run(*inputs: Any) -> tuple[Any, ...] | None:
        symbols = _accept(graph, params, inputs)
        if symbols is None:
            return None
        held = list(inputs)
        taken: set[int] = set()
        for position, (param, passed) in enumerate(params):
            given = inputs[position]
            if passed.is_number:
                held[position] = np.array(given, param.dtype.value)
                continue
            taken.update((id(given), _owner(given)))
            if is_taped and not passed.requires_grad and not given.stop_gradient:
                held[position] = given.detach()
        with eager.grad_mode(is_taped):
            results = [*map(as_tensor, body(held, {}, symbols))]
            return tuple(_fresh(x, taken) if copies else x for x in results)

    return run


def _accept(
    graph: Graph, params: list[tuple[Value, Input]], inputs: Sequence[Any]
) -> Symbols | None:
    """The values of the inputs' symbols, if the inputs are what the graph declares."""
    if len(inputs) != len(params):
        return None
    pairs: list[tuple[Size, int]] = []
    for (param, passed), given in zip(params, inputs, strict=True):
        if passed.is_number:
            if _NUMBER_DTYPES.get(type(given)) is not param.dtype:
                return None
            if type(given) is int and not -(2**63) <= given < 2**63:
                return None
            if passed.symbol is not None:
                pairs.append((passed.symbol.size, int(given)))
            continue
        if not eager.is_plain(given) or given.dtype != eager.PADDLE_DTYPES[param.dtype]:
            return None
        declared, actual = param.shape, tuple(given.shape)
        if len(declared) != len(actual) or eager.device_of(given) != passed.device:
            return None
        if passed.strides is not None:
            declared, actual = declared + passed.strides, actual + tuple(given.strides)
        elif not given.is_contiguous():
            return None
        if declared != actual:
            pairs += zip(declared, actual, strict=True)
    symbols: Symbols = {}
    if _bind(pairs, graph.body.binds, symbols) and all(
        condition.evaluate(symbols) for condition in graph.conditions
    ):
        return symbols
    return None


def _bind(pairs: Sequence[tuple[Size, int]], binds: Sequence[Symbol], symbols: Symbols) -> bool:
    """Gives `binds` their values, and says whether every declared size then is the actual one."""
    for size, actual in pairs:
        if isinstance(size, Polynomial) and (symbol := size.symbol) in binds:
            assert symbol is not None
            if not symbol.low <= actual <= symbol.high:
                return False
            symbols[symbol] = actual
    return all(sizes.evaluate(size, symbols) == actual for size, actual in pairs)


def _owner(tensor: Any) -> int:
    """The tensor's memory, or its `id` if it is empty: a needless copy of a leaf is no leaf."""
    return eager.memory_of(tensor) or id(tensor)


def _fresh(result: Any, taken: set[int]) -> Any:
    """The result, copied if it aliases `taken`: the `id` and memory of inputs and past results."""
    if id(result) in taken:
        return result.clone()
    if _owner(result) in taken or not result.is_contiguous() or result.offset:
        taken.add(id(result))
        if result.is_leaf:
            return result.clone()
        return tape.on_memory_of(result.detach().clone(), result)  # A hook sees all its uses.
    taken.update((id(result), _owner(result)))
    return result


def as_tensor(held: Any) -> Any:
    return eager.from_array(held) if type(held) is np.ndarray else held


def _array(held: Any) -> p.Array:
    return held if type(held) is np.ndarray else held.numpy()


def _block_runner(block: Block) -> Step:
    local = {*block.params, *(value for node in block.nodes for value in node.outputs)}
    local.difference_update(block.results)
    steps = []
    for node in reversed(block.nodes):
        last_uses = local.intersection([*node.outputs, *reads(node)])
        local -= last_uses
        steps.append((node, step_of(node), tuple(last_uses)))
    steps.reverse()

    def run(arguments: list[Any], values: Values, symbols: Symbols) -> list[Any]:
        values.update(zip(block.params, arguments, strict=True))
        arguments.clear()
        for node, step, last_uses in steps:
            try:
                outputs = step([values[x] for x in node.inputs], values, symbols)
            except GraphFailure:
                raise
            except Exception as error:
                is_fatal = isinstance(error, IndexError) and node.attrs.get("fatal")
                message = f"{type(error).__name__}: {error}"
                raise GraphFailure(message, node.location, error if is_fatal else None) from error
            values.update(zip(node.outputs, outputs, strict=True))
            for value in last_uses:
                del values[value]
        return [values[result] for result in block.results]

    return run


def step_of(node: Node) -> Step:
    if node.op in _STEP_MAKERS:
        return _STEP_MAKERS[node.op](node)
    if node.op in _SIMPLE_STEPS:
        meaning = _SIMPLE_STEPS[node.op]
        return lambda inputs, values, symbols: meaning(node, symbols, *inputs)
    return _primitive_step(node)


def _unify(
    node: Node,
    declared: Sequence[Value],
    held: Sequence[Any],
    binds: Sequence[Symbol],
    symbols: Symbols,
) -> Sequence[Any]:
    """Checks the shapes of values that come from elsewhere, and reads new symbols off them."""
    pairs: list[tuple[Size, int]] = []
    for value, actual in zip(declared, held, strict=True):
        for item in actual[:1] if isinstance(value.type, ListType) else [actual]:
            both = zip(value.type.shape, item.shape, strict=True)
            pairs += [(size, extent) for size, extent in both if size is not None]
    if node.blocks:
        # What a path leaves undefined may have any size, and nothing is sized by it.
        symbols.update((symbol, symbol.hint) for symbol in binds)
        for size, extent in pairs:
            if isinstance(size, Polynomial) and size.symbol and size.symbol in binds:
                symbols[size.symbol] = extent
    elif not _bind(pairs, binds, symbols):
        shapes = [list(item.shape) for item in held]
        raise GraphFailure(f"results of shapes {shapes} are not {declared}", node.location)
    return held


def _call_step(node: Node) -> Step:
    run = bind_call(node)
    slots = call_of(node).slots()
    as_tensors = {slot.index for slot in slots if not slot.is_number}
    converted = [i for i in as_tensors if getattr(node.inputs[i].node, "op", None) is not call]
    expected = [(eager.PADDLE_DTYPES[x.dtype], list(x.shape)) for x in node.outputs]

    def step(inputs: list[Any], values: Values, symbols: Symbols) -> Sequence[Any]:
        for index in converted:
            inputs[index] = as_tensor(inputs[index])
        outputs = run(inputs, symbols)
        actual = [(output.dtype, output.shape) for output in outputs]
        if actual == expected:
            return outputs
        if [dtype for dtype, _ in actual] != [dtype for dtype, _ in expected]:
            raise GraphFailure(f"results of types {actual} are not {node.outputs}", node.location)
        return _unify(node, node.outputs, outputs, node.binds, symbols)

    return step


def _primitive_step(node: Node) -> Step:
    op, dtype = node.op, node.output.dtype
    assert isinstance(op, p.Primitive), f"replay does not know {op}"
    is_symbolic = bool(sizes.symbols_in(node.attrs))

    def step(inputs: list[Any], values: Values, symbols: Symbols) -> Sequence[Any]:
        attrs = node.attrs
        if is_symbolic:
            attrs = map_nest(lambda x: _evaluated(x, symbols), attrs)
        if inputs and type(inputs[0]) is not np.ndarray and op in _ON_TAPE:
            return [_ON_TAPE[op](inputs[0], **attrs)]
        return [np.asarray(op.evaluate(*map(_array, inputs), **attrs), dtype.value)]

    return step


def _evaluated(item: Any, symbols: Symbols) -> Any:
    return sizes.evaluate(item, symbols) if isinstance(item, Polynomial) else item


def _reshaped(x: Any, shape: tuple[int, ...]) -> Any:
    if 0 in shape:  # To Paddle's `reshape`, 0 means the size that the axis had.
        return x.new_zeros(list(shape))
    return x.reshape(list(shape))


_ON_TAPE: dict[Any, Callable[..., Any]] = {
    p.detach: lambda x: x.detach(),
    p.reshape: _reshaped,
    p.broadcast: lambda x, shape: x if tuple(x.shape) == shape else x.expand(list(shape)),
}


def _branch_step(node: Node) -> Step:
    chosen, other = map(_block_runner, node.blocks)

    def step(inputs: list[Any], values: Values, symbols: Symbols) -> Sequence[Any]:
        results = (chosen if inputs[0].item() else other)([], values, symbols)
        return _unify(node, node.outputs, results, node.binds, symbols) if node.binds else results

    return step


def _loop_step(node: Node) -> Step:
    (block,) = node.blocks
    body, count = _block_runner(block), len(block.params)

    def step(carried: list[Any], values: Values, symbols: Symbols) -> Sequence[Any]:
        while True:
            if block.binds:
                _unify(node, block.params, carried, block.binds, symbols)
            again, *results = body(carried, values, symbols)
            if not again.item():
                return _unify(node, node.outputs, results, node.binds, symbols)
            carried = results[:count]

    return step


_STEP_MAKERS: dict[Any, Callable[[Node], Step]] = {
    call: _call_step,
    p.branch: _branch_step,
    p.loop: _loop_step,
    custom_gradient: lambda node: custom_gradient_step(node, _block_runner, as_tensor),
}


def _undefined(node: Node, symbols: Symbols) -> list[Any]:
    type = node.output.type
    if not isinstance(type, TensorType):
        return [()]
    symbols.update((symbol, symbol.hint) for symbol in node.binds)
    return [eager.filled([sizes.evaluate(size, symbols) for size in type.shape], 0, type.dtype)]


def _check(node: Node, symbols: Symbols, flag: Any) -> list[Any]:
    if not flag.item():
        message, is_fatal = node.attrs["message"], node.attrs.get("fatal")
        raise GraphFailure(message, node.location, IndexError(message) if is_fatal else None)
    return []


def _require(node: Node, symbols: Symbols) -> list[Any]:
    if not node.attrs["condition"].evaluate(symbols):
        raise GraphFailure(f"the sizes do not meet {node.attrs['condition']}", node.location)
    return []


def _bind_size(node: Node, symbols: Symbols, value: Any) -> list[Any]:
    if not _bind([(node.binds[0].size, value.item())], node.binds, symbols):
        raise GraphFailure(f"{value.item()} is out of range for a size", node.location)
    return []


def _list_item(node: Node, symbols: Symbols, items: Any, position: Any) -> Sequence[Any]:
    if not 0 <= position.item() < len(items):
        raise GraphFailure("list index out of range", node.location)
    return _unify(node, node.outputs, [items[position.item()]], node.binds, symbols)


def _list_join(node: Node, symbols: Symbols, items: Any) -> Sequence[Any]:
    if not items:
        raise GraphFailure("there are no tensors to join", node.location)
    join = kernel_named("stack" if node.attrs["stack"] else "concat").function
    joined = join(list(map(as_tensor, items)), node.attrs["axis"])
    return _unify(node, node.outputs, [joined], node.binds, symbols)


_SIMPLE_STEPS: dict[Any, Callable[..., Sequence[Any]]] = {
    p.undefined: _undefined,
    p.check: _check,
    p.require: _require,
    p.bind_size: _bind_size,
    p.empty_list: lambda node, symbols: [()],
    p.list_append: lambda node, symbols, items, item: [(*items, item)],
    p.list_length: lambda node, symbols, items: [np.array(len(items), "int64")],
    p.list_item: _list_item,
    p.list_join: _list_join,
    leaf: lambda node, symbols, x: [tape.as_leaf(as_tensor(x).clone())],
    gradient: lambda node, symbols, *held: take_gradient(node, list(map(as_tensor, held))),
}
