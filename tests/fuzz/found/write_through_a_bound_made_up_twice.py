"""A view that was taken again for a write got another made-up size than the one that was written."""

from fuzz.program import Given, Program
from fuzz.search import replay

program = Program(
    seed=27598,
    engine="frozen",
    mode="infer",
    given={
        "x0": Given("float64", ((7, 4), (97, 4), (5, 4))),
        "x3": Given("int64", ((),) * 3, below=4),
        "x8": Given("bool", ((4, 7), (1, 97), (3, 5))),
        "xv1": Given("float64", ((7, 4), (97, 4), (5, 4))),
    },
    lines=(
        "v1 = xv1",
        "v2 = x0[..., x3 :]  # sums",
        "if v1.flatten()[0] <= v1.flatten()[-1]:",
        "    v2.zero_()",
        "v3 = v2.transpose([1, 0])",
        "v3[x8] = 1",
    ),
    outputs=("v3",),
    calls=(0,),
)
if __name__ == "__main__":
    replay(program)
