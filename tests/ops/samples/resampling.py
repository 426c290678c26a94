import paddle.nn.functional as F

from samples.kit import FIXED, IMAGE, M, N, sample

SAMPLES = [
    sample(
        lambda x: [F.adaptive_avg_pool2d(x, 1), F.adaptive_avg_pool2d(x, [3, 1])],
        IMAGE,
        empty=False,
    ),
    sample(lambda x: F.adaptive_avg_pool2d(x, 2, "NHWC"), (N, 4, 6, M), empty=False),
    sample(lambda x: [F.interpolate(x, scale_factor=n) for n in (2, 3, 1.5, 0.5)], IMAGE, **FIXED),
    sample(lambda x: [F.interpolate(x, n) for n in ([12, 5], [7, 30], [1, 1])], IMAGE, **FIXED),
]
