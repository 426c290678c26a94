"""Saved programs on dtypes that have no formulas, and on sizes that data must divide."""

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec
from programs import ROWS, data
from readers import PADDLE_READERS, survives, with_onnx_runtime

import oarlock

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float16", "complex64"])
def test_subscripts(dtype, tmp_path):
    def shuffle(x):
        y = (x.abs() * 20).astype(dtype) if dtype != "complex64" else x * (1 + 2j)
        y[:, 0] = 7
        y[:, 1:] = y[:, :2].clone()
        z = y[:, ::-1].clone()[::2]
        return z.imag() if dtype == "complex64" else z.astype("float32")

    survives(shuffle, [InputSpec([None, 3])], ROWS, tmp_path, PADDLE_READERS)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "float16"])
def test_steps_for_which_paddle_has_no_narrow_kernel(dtype, tmp_path):
    def repeat(x, picks):
        y = paddle.full_like(x, x.shape[0]) if picks[0] > 0 else x
        rows = [x]
        for _ in range(picks[1]):
            rows.append(y[::-1])
        found = paddle.concat(rows), rows[-1], x[picks], x.unbind(1)[1], x.unfold(1, 2, 1)
        return [
            result.astype("float32") for result in (*found, x.diagonal(), x.flatten() * x.shape[0])
        ]

    specs = [InputSpec([None, 3], dtype), InputSpec([2], "int64")]
    calls = [
        (np.arange(3 * count).reshape(count, 3).astype(dtype), np.array(picks))
        for count, picks in [(4, [1, 2]), (3, [0, 1])]
    ]
    survives(repeat, specs, calls, tmp_path, PADDLE_READERS)


@pytest.mark.parametrize("dtype", ["uint8", "float16"])
def test_the_nearest_of_narrow_pixels(dtype, tmp_path):
    def shrink(x):
        sides = [2, 2], [x.shape[0], 5], [7, 28]
        return [paddle.nn.functional.interpolate(x, side).astype("float32") for side in sides]

    image = np.arange(14 * 14).reshape(1, 1, 14, 14).astype(dtype)
    calls = [(image.repeat(count, 0),) for count in (1, 2)]
    survives(shrink, [InputSpec([None, 1, 14, 14], dtype)], calls, tmp_path)


def test_rows_of_what_a_mask_picked(tmp_path):
    def pairs(x):
        return paddle.masked_select(x.tile([1, 2]), (x > 0).tile([1, 2])).reshape([-1, 2])

    survives(pairs, [InputSpec([None, 3])], ROWS[:2], tmp_path)


def test_windows_and_default_lists(tmp_path):
    def anchors(x):
        image = x.reshape([1, 1, -1, 3])
        return x.unfold(1, 2, 1), *paddle.vision.ops.prior_box(image, image, [2.0])

    survives(anchors, [InputSpec([None, 3])], ROWS, tmp_path, PADDLE_READERS)


def test_a_gradient_that_takes_more_axes_than_paddle_has_is_refused(tmp_path):
    def slope(x):
        x = x.detach()
        x.stop_gradient = False
        return paddle.grad(paddle.kron(x, x).tanh().sum(), x)[0]

    with pytest.raises(oarlock.ConversionError, match="more than the 9 axes"):
        oarlock.save(oarlock.to_static(slope), str(tmp_path / "model"), [InputSpec([2] * 5)])
    assert not list(tmp_path.iterdir())


def test_an_arm_that_fails_at_the_made_up_sizes_is_traced_at_others(tmp_path):
    def halves(x, y):
        return x[::2] + y[:, None] if x.shape[0] % 2 else x

    specs = [InputSpec([None, 3]), InputSpec([None])]
    calls = [(data(6, 3), data(1)), (data(5, 3), data(3))]
    survives(halves, specs, calls, tmp_path)


def test_onnx_refuses_a_bicubic_side_that_shrinks_to_one(tmp_path):
    def halve(x):
        return paddle.nn.functional.interpolate(x, scale_factor=0.5, mode="bicubic")

    def image(side):
        return np.random.default_rng(0).random((1, 4, side, 4), "float32")

    specs = [InputSpec([1, 4, None, 4])]
    run = with_onnx_runtime(survives(halve, specs, [(image(4),), (image(7),)], tmp_path))
    with pytest.raises(Exception, match="sides of at least 2"):
        run(image(3))
