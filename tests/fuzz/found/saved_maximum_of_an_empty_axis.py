"""Paddle's `max` refuses an empty axis, which the formula of a softmax may have."""

from fuzz.program import Given, Program
from fuzz.search import replay

program = Program(
    seed=301150,
    engine="loaded",
    mode="infer",
    given={
        "x22": Given("float32", ((1, 3, 1, 4, 9), (1, 3, 1, 0, 7), (1, 3, 1, 16, 3))),
        "x23": Given("float32", ((1, 3, 1, 4, 9), (1, 3, 1, 0, 6), (1, 3, 1, 16, 7))),
        "x26": Given("bool", ((1, 1, 1, 4), (1, 1, 1, 0), (1, 1, 1, 16))),
        "x29": Given("bool", ((3, 1, 4, 9), (3, 1, 0, 7), (3, 1, 16, 3))),
        "x33": Given("float32", ((8, 4, 18, 9), (0, 0, 18, 7), (2, 16, 18, 3))),
        "x34": Given("int64", ((8,), (0,), (2,)), below=3),
        "xv2": Given("float32", ((3, 3, 18, 4, 9), (3, 3, 18, 0, 7), (3, 3, 18, 16, 3))),
        "xv0": Given("float32", ((3, 18, 4, 9), (3, 18, 0, 7), (3, 18, 16, 3))),
    },
    lines=(
        "v0 = xv0",
        "v2 = xv2",
        "v3 = F.softmax((paddle.matmul(v2, x22, transpose_y=True) * 0.25).masked_fill(x26, -1000000000.0)) @ x23  # rounds",
        "with paddle.enable_grad():",
        "    v4 = v0.detach()",
        "    v4.stop_gradient = False",
        "    energy = v4 * x29.astype(v4.dtype)  # terms",
        "    v4 = paddle.grad(total([energy]), v4)[0]  # rough",
        "v5 = v4.reshape([v4.shape[0], v4.shape[2], v4.shape[1], v4.shape[3]])",
        "v6 = paddle.index_put(v5.clone(), (x34,), x33.clone(), accumulate=True)  # sums",
        "v7 = v6.sum(axis=[2], keepdim=True)  # sums",
    ),
    outputs=("v3", "v7"),
    calls=(1,),
)
if __name__ == "__main__":
    replay(program)
