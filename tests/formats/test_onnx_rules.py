"""Where an op of ONNX differs from that of Paddle, the file still computes what eager does."""

import functools

import numpy as np
import onnx
import paddle
import paddle.nn.functional as F
import pytest
from harness.comparing import same
from paddle import nn
from programs import Case, data
from readers import arrays, with_onnx_runtime

import oarlock

pytestmark = pytest.mark.filterwarnings("ignore")

IMAGES = [(data(2, 2, 8, 9),), (data(1, 2, 7, 12),), (data(1, 2, 2, 3),), (data(0, 2, 6, 6),)]
SPECIAL = np.float32([np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 1e-20, 2.5])


@pytest.fixture
def exported(tmp_path):
    """Holds a function against eager, and gives its ONNX ops. Sizes that differ are free."""

    def compare(function, calls, opset=18, tolerance=1e-4):
        spec = Case("", None, calls).spec
        oarlock.export_onnx(function, tmp_path / "model", spec, opset)
        run = with_onnx_runtime(tmp_path / "model")
        for call in calls:
            got, expected = run(*call), arrays(function(*map(paddle.to_tensor, call)))
            same(got, expected, tolerance)
            for a, b in zip(got, expected, strict=True):
                assert b.dtype.kind == "f" or np.array_equal(a, b)
        return list(op_types(onnx.load(tmp_path / "model.onnx").graph))

    return compare


def op_types(graph):
    for node in graph.node:
        yield node.op_type
        for attribute in node.attribute:
            yield from op_types(attribute.g)


@pytest.mark.parametrize("calls", [IMAGES, IMAGES[:1], IMAGES[2:3]], ids=["free", "fixed", "small"])
def test_pooling_with_any_padding(calls, exported):
    windows = [
        (3, 2, "SAME", False),
        (1, 4, "SAME", False),
        (2, 3, "SAME", False),
        (3, 2, [0, 1, 0, 1], False),
        (3, 2, [0, 1, 2, 0], True),
        (2, 2, 1, True),
        (2, 1, 2, False),
        (3, 2, 0, False),
        (5, 3, 1, False),
    ]
    kinds = F.max_pool2d, F.avg_pool2d, functools.partial(F.avg_pool2d, exclusive=False)
    exported(lambda x: [f(x, *w[:3], ceil_mode=w[3]) for w in windows for f in kinds], calls)


def test_an_infinity_stays_in_its_adaptive_window(exported):
    x = data(1, 2, 7, 8)
    x[0, 0, 0, 0] = np.inf
    exported(lambda x: [F.adaptive_avg_pool2d(x, 3), F.adaptive_max_pool2d(x, 3)], [(x,), *IMAGES])


@pytest.mark.parametrize("calls", [IMAGES, IMAGES[:1]], ids=["free", "fixed"])
def test_same_convolution_whose_windows_skip_pixels(calls, exported):
    layers = [nn.Conv2D(2, 2, taps, 4, "SAME") for taps in (1, 2, (1, 5))]
    assert exported(lambda x: [layer(x) for layer in layers], calls).count("Conv") == 3


def test_an_ordinary_network_has_only_the_ops_that_engines_fuse(exported):
    net = nn.Sequential(
        *(nn.Conv2D(2, 4, 3, 2, "SAME", bias_attr=False), nn.BatchNorm2D(4), nn.ReLU()),
        *(nn.MaxPool2D(3, 2, 1, ceil_mode=False), nn.AvgPool2D(3, 1, 1, exclusive=False)),
        *(nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Linear(4, 2), nn.Softmax()),
    )
    net.eval()
    assert exported(net, IMAGES) == [
        *("Conv", "BatchNormalization", "Relu", "MaxPool", "AveragePool", "GlobalAveragePool"),
        *("Squeeze", "MatMul", "Add", "Softmax", "Identity"),
    ]


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize("count", [1, 3], ids=["fixed", "free"])
def test_resizing_by_a_fraction(mode, count, exported):
    calls = [(data(1, 1, 90, 100),), (data(1, 1, 20, 10),), (data(1, 1, 3, 3),)][:count]
    scales = 0.7, 1.15, 1.25, 2

    def resize(x):
        return [F.interpolate(x, scale_factor=scale, mode=mode) for scale in scales]

    assert "Resize" in exported(resize, calls)


@pytest.mark.parametrize("method", ["nearest", "bilinear"])
def test_resizing_by_a_tensor(method, exported):
    def resize(x, scale):
        kernel = getattr(paddle._C_ops, f"{method}_interp")
        return kernel(x, None, None, scale, "NCHW", -1, -1, -1, [], method, False, 0)

    calls = [(data(1, 1, 90, 30), np.float32(scales)) for scales in ([0.7, 1.3], [3, 1.1])]
    exported(resize, calls)


def test_resizing_to_computed_sizes_in_an_arm(exported):
    def resize(x):
        sides = [2 * size for size in x.shape[2:]]
        return F.interpolate(x, sides, mode="bilinear") if x.sum() > 0 else x.tile([1, 1, 2, 2])

    exported(resize, [(abs(data(1, 1, 3, 4)),), (-abs(data(1, 1, 2, 5)),)])


def test_bicubic_with_the_channels_last_survives_the_optimiser(exported):
    resize = functools.partial(F.interpolate, size=[7, 3], mode="bicubic", data_format="NHWC")
    exported(lambda x: resize(x).tanh(), [(data(1, 5, 4, 3),)])


