"""Every formula against eager: its values, its symbolic sizes and its gradient."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from on_tape import run_on_tape
from samples import SAMPLES, M, N
from shadow import Shadow, assert_same, host_calls

from oarlock.graph import check_graph
from oarlock.host.kernels import kernel_named
from oarlock.ops.calls import leaves
from oarlock.ops.registry import OP_DEFS
from oarlock.runtime import compile_graph
from oarlock.runtime.replay import replay
from oarlock.transforms.lower import lower
from oarlock.transforms.simplify import simplify

EVERY = [sample for family in SAMPLES.values() for sample in family]
every_sample = pytest.mark.parametrize("sample", EVERY, ids=repr)
pytestmark = pytest.mark.filterwarnings("ignore")


def lowered(shadow, has_host_calls=False, keeps_gradients=False):
    graph = simplify(lower(shadow.graph), keeps_gradients)
    check_graph(graph)
    assert has_host_calls or not host_calls(graph)
    return graph


def agrees(sample, arguments, has_host_calls=False):
    shadow = Shadow()
    expected = shadow.trace(sample.function, *arguments)
    assert_same(replay(lowered(shadow, has_host_calls))(*shadow.inputs), expected, sample.tolerance)
    return shadow, expected


def transposed(x):
    return x.T.contiguous().T if isinstance(x, paddle.Tensor) and x.ndim > 1 else x


def test_definitions_name_real_ops_and_parameters():
    lacking = {"linear_v2"} if paddle.__version__ == "3.3.0" else set()
    for name in OP_DEFS.keys() - lacking:
        definition = OP_DEFS[name]
        named = {*definition.state, *definition.learn_together, *(definition.counts or ())}
        named |= {definition.scores, definition.dropout_rate} - {None}
        assert named <= kernel_named(name).bind(()).keys()


@every_sample
def test_values(sample):
    for dtype in sample.dtypes:
        shadow, expected = agrees(sample, sample.make(dtype))
    assert_same(replay(shadow.graph)(*shadow.inputs), expected)
    dtype = sample.dtypes[0]
    if sample.strided:
        agrees(sample, [transposed(x) for x in sample.make(dtype)])
    if sample.special:
        agrees(sample, sample.make(dtype, special=True))
    if sample.empty:
        agrees(sample, sample.make(dtype, {N: 0}), has_host_calls=True)


@pytest.mark.parametrize("sample", [sample for sample in EVERY if sample.free], ids=repr)
def test_one_graph_serves_other_sizes(sample):
    shadow = Shadow(symbolic=(N, M))
    shadow.trace(sample.function, *sample.make(sample.dtypes[0]))
    other = Shadow()
    expected = other.trace(sample.function, *sample.make(sample.dtypes[0], {N: 9, M: 16}, seed=1))
    for graph in (shadow.graph, lowered(shadow)):
        assert_same(replay(graph)(*other.inputs), expected, sample.tolerance)


@pytest.mark.parametrize(
    ("convolve", "image", "weight"),
    [
        (lambda x, w: F.conv2d(x, w, None, 2, [1, 0, 2, 1], (2, 1), 2), (2, 4, 9, 8), (6, 2, 3, 2)),
        (lambda x, w: F.conv2d(x, w, None, 2, "SAME", 1, 4, "NHWC"), (2, 9, 8, 4), (8, 1, 3, 3)),
        (lambda x, w: F.conv3d(x, w, padding=1), (1, 2, 4, 5, 3), (3, 2, 2, 3, 1)),
        (
            lambda x, w: F.conv2d_transpose(x, w, None, 2, 1, 1, groups=2),
            (2, 4, 5, 4),
            (4, 3, 3, 2),
        ),
    ],
)
def test_a_convolution_lowers_to_a_composite_with_eagers_meaning(convolve, image, weight):
    shadow = Shadow()
    expected = shadow.trace(
        convolve, *(paddle.randn(shape, "float64") for shape in (image, weight))
    )
    graph = lowered(shadow)
    assert {node.op.name for node in graph.body.nodes} & {"convolve", "convolve_transposed"}
    assert_same(replay(graph)(*shadow.inputs), expected)


def gradients(outputs, inputs):
    random = np.random.default_rng(99)
    weighted = [
        (y * paddle.to_tensor(np.asarray(random.normal(size=y.shape))).astype(y.dtype)).sum()
        for y in outputs
        if y.is_floating_point()
    ]
    inputs = [x for x in inputs if isinstance(x, paddle.Tensor) and not x.stop_gradient]
    taped = [y for y in weighted if not y.stop_gradient]
    found = paddle.grad(taped, inputs, allow_unused=True) if taped else [None] * len(inputs)
    return [paddle.zeros_like(x) if g is None else g for x, g in zip(inputs, found, strict=True)]


@pytest.mark.parametrize(
    "sample",
    [sample for sample in EVERY if sample.gradient and "float32" in sample.dtypes],
    ids=repr,
)
def test_gradient_through_the_primitives_is_eagers(sample):
    # Whole numbers land on the kinks of activations, and tie in reductions.
    for rounding in (lambda x: x, paddle.round):
        arguments = sample.make("float32")
        for position, x in enumerate(arguments):
            if isinstance(x, paddle.Tensor) and x.is_floating_point():
                arguments[position] = rounding(x)
                arguments[position].stop_gradient = False
        expected = gradients(leaves(sample.function(*arguments)), arguments)
        shadow = Shadow()
        shadow.trace(sample.function, *arguments)
        graph = lowered(shadow, keeps_gradients=True)
        actual = gradients(run_on_tape(graph, shadow.inputs), shadow.inputs)
        for got, wanted in zip(actual, expected, strict=True):
            got, wanted = got.numpy(), wanted.numpy()
            is_defined = np.isfinite(wanted)
            np.testing.assert_allclose(got[is_defined], wanted[is_defined], rtol=2e-3, atol=2e-4)


@pytest.mark.parametrize("family", SAMPLES)
def test_native_code(family):
    shadow, expected = Shadow(), []
    for sample in SAMPLES[family]:
        arguments = sample.make(sample.dtypes[0], special=sample.special)
        expected += shadow.trace(sample.function, *arguments)
    assert_same(compile_graph(shadow.graph, "native").run(*shadow.inputs), expected, 1e-4)
