"""Convolution and pooling against eager, over a seeded spread of shapes and options."""

import os
import random

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from graphs import sample, wide_target
from paddle import nn
from paddle.static import InputSpec

import oarlock
from oarlock.codegen.compiler import compile_native
from oarlock.codegen.cpu.target import TARGETS
from oarlock.ops import primitives as p

SEEDS = range(*map(int, os.environ.get("OARLOCK_RANDOM_IMAGES", "0:16").split(":")))


def programs(compiled):
    return [
        compilation.program
        for compilation in getattr(compiled, "forward", compiled)._engine.compilations
    ]


def ops_of(compiled):
    return {node.op for program in programs(compiled) for node in program.lowered.body.walk()}


def assert_close(got, expected):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    got, expected = got.numpy(), expected.numpy()
    limit = 1e-7 if got.dtype == "float64" else 1e-5  # Eager divides gradients by a float32.
    scale = np.abs(expected[np.abs(expected) < 1e30]).max(initial=1)
    np.testing.assert_allclose(got, expected, limit, limit * scale)


def outcomes(function, arrays, grad):
    tensors = [paddle.to_tensor(array, stop_gradient=not grad) for array in arrays]
    results = function(*tensors)
    results = list(results) if isinstance(results, list | tuple) else [results]
    if grad:
        first = results[0]
        first.backward(paddle.to_tensor(sample(first.shape, arrays[0].dtype.name, 9)))
        results += [tensor.grad for tensor in tensors]
    return results


def agree(function, *calls, grad=False, **options):
    """Every call is native, and all of them share one graph."""
    compiled = oarlock.to_static(function, full_graph=True, **options)
    for arrays in calls:
        got, expected = (outcomes(run, arrays, grad) for run in (compiled, function))
        for a, b in zip(got, expected, strict=True):
            assert_close(a, b)
    (program,) = programs(compiled)
    assert not compiled._engine.fallbacks
    assert all(code.llvm_ir and not code.host_calls for code in (program, *program.backward()))
    return compiled


class Draw(random.Random):
    """The options that convolution and pooling share."""

    def __init__(self, seed):
        super().__init__(seed)
        self.rank = self.choice([1, 2, 2, 2, 2, 3])
        self.is_last = self.random() < 0.3
        spatial = ["L", "HW", "DHW"][self.rank - 1]
        self.layout = f"N{spatial}C" if self.is_last else f"NC{spatial}"
        self.dtype = self.choice(["float32", "float32", "float64"])
        self.taps, self.stride = self.each(1, 2, 3, 3, 4), self.each(1, 1, 2, 3)
        self.is_symbolic = self.random() < 0.3
        self.grad = self.random() < 0.5

    def each(self, *choices):
        return [self.choice(choices) for _ in range(self.rank)]

    def padding(self):
        uneven = self.each(0, 1, 2) + self.each(0, 1)
        return self.choice([0, 1, self.each(0, 1, 2), uneven, "SAME", "VALID"])

    def shape(self, batch, channels, spatial):
        return [batch, *spatial, channels] if self.is_last else [batch, channels, *spatial]

    def check(self, function, channels, *weights):
        free = self.shape(None, channels, [None] * self.rank)
        spec = [InputSpec(free, self.dtype)] if self.is_symbolic else None
        weights = [sample(shape, self.dtype, 1) for shape in weights]
        calls = []
        for _ in range(3 if spec else 1):
            shape = self.shape(self.choice([1, 2, 3]), channels, self.each(7, 8, 9, 10, 13))
            calls.append([sample(shape, self.dtype), *weights])
        agree(function, *calls, grad=self.grad, input_spec=spec)

    def channels(self):
        """Groups, and the inputs and outputs of each."""
        dense = (1, self.choice([1, 3, 8, 40]), self.choice([1, 5, 16, 72]))
        grouped = (self.choice([2, 3]), self.choice([2, 8]), self.choice([1, 4, 17]))
        depthwise = (self.choice([3, 8, 76]), 1, self.choice([1, 1, 2]))
        return self.choice([dense, dense, grouped, depthwise])


