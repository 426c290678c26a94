"""The saved model called a kernel that Paddle lacks for int16."""

from fuzz.program import Given, Program
from fuzz.search import replay

program = Program(
    seed=16908,
    engine="loaded",
    mode="infer",
    given={
        "x2": Given("int64", ((),) * 3, below=4),
        "xv0": Given("int16", ((3, 47, 3), (2, 47, 3), (3, 47, 3))),
    },
    lines=(
        "v0 = xv0",
        "v1 = v0 * max(x2.item() - 1, 1)  # sums",
    ),
    outputs=("v1",),
    calls=(0,),
)
if __name__ == "__main__":
    replay(program)
