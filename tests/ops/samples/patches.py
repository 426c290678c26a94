import paddle.nn.functional as F

from samples.kit import IMAGE, N, sample

SAMPLES = [
    sample(
        lambda x: [F.unfold(x, 2), F.unfold(x, [3, 2], [2, 1], [1, 0, 2, 1], 2)], IMAGE, empty=False
    ),
    sample(lambda x: F.fold(x, [7, 8], 3, 2, [1, 2], 2), (N, 18, 12), empty=False),
]