@pytest.mark.parametrize("seed", SEEDS)
def test_convolution(seed):
    draw = Draw(seed)
    groups, inputs, outputs = draw.channels()
    convolve = getattr(F, f"conv{draw.rank}d")
    options = (draw.stride, draw.padding(), draw.each(1, 1, 2), groups, draw.layout)

    def function(x, weight, bias):
        return convolve(x, weight, bias, *options)

    weight = (groups * outputs, inputs, *draw.taps)
    draw.check(function, groups * inputs, weight, [groups * outputs])


@pytest.mark.parametrize("seed", SEEDS)
def test_transposed_convolution(seed):
    draw = Draw(seed + 1000)
    groups, inputs, outputs = draw.channels()
    convolve = getattr(F, f"conv{draw.rank}d_transpose")
    options = {"stride": draw.stride, "padding": draw.padding(), "dilation": draw.each(1, 1, 2)}
    options["output_padding"] = [draw.randrange(step) for step in draw.stride]

    def function(x, weight):
        return convolve(x, weight, groups=groups, data_format=draw.layout, **options)

    draw.check(function, groups * inputs, (groups * inputs, outputs, *draw.taps))


@pytest.mark.parametrize("seed", SEEDS)
def test_pooling(seed):
    draw = Draw(seed + 2000)
    kind, padding = draw.choice(["max", "avg"]), draw.padding()
    options = {"ceil_mode": padding != "VALID" and draw.random() < 0.5}
    draw.is_last &= draw.rank > 1
    if draw.is_last:
        options["data_format"] = draw.layout
    if kind == "avg":
        options["exclusive"] = draw.random() < 0.5
    elif not draw.is_last and isinstance(padding, int):
        options["return_mask"] = True
    pool = getattr(F, f"{kind}_pool{draw.rank}d")
    taps = [max(n, 3) for n in draw.taps]  # Larger than the padding.
    # Rounding makes ties.
    draw.check(
        lambda x: pool(x + (x.round() - x).detach(), taps, draw.stride, padding, **options),
        draw.choice([1, 3, 16, 70]),
    )


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_adaptive_pooling(seed):
    draw = Draw(seed + 3000)
    draw.is_last = draw.is_symbolic = False
    kind, counts = draw.choice(["max", "avg"]), draw.each(1, 2, 3, 5, 11)
    pool = getattr(F, f"adaptive_{kind}_pool{draw.rank}d")
    options = {"return_mask": True} if kind == "max" else {}
    draw.check(lambda x: pool(x, counts[0] if draw.rank == 1 else counts, **options), 5)


@pytest.mark.parametrize(
    ("shape", "outputs", "padding", "dtype", "spec"),
    [
        ((2, 64, 18, 21), 72, 1, "float32", None),
        ((5, 67, 12, 10), 130, [0, 2, 1, 1], "float64", None),
        ((2, 64, 20, 20), 64, "SAME", "float32", [None, 64, None, None]),
    ],
)
def test_winograd(shape, outputs, padding, dtype, spec):
    weight = sample((outputs, shape[1], 3, 3), dtype)
    shapes = [shape, (1, shape[1], 5, 2), (3, shape[1], 9, 14)][: 3 if spec else 1]
    compiled = agree(
        lambda x, weight: F.conv2d(x, weight, padding=padding),
        *([sample(shape, dtype), weight] for shape in shapes),
        grad=True,
        input_spec=spec and [InputSpec(spec)],
    )
    assert p.winograd_transform in ops_of(compiled)


@pytest.mark.parametrize("side", [7, 30])
def test_winograd_with_frozen_filters(side):
    net = nn.Conv2D(96, 100, 3, padding=1)
    with paddle.no_grad():
        compiled = agree(lambda x: net(x), [sample((1, 96, side, side))], freeze=True)
    assert programs(compiled)[0].llvm_ir.count("call i64 @winograd_transform.") == 2


