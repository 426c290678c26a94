"""Small cases of the faults that the fuzzer has found."""

import numpy as np
import onnxruntime
import paddle
import pytest
from paddle.static import InputSpec

import oarlock


def test_a_saved_branch_does_not_fail_for_sizes_that_saving_made_up(tmp_path):
    def scores(images, classes, bias):
        result = paddle.matmul(images, classes, transpose_y=True)
        return result + bias if images.sum() > 0 else result

    shapes = [2, 1, 1, 6], [None, 6], [2, 1, 1, None]
    oarlock.save(scores, tmp_path / "model", [InputSpec([*shape]) for shape in shapes])
    arguments = [paddle.ones([size or 5 for size in shape]) for shape in shapes]
    np.testing.assert_array_equal(oarlock.load(tmp_path / "model")(*arguments), scores(*arguments))


def test_a_branch_that_fits_no_made_up_sizes_is_refused_by_save(tmp_path):
    def halves(x, y):
        return x[::2] + y if x.sum() > 0 else y

    with pytest.raises(oarlock.ConversionError, match="Broadcast dimension mismatch"):
        oarlock.save(halves, tmp_path / "model", [InputSpec([None]), InputSpec([None])])


def test_made_up_zeros_that_would_kill_eager_give_an_error(tmp_path):
    def picked(x, mask, places):
        y = paddle.concat([x, x]) if x.sum() > 0 else x
        return (y * x)[mask].topk(2, 1)[0].clone()[places, places]

    specs = [InputSpec([3, 2]), InputSpec([3], "bool"), InputSpec([4], "int64")]
    with pytest.raises(IndexError, match="out of range for an axis of size 0") as caught:
        oarlock.save(picked, tmp_path / "model", specs)
    assert "zeros made from the input_spec" in caught.value.__notes__[0]


@pytest.mark.parametrize(
    ("mode", "count"), [("linear", 1), ("bilinear", 2), ("bicubic", 2), ("trilinear", 3)]
)
def test_onnx_interpolates_to_one_element_as_eager_does(mode, count, tmp_path):
    def resized(x):
        layout = f"NC{'DHW'[-count:]}"
        return [
            paddle.nn.functional.interpolate(x, mode=mode, data_format=layout, **size, **alignment)
            for size in ({"size": [1, 4, 1][:count]}, {"scale_factor": 0.5})
            for alignment in ({}, {"align_mode": 1}, {"align_corners": True})
        ]

    x = paddle.to_tensor(np.random.default_rng(0).random([1, 2, *[3, 5, 2][:count]], "float32"))
    oarlock.export_onnx(resized, tmp_path / "model", [InputSpec(x.shape, name="x")])
    found = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": x.numpy()})
    for have, want in zip(found, resized(x), strict=True):
        np.testing.assert_allclose(have, want, atol=1e-6)


@pytest.mark.parametrize("shape", [[], [2]])
def test_a_tensor_that_is_overwritten_whole_stays_on_the_tape(shape):
    def overwritten(x, flag):
        if flag:
            x = x.clone()
            x[...] = -1
        return x

    for function in (overwritten, oarlock.to_static(overwritten, full_graph=True)):
        x = paddle.ones(shape)
        x.stop_gradient = False
        y = function(x, paddle.to_tensor(True))
        assert not y.stop_gradient
        y.sum().backward()
        assert x.grad is not None and not x.grad.any()


def test_a_slice_under_no_grad_stays_off_the_tape_though_the_first_one_took_everything():
    def head(x, count):
        with paddle.no_grad():
            return x[: int(count)]

    x = paddle.ones([3])
    x.stop_gradient = False
    compiled = oarlock.to_static(head, full_graph=True)
    compiled(x, paddle.to_tensor(3))
    assert compiled(x, paddle.to_tensor(2)).stop_gradient
    assert head(x, paddle.to_tensor(2)).stop_gradient
    assert compiled.get_traced_count() == 1


def test_an_arm_is_not_saved_as_raising_because_a_later_trip_within_it_would(tmp_path):
    def grown(x, row, flag, trips):
        if flag:
            for _ in range(trips):
                x = paddle.concat([x + row, x])
        return x

    specs = [InputSpec([4]), InputSpec([4]), InputSpec([], "bool"), InputSpec([], "int64")]
    with pytest.raises(oarlock.ConversionError, match="Broadcast dimension mismatch"):
        oarlock.save(grown, tmp_path / "model", specs)


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("layout", ["NLC", "NHWC", "NDHWC"])
def test_a_made_up_size_that_leaves_a_convolution_no_pixel_is_passed_over(layout, groups, tmp_path):
    count = len(layout) - 2
    convolve = getattr(paddle.nn.functional, f"conv{count}d")
    weight = paddle.rand([2, 2 // groups, 5, *[1] * (count - 1)])

    def convolved(x):
        x = x.reshape([1, -1, *[1] * (count - 1), 2])
        return convolve(x, weight, groups=groups, data_format=layout)

    oarlock.save(convolved, tmp_path / "model", [InputSpec([None, 2])])
    x = paddle.rand([9, 2])
    np.testing.assert_allclose(oarlock.load(tmp_path / "model")(x), convolved(x), atol=1e-5)
