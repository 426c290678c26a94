import paddle.nn.functional as F

from samples.kit import FIXED, PLAIN, Index, M, N, named, sample

SAMPLES = [
    sample(F.l1_loss, (N, M), (N, M), empty=False),
    sample(
        lambda x, y: [F.cross_entropy(x, y), F.cross_entropy(x, y, None, 1, "none")],
        *((N, 5), Index((N,), 5)),
        **PLAIN,
        empty=False,
    ),
    sample(lambda x, y: F.cross_entropy(x * 99, y), (N, 5), Index((N,), 5), **PLAIN, **FIXED),
    sample(
        lambda x, y: F.softmax_with_cross_entropy(x, y, return_softmax=True),
        *((N, 5), Index((N, 1), 5)),
        **PLAIN,
        **FIXED,
    ),
    sample(
        lambda x, y: F.cross_entropy(x, y, axis=1),
        (2, 5, N),
        Index((2, N), 5),
        **PLAIN,
        **FIXED,
    ),
    sample(
        lambda x, y, w: [
            F.cross_entropy(x, y, w.detach().abs()),
            F.cross_entropy(x, y, label_smoothing=0.1),
        ],
        *((N, 5), Index((N,), 5), (5,)),
        **PLAIN,
        **FIXED,
    ),
    sample(
        lambda x, y: [
            F.cross_entropy(x, label(y.detach()), soft_label=True)
            for label in (F.softmax, F.sigmoid)
        ],
        (N, 5),
        (N, 5),
        **PLAIN,
        **FIXED,
    ),
    sample(
        lambda x, y, w: [
            F.nll_loss(x, y, w.detach().abs(), 1, how) for how in ("mean", "sum", "none")
        ],
        *((N, 5), Index((N,), 5), (5,)),
        **PLAIN,
        empty=False,
    ),
    *(
        sample(
            lambda x, y, f: f(F.sigmoid(x), F.sigmoid(y.detach())),
            (N, M),
            (N, M),
            f,
            **PLAIN,
            empty=False,
            tolerance=1e-4,
        )
        for f in named(F, "mse_loss smooth_l1_loss kl_div binary_cross_entropy")
        + named(F, "binary_cross_entropy_with_logits")
    ),
    sample(
        lambda x, y, w: F.binary_cross_entropy_with_logits(
            x, F.sigmoid(y).detach(), pos_weight=w.detach().abs()
        ),
        (N, M),
        (N, M),
        (M,),
        special=False,
        empty=False,
    ),
    sample(
        lambda x, y: F.log_loss(F.sigmoid(x), y.detach()),
        *((N, 1), (N, 1)),
        dtypes=("float32",),
        **PLAIN,
        tolerance=1e-4,
    ),
    sample(
        lambda x, y: F.sigmoid_focal_loss(x, F.sigmoid(y.detach())),
        (N, M),
        (N, M),
        **PLAIN,
        **FIXED,
    ),
]
