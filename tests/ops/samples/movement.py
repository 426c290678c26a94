import paddle
import paddle.nn.functional as F

from samples.kit import ALL, IMAGE, NUMBERS, M, N, sample

SAMPLES = [
    sample(lambda x: [x.reshape([-1]), x.reshape([0, -1, 2])], (N, 4), dtypes=ALL, empty=False),
    sample(lambda x: [x.flatten(), x.flatten(1, 2), x.transpose([2, 0, -1, 1]), x.T], IMAGE),
    sample(lambda x: [x.squeeze(), x.squeeze([0, 2]), x.unsqueeze([0, -1])], (1, N, 2, 1)),
    sample(lambda x: [x.flatten(), x.unsqueeze(0), x.squeeze(), x.reshape([1, 1])], ()),
    sample(lambda x, y: [x.expand([2, -1, 3]), x.expand_as(y)], (N, 1), (N, M), dtypes=ALL),
    sample(lambda x, y: paddle.broadcast_tensors([x, y]), (N, 1), (M,), empty=False),
    sample(paddle.meshgrid, (N,), (M,), empty=False),
    sample(lambda x: [x.tile([2]), x.tile([2, 1, 3]), x.repeat_interleave(2, 1)], dtypes=NUMBERS),
    sample(lambda x, y: paddle.concat([x, y, x], -2), (N, 3), (M, 3), dtypes=ALL),
    sample(lambda x: [paddle.stack([x, x * 2], axis) for axis in (0, 1, -1)]),
    sample(lambda x: [x.split([1, -1, 2], 1), x.chunk(3, -1), x.unbind(1)], (N, 6), dtypes=ALL),
    sample(lambda x: paddle.unstack(x, -1), (N, 3), empty=False),
    sample(lambda x: [x.flip(0), x.flip([0, -1])], dtypes=ALL),
    sample(lambda x: [x.roll(2), x.roll([-1, 25], [0, 1])], dtypes=NUMBERS, empty=False),
    sample(lambda x: F.pad(x, [2, -1, -2, 0], value=2.0), IMAGE, empty=False),
    sample(lambda x: [F.temporal_shift(x, 2), F.temporal_shift(x, 4, 0.3, "NHWC")], (4, 6, N, 8)),
    sample(lambda x: F.pad(x, [1, 0, 2, 3], value=0.1), dtypes=NUMBERS, empty=False),
    *(
        sample(lambda x, mode: F.pad(x, [1, 2, 0, 3], mode), IMAGE, mode, empty=False)
        for mode in ("constant", "reflect", "replicate", "circular")
    ),
    sample(lambda x: F.pad(x, [1, 2, 2, 1], "reflect", data_format="NHWC"), IMAGE, empty=False),
    *(
        sample(lambda x, f, layout: f(x, 2, layout), (N, 8, 2, 12), f, layout, empty=False)
        for f in (F.pixel_shuffle, F.pixel_unshuffle, F.channel_shuffle)
        for layout in ("NCHW", "NHWC")
    ),
]
