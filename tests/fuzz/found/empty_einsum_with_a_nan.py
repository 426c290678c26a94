"""An `einsum` with no terms gave the NaN of its other operand."""

from fuzz.program import Given, Program
from fuzz.search import replay

program = Program(
    seed=137066,
    engine="native",
    mode="infer",
    given={
        "x22": Given("float64", ((1, 2, 64), (1, 7, 64), (2, 8, 64)), is_wild=True),
        "xv1": Given("float64", ((1, 64, 2), (1, 64, 6), (2, 64, 0)), is_wild=True),
    },
    lines=(
        "v1 = xv1",
        "v2 = paddle.einsum('abc,ayb->', v1, x22)  # sums",
    ),
    outputs=("v2",),
    calls=(2,),
)
if __name__ == "__main__":
    replay(program)
