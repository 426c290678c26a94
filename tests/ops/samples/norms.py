import paddle.nn.functional as F

from samples.kit import IMAGE, PLAIN, M, N, sample

CHANNELS = [(4,)] * 4


def batch_norm(x, scale, bias, mean, variance, **options):
    mean, variance = mean.detach().clone(), variance.detach().abs() + 0.5
    return F.batch_norm(x, mean, variance, scale, bias, **options), mean, variance


SAMPLES = [
    sample(lambda x, w, b: F.layer_norm(x, 4, w, b), (N, M, 4), (4,), (4,)),
    sample(lambda x: F.layer_norm(x, [3, 4], epsilon=1e-3), (N, 3, 4)),
    sample(lambda x, w, b: F.instance_norm(x, weight=w, bias=b), IMAGE, (4,), (4,), **PLAIN),
    # Eager's gradient is wrong for a scale of zero, and for no scale.
    sample(lambda x, w, b: F.group_norm(x, 2, 1e-5, w + 0.5, b), IMAGE, (4,), (4,), **PLAIN),
    sample(
        lambda x, w, b: F.group_norm(x, 2, 1e-5, w + 0.5, b, "NHWC"),
        (N, 3, M, 4),
        (4,),
        (4,),
        **PLAIN,
    ),
    sample(batch_norm, IMAGE, *CHANNELS, **PLAIN),
    sample(lambda *a: batch_norm(*a, training=True), IMAGE, *CHANNELS, **PLAIN, empty=False),
    sample(lambda *a: batch_norm(*a, training=True), (N, 4), *CHANNELS, **PLAIN, empty=False),
    sample(
        lambda *a: batch_norm(*a, training=True, momentum=0.3, data_format="NHWC"),
        *((N, 3, M, 4), *CHANNELS),
        **PLAIN,
        empty=False,
    ),
]
