"""ONNX Runtime could not infer the rank within a Scan."""

from fuzz.program import Given, Program
from fuzz.search import replay

program = Program(
    seed=3364,
    engine="onnx",
    mode="infer",
    given={
        "x6": Given("int64", ((),) * 3, below=4),
        "xv2": Given("float32", ((3, 15, 1, 32),) * 3),
    },
    lines=(
        "v2 = xv2",
        "v3 = v2",
        "rows = [v3]",
        "for _ in range(x6):",
        "    rows.append(v3)",
        "v3 = paddle.concat(rows)",
        "v4 = paddle.cumprod(v3.sign(), 3)  # sums",
    ),
    outputs=("v4",),
    calls=(0,),
)
if __name__ == "__main__":
    replay(program)
