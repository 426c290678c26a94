"""Where Winograd's form may be used, an error is still relative to the result's own terms."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from graphs import sample
from test_native_images import ops_of, programs

import oarlock
from oarlock.codegen.cpu.expand import winograd
from oarlock.ops import primitives as p

CHANNELS, SIDE = 32, 24


def convolve(x, weight):
    return F.conv2d(x, weight, padding=1)


def products(function, x, weight, grad):
    x, weight = (paddle.to_tensor(array, stop_gradient=False) for array in (x, weight))
    y = function(x, weight)
    return [tensor.numpy() for tensor in (y, *paddle.grad(y, [x, weight], paddle.to_tensor(grad)))]


def operands():
    image = (2, CHANNELS, SIDE, SIDE)
    return sample(image), sample((CHANNELS, CHANNELS, 3, 3), seed=1), sample(image, seed=2)


@pytest.fixture(scope="module")
def compiled():
    return oarlock.to_static(convolve, full_graph=True)


def holes(x, weight, grad):
    x[..., 5:14, 6:15] = grad[..., 9:20, 3:11] = 0


def gradient_only_in_a_hole(x, weight, grad):
    x[..., 5:14, 6:15] = 0
    grad *= np.pad(np.ones((7, 7)), [(6, 11), (7, 10)])


def no_data(value):
    def spoil(x, weight, grad):
        x[1, 3, 9, 9], grad[1, :, 8:11, 8:11] = value, 0

    return spoil


def outlier_in_the_gradient(value):
    def spoil(x, weight, grad):
        grad[0, 5, 14, 6], x[0, :, 13:16, 5:8] = value, 0

    return spoil


def tiny_with_holes(x, weight, grad):
    x *= 1e-30
    x[..., 5:14, 6:15] = 0


def near_overflow(x, weight, grad):
    x *= 5e37
    weight *= 1e-12
    grad *= 1e-6


def causal_filters(x, weight, grad):
    weight[..., 2, :] = weight[..., 1, 1:] = 0
    x[..., :10, :] *= np.arange(SIDE) % 4 == 0
    x[..., ::3, :] = x[..., 1::3, :] = 0


def a_hole_in_the_channel_that_is_picked(x, weight, grad):
    weight *= np.eye(CHANNELS)[..., None, None]
    x[:, 4, 5:14, 6:15] = 0


def a_large_channel_that_hardly_counts(x, weight, grad):
    x[..., 5:14, 6:15] = 0
    x[:, 0], weight[:, 0] = 1e3, weight[:, 0] * 1e-12


def taps_that_meet_only_zeros(x, weight, grad):
    x[..., 1::2, :] = grad[..., 1::2, :] = 0


def an_infinite_weight(x, weight, grad):
    weight[2, 3, 1, 1] = np.inf


@pytest.mark.parametrize(
    "spoil",
    [
        *(holes, gradient_only_in_a_hole, tiny_with_holes, near_overflow, causal_filters),
        *(a_hole_in_the_channel_that_is_picked, a_large_channel_that_hardly_counts),
        *(taps_that_meet_only_zeros, an_infinite_weight),
        *map(no_data, (np.nan, np.inf, 300, 1e6, 1e20)),
        *map(outlier_in_the_gradient, (np.nan, 1e6)),
    ],
)
def test_errors_are_relative_to_each_results_own_terms(compiled, spoil):
    arrays = operands()
    spoil(*arrays)
    exact = products(convolve, *(array.astype("float64") for array in arrays))
    terms = products(convolve, *(np.abs(array.astype("float64")) for array in arrays))
    for got, wanted, scale in zip(products(compiled, *arrays), exact, terms, strict=True):
        is_finite = np.isfinite(wanted)
        np.testing.assert_array_equal(got[~is_finite], wanted[~is_finite])
        assert (np.abs(got[is_finite] - wanted[is_finite]) <= 1e-5 * scale[is_finite]).all()
    (program,) = programs(compiled)
    assert p.winograd_transform in ops_of(compiled) and not program.host_calls


def test_channels_that_never_meet_give_their_filter_no_gradient(compiled):
    """As behind a ReLU. Adam would turn noise in the place of zero into a full step."""
    x, weight, grad = operands()
    limits = np.quantile(x, np.linspace(0.2, 0.999, CHANNELS)).reshape(-1, 1, 1)
    x *= x > limits
    grad *= sample(grad.shape, seed=3) > limits
    got, wanted = (products(f, x, weight, grad)[2] for f in (compiled, convolve))
    assert (wanted == 0).sum() > 100 and not got[wanted == 0].any()
    np.testing.assert_allclose(got, wanted, atol=1e-5 * np.abs(wanted).max())


def test_ordinary_operands_take_winograds_form(compiled, monkeypatch):
    x, weight, grad = operands()
    x = np.maximum(x, 0)
    checked = products(compiled, x, weight, grad)
    monkeypatch.setattr(winograd, "_either", lambda flag, first, second: first())
    unchecked = products(oarlock.to_static(convolve, full_graph=True), x, weight, grad)
    for got, wanted in zip(checked, unchecked, strict=True):
        np.testing.assert_array_equal(got, wanted)
