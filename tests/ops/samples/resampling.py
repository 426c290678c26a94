import paddle.nn.functional as F

from samples.kit import FIXED, IMAGE, PLAIN, M, N, sample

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


def resizings(mode, shape, layout, *choices):
    def resized(x, corners, align_mode):
        options = {"mode": mode, "align_corners": corners, "align_mode": align_mode}
        return [F.interpolate(x, data_format=layout, **options, **choice) for choice in choices]

    resized.__name__ = mode
    alignments = [(True, 0), (False, 0), (False, 1)]
    return [sample(resized, shape, *alignment, empty=False) for alignment in alignments]


def warped(x, grid, mode, padding):
    return [F.grid_sample(x, grid / 2, mode, padding, corners) for corners in (True, False)]


SCALES = ({"scale_factor": 2}, {"scale_factor": 0.7}, {"scale_factor": 1.05})
SAMPLES += [
    sample(lambda x: [F.interpolate(x, **scale) for scale in SCALES], (2, 3, N, M), empty=False),
    sample(lambda x: F.interpolate(x, [4, 5], mode="area"), (N, 2, 6, 9), empty=False),
    *resizings("linear", (2, 3, M), "NCW", *SCALES, {"size": [30]}),
    *resizings("bilinear", (2, 3, N, M), "NCHW", *SCALES, {"size": [1, 30]}, {"size": [9, 16]}),
    *resizings("bilinear", (2, 13, 3, M), "NHWC", {"size": [7, 101]}),
    *resizings("bicubic", (1, 2, N, M), "NCHW", SCALES[1], {"size": [12, 1]}),
    *resizings("trilinear", (1, 2, 3, N, M), "NCDHW", {"size": [1, 12, 5]}),
    *(
        sample(warped, (N, 3, 5, 9), (N, 3, M, 2), mode, padding, empty=False)
        for mode, padding in [
            *(("bilinear", padding) for padding in ("zeros", "border", "reflection")),
            ("nearest", "zeros"),
        ]
    ),
    sample(F.grid_sample, (N, 3, 5, 9), (N, 3, M, 2), empty=False),
    sample(warped, (2, 2, 3, N, M), (2, 2, 3, 2, 3), "bilinear", "zeros", empty=False, **PLAIN),
    sample(
        lambda x, y: [F.affine_grid(x, [2, 1, 4, 5]), F.affine_grid(y, [2, 1, 2, 1, 3], False)],
        *((2, 2, 3), (2, 3, 4)),
        **PLAIN,
    ),
]
