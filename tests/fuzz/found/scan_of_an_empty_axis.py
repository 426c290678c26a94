"""ONNX Runtime's Scan fails on an axis with no elements."""

from fuzz.program import Given, Program
from fuzz.search import replay

program = Program(
    seed=161717,
    engine="onnx",
    mode="infer",
    given={
        "xv1": Given("float32", ((0, 13),) * 3),
    },
    lines=(
        "v1 = xv1",
        "v7 = paddle.cumprod(v1.sign(), 0)  # sums",
    ),
    outputs=("v7",),
    calls=(0,),
)
if __name__ == "__main__":
    replay(program)
