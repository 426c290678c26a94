"""A gradient that did not exist was read as if it had the sizes of one that does."""

from fuzz.program import Given, Program
from fuzz.search import replay

program = Program(
    seed=5239,
    engine="native",
    mode="backward",
    given={
        "x6": Given("int64", ((),) * 3, below=4),
        "x10": Given("float32", ((1, 6, 1), (1, 33, 1), (1, 65, 1))),
        "xv4": Given("float32", ((3, 6, 6), (3, 33, 6), (3, 65, 6))),
    },
    lines=(
        "v4 = xv4",
        "for _ in range(x6):",
        "    v4 = x10 - v4  # sums",
    ),
    outputs=("v4",),
    calls=(0,),
)
if __name__ == "__main__":
    replay(program)
