from samples.kit import NUMBERS, M, N, sample

SAMPLES = [
    sample(lambda x: [x.cumsum(), x.cumsum(0), x.cumsum(-1)], dtypes=NUMBERS),
    sample(
        lambda x: [x.cumsum(1), x.cumsum(2), x.clone().cumsum_(0)], (N, 1, M, 70), gradient=False
    ),
    sample(lambda x: [x.cumprod(0), x.cumprod(-1)], dtypes=NUMBERS),
]
