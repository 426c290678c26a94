"""Eager makes a vector of a 0-d tensor that is divided with `//`, and the saved model did not."""

from fuzz.program import Given, Program
from fuzz.search import replay

program = Program(
    seed=8444,
    engine="loaded",
    mode="infer",
    given={
        "xv6": Given("int64", ((),) * 3),
    },
    lines=(
        "v6 = xv6",
        "v7 = v6 // 2",
    ),
    outputs=("v7",),
    calls=(0,),
)
if __name__ == "__main__":
    replay(program)
