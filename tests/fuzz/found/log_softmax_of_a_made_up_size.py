"""Exporting ran Paddle's `log_softmax` for hours, on an axis of a made-up size."""

from fuzz.program import Given, Program
from fuzz.search import replay

program = Program(
    seed=124530,
    engine="onnx",
    mode="infer",
    given={
        "x0": Given("float32", ((3, 3, 17, 16), (3, 3, 4, 12), (3, 2, 5, 31))),
        "x9": Given("int64", ((),) * 3, below=4),
        "w10": Given("float32", ((),) * 3),
        "w11": Given("float32", ((),) * 3),
    },
    lines=(
        "v0 = x0.cumsum()  # sums",
        "v2 = F.log_softmax(v0, 0)  # rounds",
        "v3 = v2 * int(x9)  # sums",
        "v4 = v3 * w10  # sums",
        "v5 = v4 * w11  # sums",
    ),
    outputs=("v4", "v5"),
    has_small_limits=True,
)
if __name__ == "__main__":
    replay(program)
