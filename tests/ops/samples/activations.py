import numpy as np
import paddle
import paddle.nn.functional as F

from samples.kit import IMAGE, PLAIN, M, N, each, named, sample

SAMPLES = [
    *each(named(F, "relu relu6 leaky_relu elu celu selu gelu silu swish softplus mish")),
    *each(named(F, "log_sigmoid softsign tanhshrink hardtanh hardsigmoid hardswish")),
    *each(named(F, "hardshrink softshrink thresholded_relu")),
    sample(lambda x: [F.gelu(x, True), F.softplus(x, 2, 3), F.elu(x, 0.3), F.celu(x, 0.3)]),
    sample(lambda x: F.hardtanh(x, 2.0, -1.0), **PLAIN),
    sample(lambda x: [F.rrelu(x, training=False), F.dropout(x, 0.3, training=False)]),
    sample(lambda x: F.dropout(x, 0.3, training=False, mode="downscale_in_infer")),
    sample(lambda x, a: [F.prelu(x, a), F.prelu(x, a[:1])], IMAGE, (4,)),
    sample(lambda x: [F.glu(x), F.swiglu(x), F.swiglu(x, x * 2)], (N, 6), empty=False),
    sample(lambda x: [layer()(x) for layer in named(paddle.nn, "Sigmoid Tanh GELU Softplus")]),
    *each([F.softmax, F.log_softmax]),
    *(sample(F.softmax, (40, n)) for n in (3, 8, 16, 19)),
    sample(lambda x: [F.softmax(x, 0), F.log_softmax(x, 1)], (N, M, 2)),
    sample(lambda x: [F.softmax(x * 400), F.log_softmax(x * 400)], **PLAIN, tolerance=1e-4),
    *(sample(lambda x: F.softmax(x - np.inf), (2, n), gradient=False) for n in (4, 8, M)),
]
