"""Times single ops, natively and on Paddle's own kernels, which is what a host call costs.

    python benchmarks/ops.py [WORD ...]

Each figure is the least CPU time of a call in microseconds. The words choose among the cases.
"""

import sys
import time

import numpy as np
import paddle
import paddle.nn.functional as F
from measuring import least_seconds

import oarlock

random = np.random.default_rng(0)


def floats(*shape):
    return paddle.to_tensor(random.normal(size=shape).astype("float32"))


def indices(high, *shape):
    return paddle.to_tensor(random.integers(0, high, shape))


def flags(share, *shape):
    return paddle.to_tensor(random.random(shape) < share)


def resized(mode, **options):
    return lambda x: F.interpolate(x, mode=mode, **options)


def between_pools(function):
    """Pooling has its images with channels last, as a convolution does."""
    return lambda x: F.avg_pool2d(function(F.avg_pool2d(x, 1)), 1).mean([2, 3])


def written(x, mask):
    x = x.clone()
    x[mask] = x[mask] * 2
    return x


def cases():
    image, logits, rows = floats(1, 64, 64, 64), floats(1, 19, 64, 64), floats(512, 768)
    doubled = resized("bilinear", scale_factor=2)
    yield "bilinear x2", doubled, image
    yield "bilinear x2, channels last", between_pools(doubled), image
    yield "bilinear x8", resized("bilinear", scale_factor=8, align_corners=True), logits
    yield "bilinear down", resized("bilinear", size=[224, 224]), floats(1, 3, 480, 640)
    yield "bicubic", resized("bicubic", size=[37, 37]), floats(1, 384, 16, 16)
    yield "trilinear x2", resized("trilinear", scale_factor=2), floats(1, 16, 16, 32, 32)
    yield "linear", resized("linear", size=[1000]), floats(4, 80, 400)
    yield "nearest x2", resized("nearest", scale_factor=2), image
    yield "nearest", resized("nearest", size=[100, 100]), image
    yield "nearest, channels last", between_pools(resized("nearest", size=[100, 100])), image
    yield "area", resized("area", size=[24, 24]), image
    yield "grid_sample", F.grid_sample, floats(8, 32, 40, 40), floats(8, 300, 4, 2) / 2
    yield "grid_sample, 3 channels", F.grid_sample, floats(1, 3, 256, 256), floats(1, 256, 256, 2)
    for mode in ("constant", "reflect", "replicate", "circular"):
        yield f"pad {mode}", lambda x, mode=mode: F.pad(x, [2] * 4, mode), image
    yield "pad, channels last", between_pools(lambda x: F.pad(x, [2] * 4, "reflect")), image
    for name, function in [
        ("adaptive average", lambda x: F.adaptive_avg_pool2d(x, 6)),
        ("adaptive maximum", lambda x: F.adaptive_max_pool2d(x, 6)),
        ("max pool", lambda x: F.max_pool2d(x, 3, 2, 1)),
        ("max pool with places", lambda x: F.max_pool2d(x, 2, return_mask=True)[0]),
    ]:
        yield name, function, image
        yield f"{name}, channels last", between_pools(function), image
    yield "unfold", lambda x: F.unfold(x, 3, 1, 1), image
    yield "fold", lambda x: F.fold(x, [32, 32], 3, 1, 1), floats(1, 576, 1024)
    yield "pixel_shuffle", lambda x: F.pixel_shuffle(x, 2), image
    yield "index_select", lambda x, i: x.index_select(i, 1), rows, indices(768, 300)
    yield "gather_nd", paddle.gather_nd, floats(8, 8400, 80), indices(8, 8, 300, 2)
    yield "take_along_axis", lambda x, i: x.take_along_axis(i, 1), rows, indices(768, 512, 64)
    places = indices(768, 512, 64)
    yield "put_along_axis", lambda x, i, y: x.put_along_axis(i, y, 1), rows, places, floats(512, 64)
    yield "index_add", lambda x, i: x.index_add(i, 0, x), rows, indices(512, 512)
    yield "masked_select", paddle.masked_select, rows, flags(0.5, 512, 768)
    yield "masked rows", lambda x, mask: x[mask], floats(8, 8400, 4), flags(0.02, 8, 8400)
    yield "masked write", written, rows, flags(0.1, 512, 768)
    yield "nonzero", paddle.nonzero, flags(0.05, 512, 768)
    yield "top 50 of a vocabulary", lambda x: x.topk(50)[0], floats(1, 50000)
    yield "top 1000 of anchors", lambda x: x.topk(1000)[0], floats(1, 25000)
    yield "top 2 of experts", lambda x: x.topk(2)[0], floats(2048, 8)
    yield "top 8 of experts", lambda x: x.topk(8)[0], floats(2048, 64)
    yield "sort", paddle.sort, floats(1, 50000)
    yield "argsort of rows", paddle.argsort, floats(256, 196)
    yield "searchsorted", paddle.searchsorted, floats(256).sort(), floats(100000)
    yield "cumsum of a vocabulary", lambda x: x.cumsum(-1), floats(1, 50000)
    yield "cumsum along rows", lambda x: x.cumsum(1), rows
    yield "cumsum down columns", lambda x: x.cumsum(0), rows
    yield "cumprod", lambda x: x.cumprod(1), floats(4096, 64)
    yield "roll", lambda x: x.roll([3, 3], [1, 2]), floats(1, 56, 56, 96)
    yield "repeat_interleave", lambda x: x.repeat_interleave(2, -1), rows
    yield "tril", paddle.tril, rows
    yield "one_hot", lambda i: F.one_hot(i, 1000), indices(1000, 256)


def least_time(call):
    call()
    return least_seconds(call, 0.1, 3, time.thread_time) * 1e6


def compared(function, arguments, with_gradient):
    def step(function):
        result = function(*arguments)
        if with_gradient:
            paddle.grad(result, arguments[0], seed)

    arguments[0].stop_gradient = not with_gradient
    seed = paddle.ones_like(result := function(*arguments))
    if with_gradient and not result.is_floating_point():
        return ""
    compiled = oarlock.to_static(lambda *given: function(*given), full_graph=True)
    assert not oarlock.explain(compiled, *arguments).host_calls
    host, native = least_time(lambda: step(function)), least_time(lambda: step(compiled))
    return f"{host:9.0f} {native:8.0f} {host / native:6.1f}x"


if __name__ == "__main__":
    print(f"{'':32}{'host':>9} {'native':>8} {'':7}{'with gradient: host':>20} {'native':>8}")
    for name, function, *arguments in cases():
        if any(word in name for word in sys.argv[1:] or [""]):
            forward = compared(function, arguments, False)
            backward = arguments[0].is_floating_point() and compared(function, arguments, True)
            print(f"{name:32}{forward} {'':10}{backward or ''}", flush=True)