def test_the_nearest_reflected_pixel_at_a_tie(exported):
    grid = np.arange(-12, 12, dtype="float32").reshape(1, 3, 4, 2) / 4
    sample = functools.partial(F.grid_sample, padding_mode="reflection", align_corners=False)
    exported(lambda x, grid: sample(x, grid, "nearest"), [(data(1, 2, 4, 4), grid)])


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_integers_are_exact(dtype, exported):
    def arithmetic(x, y):
        return paddle.divide(x, y), x // y, x % y, x.sum(), x.cumsum(), y**19, (y - 3) ** -y

    limits = np.iinfo(dtype)
    x = np.array([limits.min + 1, limits.max - 4, limits.max // 3, -7, 7, 0], dtype)
    exported(arithmetic, [(x, np.array([3, -3, 2, 2, -2, 3], dtype))], tolerance=1e-6)


def test_a_product_that_would_be_rounded_fails(exported, tmp_path):
    exported(lambda x: x.prod(), [(np.array([3**15, -(3**15)]),)])
    with pytest.raises(Exception, match="product of integers is too large"):
        with_onnx_runtime(tmp_path / "model")(np.array([3**19, 3**19]))


def test_special_numbers(exported):
    def functions(x, y):
        extremes = x.max(0), x.min(0), x.argmax(0), x.argmin(0)
        return *extremes, x == y, paddle.atan2(x, y), paddle.nonzero(x.astype("float64"))

    exported(
        functions, [tuple(np.array(grid) for grid in np.meshgrid(SPECIAL, SPECIAL, indexing="ij"))]
    )


def test_unique_fails_on_nan(exported, tmp_path):
    exported(lambda x: [x.unique(), x.astype("int32").unique()], [(np.float32([2, 1, 2]),)])
    with pytest.raises(Exception, match="without NaN"):
        with_onnx_runtime(tmp_path / "model")(np.float32([np.nan, 1, 2]))


def test_a_range_of_floats_has_eagers_length(exported):
    limits = [(0, 2.1, 0.3), (0, 0.9, 0.3), (0, 2.7, 0.9), (0, 0.6, 0.2), (3, 1, 1)]
    calls = [tuple(np.array(number, "float32") for number in call) for call in limits]
    exported(lambda *limits: paddle.arange(*limits, "float32"), calls)


def test_random_integers_keep_their_bounds(exported):
    exported(lambda x: x + paddle.randint(2**24 + 1, 2**24 + 2, [20]), [(np.arange(20),)])


@pytest.mark.parametrize("opset", [13, 18])
def test_the_last_write_to_a_place_wins(opset, exported, tmp_path):
    def write(x, index, rows):
        return paddle.scatter(x, index, rows), paddle.index_put(x, (index, index), rows[:, 0])

    index = np.array([1, -1, 1, 2, 0, 1])
    exported(write, [(data(3, 3), index[:n], data(n, 3)) for n in (6, 4)], opset)


@pytest.mark.parametrize("opset", [13, 18])
def test_empty_axes(opset, exported):
    def functions(x):
        a, b, c = x.shape
        y = x * 1
        y[::2, 1:] = 3
        reshaped = x.flatten(1), x.flatten(0, 1), x.reshape([b, c, a]), x.tile([2, 1, 2])
        products = paddle.einsum("bij,bkj->bik", x, x)
        return y, *reshaped, products, x.mean(1), x.mean(), F.layer_norm(x, [c])

    shapes = (3, 4, 5), (0, 4, 5), (3, 0, 5), (3, 4, 0), (0, 0, 0)
    exported(functions, [(data(*shape),) for shape in shapes], opset)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.SimpleRNN])
def test_an_empty_sequence_keeps_its_state(kind, exported):
    layer = kind(3, 2, 2, "bidirect")
    layer.eval()

    def run(x, state, lengths):
        return layer(x, (state, state * 2) if kind is nn.LSTM else state, lengths)

    calls = [(data(len(n), 4, 3), data(4, len(n), 2), np.array(n)) for n in ([4, 0, 2], [0, 2])]
    assert exported(run, calls).count(kind.__name__.removeprefix("Simple")) == 2


def test_a_recurrent_layer_takes_an_empty_batch(exported):
    layer = nn.LSTM(3, 2)
    layer.eval()
    assert "LSTM" in exported(layer, [(data(2, 4, 3),), (data(0, 3, 3),)])


def test_boxes_with_swapped_corners(exported):
    def suppress(boxes, scores):
        return (
            *paddle._C_ops.multiclass_nms3(boxes, scores, None, 0.0, 20, 100, 0.25, True, 1.0, -1),
            *paddle.vision.ops.matrix_nms(boxes, scores, 0.1, 0.0, -1, -1, True, normalized=False)[
                :2
            ],
        )

    low = data(2, 30, 2) * 10
    boxes = np.concatenate([low, low + data(2, 30, 2, seed=1) * 10 + 5], -1)
    exported(suppress, [(boxes, data(2, 3, 30))])


def test_float64_goes_by_formulas_where_the_engine_lacks_the_op(exported):
    def functions(x):
        resized = [F.interpolate(x, scale_factor=2, mode=mode) for mode in ("nearest", "bilinear")]
        return *resized, x.tan(), x.sinh(), F.softsign(x), F.layer_norm(x + 1e6, [4])

    exported(functions, [(data(1, 2, 3, 4, dtype="float64"),)], tolerance=1e-7)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.astype("complex64") @ x.astype("complex64"),
        lambda x: x + paddle.uniform([2], seed=3),
    ],
)
def test_what_onnx_cannot_say_is_refused_with_the_line(function, tmp_path):
    line = f"test_onnx_rules.py:{function.__code__.co_firstlineno}"
    with pytest.raises(oarlock.ConversionError, match=f"{line}.*no form in ONNX"):
        oarlock.export_onnx(function, tmp_path / "model", [paddle.ones([2, 2])])
    assert not list(tmp_path.iterdir())
