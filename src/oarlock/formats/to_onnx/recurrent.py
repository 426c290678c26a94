"""The ONNX form of `nn.LSTM`, `nn.GRU` and `nn.SimpleRNN`."""

from typing import Any

import numpy as np

from oarlock.formats.to_onnx.nodes import NodeWriter
from oarlock.formats.to_onnx.rules import rule
from oarlock.graph import DType, Node, Value
from oarlock.ops.registry import Options, only_if

# ONNX's op for each kind of cell, and where its gates stand among Paddle's.
_CELLS: dict[str, tuple[str, list[int]]] = {
    "LSTM": ("LSTM", [0, 3, 1, 2]),
    "GRU": ("GRU", [1, 0, 2]),
    "RNN_TANH": ("RNN", [0]),
    "RNN_RELU": ("RNN", [0]),
}


@rule("rnn")
def rnn(w: NodeWriter, node: Node, x: Value, states: Any, weights: Any, options: Options) -> Any:
    lengths, hidden, layers = options.sequence_length, options.hidden_size, options.num_layers
    ways, (kind, gates) = 1 + options.is_bidirec, _CELLS[options.mode]
    only_if((options.is_test or options.dropout_prob == 0) and len(weights) == 4 * ways * layers)
    only_if(x.dtype is not DType.FLOAT64)  # ONNX Runtime lacks it.
    rows = np.arange(len(gates) * hidden).reshape(-1, hidden)[gates].ravel()
    attributes = {
        "hidden_size": hidden,
        "direction": "bidirectional" if options.is_bidirec else "forward",
        "linear_before_reset": 1 if kind == "GRU" else None,
        "activations": ["Relu"] * ways if options.mode == "RNN_RELU" else None,
    }

    def stacked(first: int) -> str:
        """The weights of all directions. Each has two matrices a layer; biases come last, alike."""
        parts = (w.op("Gather", weights[first + 2 * way], rows) for way in range(ways))
        return w.op("Concat", *(w.unsqueeze(part, 0) for part in parts), axis=0)

    steps, batch, _ = x.shape
    y, finals, counts = w.nonempty(x, (steps, batch, 1)), [], None
    firsts = [w.nonempty(state, (1, batch, 1)) for state in states]
    if lengths is not None:
        limits = w.number(0, DType.INT32), w.number(steps, DType.INT32)
        counts = w.op("Clip", w.cast(lengths, DType.INT32), *limits)
    padded_counts = counts and w.nonempty(counts, (batch,))
    for layer in range(layers):
        at, biases_at = 2 * ways * layer, 2 * ways * (layers + layer)
        biases = w.op("Concat", stacked(biases_at), stacked(biases_at + 1), axis=1)
        starts = [w.slice(state, [0], [ways * layer], [ways * (layer + 1)]) for state in firsts]
        operands = y, stacked(at), stacked(at + 1), biases, padded_counts, *starts
        y, *final = w.several(kind, 1 + len(states), *operands, **attributes)
        y = w.op("Reshape", w.transpose(y, [0, 2, 1, 3]), w.integers([0, 0, ways * hidden]))
        finals.append(final)
    lasts = [
        w.cropped(w.op("Concat", *row, axis=0), (1, batch)) for row in zip(*finals, strict=True)
    ]
    if counts:  # An empty sequence keeps its state, where ONNX Runtime gives zeros.
        has_steps = w.cast(w.unsqueeze(counts, 1), DType.BOOL)
        lasts = [w.op("Where", has_steps, *pair) for pair in zip(lasts, states, strict=True)]
    return [w.cropped(y, (steps, batch)), None, *lasts]
