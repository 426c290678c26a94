"""A broadcast of a size from a branch fell back to eager once both sizes were 1."""

from fuzz.program import Given, Program
from fuzz.search import replay

program = Program(
    seed=10324,
    engine="frozen",
    mode="infer",
    given={
        "x78": Given("bool", ((),) * 3),
        "x132": Given("float64", ((4, 1), (4, 32), (4, 1))),
        "xv3": Given("float64", ((4, 36), (4, 32), (4, 388))),
    },
    lines=(
        "v3 = xv3",
        "v4 = v3.clone()",
        "if x78:",
        "    v4 = v4[:, :1]",
        "v5 = v4 * x132 + v4  # sums",
    ),
    outputs=("v5",),
    calls=(0,),
)
if __name__ == "__main__":
    replay(program)
