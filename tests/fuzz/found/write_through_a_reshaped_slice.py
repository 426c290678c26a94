"""A write through a reshape failed once a size from data had been made up twice."""

from fuzz.program import Given, Program
from fuzz.search import replay

program = Program(
    seed=2001922,
    engine="native",
    mode="infer",
    given={
        "x2": Given("int64", ((),) * 3, below=4),
        "x8": Given("float32", ((1, 4, 24), (1, 97, 5), (1, 5, 65))),
        "x10": Given("bool", ((),) * 3),
        "xv0": Given("float32", ((4, 24), (97, 5), (5, 65))),
    },
    lines=(
        "v0 = xv0",
        "v1 = v0.clone()",
        "v1 = v1[..., x2 :]  # sums",
        "v2 = v1.unsqueeze(0)",
        "if x10:",
        "    v2.multiply_(x8.clone())",
    ),
    outputs=("v2",),
    calls=(0,),
)
if __name__ == "__main__":
    replay(program)
