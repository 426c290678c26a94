"""`nn.LSTM`, `nn.GRU` and `nn.SimpleRNN`: one product for all the inputs, and a loop over time."""

from collections.abc import Callable
from typing import Any, TypeAlias

from oarlock.graph import Block, DType, ListType, Shape, Value, current_builder
from oarlock.ops import primitives as p
from oarlock.ops.formulas.activations import mask_factors, relu, upscaled
from oarlock.ops.formulas.arguments import as_constant, at_least, same
from oarlock.ops.formulas.idioms import drop_axes, insert_axis, narrow, swap_last_axes
from oarlock.ops.registry import SAFE_IF_FITTING, Options, formula, only_if, shape_rule

Cell: TypeAlias = Callable[[Value, Value, list[Value]], list[Value]]
"""The next state, from the input's share of the gates, the state's share, and the state."""


def _gates(x: Value, count: int) -> list[Value]:
    width = x.shape[1] // count
    return [narrow(x, 1, gate * width, width) for gate in range(count)]


def _lstm(from_input: Value, from_state: Value, state: list[Value]) -> list[Value]:
    admit, forget, candidate, emit = _gates(from_input + from_state, 4)
    cell = p.sigmoid(forget) * state[1] + p.sigmoid(admit) * p.tanh(candidate)
    return [p.sigmoid(emit) * p.tanh(cell), cell]


def _gru(from_input: Value, from_state: Value, state: list[Value]) -> list[Value]:
    x, h = _gates(from_input, 3), _gates(from_state, 3)
    candidate = p.tanh(x[2] + p.sigmoid(x[0] + h[0]) * h[2])
    return [(state[0] - candidate) * p.sigmoid(x[1] + h[1]) + candidate]


_CELLS: dict[str, Cell] = {
    "LSTM": _lstm,
    "GRU": _gru,
    "RNN_TANH": lambda x, h, _: [p.tanh(x + h)],
    "RNN_RELU": lambda x, h, _: [relu(x + h)],
}


def _over_time(
    cell: Cell,
    x: Value,
    start: list[Value],
    weights: list[Value],
    lengths: Value | None,
    is_reversed: bool,
) -> tuple[Value, list[Value]]:
    """The hidden state at each time, and the last state."""
    input_weight, state_weight, input_bias, state_bias = weights
    steps, builder = x.shape[0], current_builder()
    from_inputs = p.matmul(x, swap_last_axes(input_weight)) + input_bias
    state_weight = p.contiguous(swap_last_axes(state_weight))
    first = [p.constant(0, DType.INT64), p.empty_list(ListType(x.dtype, start[0].shape)), *start]
    with builder.inside(Block([Value(value.type) for value in first])) as body:
        step, outputs, *state = body.params
        time = p.subtract(steps - 1, step) if is_reversed else step
        from_state = p.matmul(state[0], state_weight) + state_bias
        following = cell(p.gather(from_inputs, [time]), from_state, state)
        following = [p.broadcast(value, start[0].shape) for value in following]
        output = following[0]
        if lengths is not None:
            is_within = time < insert_axis(p.cast(lengths, DType.INT64), 1)
            output = p.select(is_within, output, 0)
            following = [p.select(is_within, *pair) for pair in zip(following, state, strict=True)]
        body.results = [step + 1 < steps, step + 1, p.list_append(outputs, output), *following]
    types = [value.type for value in first]
    _, outputs, *last = builder.add(p.loop, first, types, blocks=[body]).outputs
    hidden = p.broadcast.emit(p.list_join(outputs, 0, True), shape=(steps, *start[0].shape))
    return narrow(hidden, 0, steps - 1, steps, -1) if is_reversed else hidden, last


@shape_rule("rnn")
def rnn_shapes(x: Value, pre_state: list[Value], options: Options) -> list[Shape]:
    """The results' shapes. Eager's kernel dies on no steps, or on lengths for an empty batch."""
    only_if(x.rank == 3 and at_least(x.shape[0], 1))
    only_if(options.sequence_length is None or at_least(x.shape[1], 1))
    only_if(all(same(state.shape[1], x.shape[1]) for state in pre_state))
    states = [(state.shape[0], x.shape[1], state.shape[2]) for state in pre_state]
    return [(*x.shape[:2], (1 + options.is_bidirec) * states[0][2]), *states]


@formula(
    "rnn",
    safety=SAFE_IF_FITTING,
    draws=lambda args: args["is_test"] is not True and args["dropout_prob"] != 0,
    dropout_rate="dropout_prob",
    scratch=slice(1, 2),
)
def rnn(
    x: Value,
    pre_state: list[Value],
    weights: list[Value],
    lengths: Value | None,
    _dropout_state: Any,
    rate: Any,
    is_bidirectional: bool,
    _input_size: Any,
    _hidden_size: Any,
    layers: Any,
    mode: str,
    seed: Any,
    is_test: bool,
    *,
    mask: Value | None = None,
) -> tuple[Value, None, list[Value]]:
    directions, layers = 1 + is_bidirectional, as_constant(layers)
    drops = not is_test and layers > 1 and as_constant(rate) != 0
    only_if(mode in _CELLS and len(weights) == 4 * directions * layers and x.rank == 3)
    only_if(at_least(x.shape[0], 1) and at_least(x.shape[1], 1))
    only_if(all(same(state.shape[1], x.shape[1]) for state in pre_state))
    only_if(not drops or (mask is not None and seed == 0))
    ends = []
    for layer in range(layers):
        if layer and drops and mask is not None:  # Eager has one mask for all the layers.
            x = upscaled(x * mask_factors(mask, x), rate)
        sides = []
        for unit in range(layer * directions, (layer + 1) * directions):
            start = [drop_axes(narrow(state, 0, unit, 1), [0]) for state in pre_state]
            start = [p.broadcast(state, (x.shape[1], state.shape[1])) for state in start]
            args = [weights[half + 2 * unit + i] for half in (0, len(weights) // 2) for i in (0, 1)]
            hidden, last = _over_time(_CELLS[mode], x, start, args, lengths, unit % directions == 1)
            sides.append(hidden)
            ends.append([insert_axis(state, 0) for state in last])
        x = p.concat(sides, 2)
    return x, None, [p.concat(states, 0) for states in zip(*ends, strict=True)]