@pytest.mark.parametrize("inputs", [130, 331, 768])
def test_deep_windows_are_summed_in_blocks(inputs):
    arrays = [sample((1, inputs, 13, 12)), sample((20, inputs, 3, 3))]
    agree(lambda x, weight: F.conv2d(x, weight, stride=2, dilation=[2, 1]), arrays)


def test_transposed_convolution_to_a_given_size():
    arrays = [sample((2, 4, 5, 6)), sample((4, 3, 3, 3))]
    agree(lambda x, w: F.conv2d_transpose(x, w, stride=2, output_size=[12, 13]), arrays, grad=True)


def test_maximum_of_what_is_not_finite():
    x = np.float32([[[[1, np.nan, -np.inf, -np.inf, np.inf, 2]]]])
    agree(lambda x: [F.max_pool2d(x, [1, 2]), *F.max_pool2d(x, [1, 2], return_mask=True)], [x])


def test_second_derivative():
    def layer(x, weight):
        return F.conv2d(x, weight, stride=2).tanh()

    def penalty(function):
        return lambda x, w: paddle.grad(function(x, w), x, create_graph=True)[0].square()

    arrays = [sample((2, 3, 7, 8)), sample((4, 3, 3, 3)) / 4]
    got, expected = (outcomes(penalty(f), arrays, True) for f in (oarlock.to_static(layer), layer))
    for a, b in zip(got, expected, strict=True):
        assert_close(a, b)


class Network(nn.Layer):
    """Has between its convolutions every kind of op that a layout is carried past."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2D(3, 16, 3, 2, 1), nn.BatchNorm2D(16), nn.Hardswish())
        self.depthwise = nn.Conv2D(8, 8, 5, padding=2, groups=8)
        self.gate = nn.Conv2D(16, 16, 1)
        self.norm = nn.GroupNorm(4, 16)
        self.dense = nn.Conv2D(16, 16, 3, padding=1)
        self.head = nn.Linear(64, 10)

    def forward(self, x):
        kept, rest = self.stem(x).chunk(2, 1)
        x = F.channel_shuffle(paddle.concat([kept, self.depthwise(rest)], 1), 2)
        x = x * F.sigmoid(self.gate(x.mean([2, 3], keepdim=True)))
        x = F.max_pool2d(x + self.dense(F.pad(self.norm(x), [1, 0, 0, 1]))[..., 1:, 1:], 2)
        return self.head(F.adaptive_avg_pool2d(x, 2).flatten(1)), x


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("is_wide", [False, True])
def test_network(freeze, is_wide, monkeypatch):
    if is_wide:
        monkeypatch.setattr("oarlock.runtime.program.chosen_target", wide_target)
    paddle.seed(0)
    net = Network().eval()
    spec = [InputSpec([None, 3, None, None])] if freeze != is_wide else None
    shapes = [(2, 3, 24, 31), (1, 3, 32, 15)][: 2 if spec else 1]
    with paddle.no_grad():
        agree(net.forward, *([sample(shape)] for shape in shapes), freeze=freeze, input_spec=spec)


@pytest.mark.parametrize("name", ["sse2", "avx512", "neon"])
def test_network_compiles_for_other_cpus(name):
    net = Network().eval()
    with paddle.no_grad():
        compiled = agree(net.forward, [sample((1, 3, 16, 16))])
    assert compile_native(programs(compiled)[0].lowered, TARGETS[name], {}).objects


def test_gradient_through_a_network():
    paddle.seed(0)
    agree(Network().forward, [sample((2, 3, 16, 16))], grad=True)


@pytest.mark.parametrize(("layout", "transpositions"), [("NHWC", 0), ("NCHW", 2)])
def test_bias_norm_and_activation_join_the_product(layout, transpositions):
    options = {"data_format": layout}
    net = nn.Sequential(nn.Conv2D(8, 16, 3, 2, **options), nn.BatchNorm2D(16, **options), nn.ReLU())
    net.eval()
    with paddle.no_grad():
        compiled = agree(lambda x: net(x), [sample((1, 8, 8, 8))], freeze=True)
    text = programs(compiled)[0].llvm_ir
    assert (text.count("call i64 @matmul."), text.count("call i64 @map.")) == (1, transpositions)
