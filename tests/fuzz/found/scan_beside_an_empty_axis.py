"""ONNX Runtime's Scan divides by zero if its state has no elements."""

from fuzz.program import Given, Program
from fuzz.search import replay

program = Program(
    seed=921480,
    engine="onnx",
    mode="infer",
    given={
        "xv1": Given("int64", ((0, 64, 8), (1, 64, 8), (2, 64, 8))),
    },
    lines=(
        "v1 = xv1",
        "v2 = v1",
        "v2 = paddle.cumprod(v2.sign(), 1)  # sums",
    ),
    outputs=("v2",),
    calls=(0,),
)
if __name__ == "__main__":
    replay(program)
