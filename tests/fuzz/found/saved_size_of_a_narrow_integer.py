"""A saved model asked for the sizes of an int16 tensor, for which Paddle has no kernel."""

from fuzz.program import Given, Program
from fuzz.search import replay

program = Program(
    seed=117521,
    engine="loaded",
    mode="infer",
    given={
        "xv7": Given("int16", ((3, 330), (3, 343), (2, 334))),
    },
    lines=(
        "v7 = xv7",
        "v8 = paddle.full_like(v7, v7.shape[1])  # sums",
    ),
    outputs=("v8",),
    calls=(0,),
)
if __name__ == "__main__":
    replay(program)
