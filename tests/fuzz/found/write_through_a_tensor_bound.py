"""A write to a slice that starts at a tensor could not be carried to its base."""

from fuzz.program import Given, Program
from fuzz.search import replay

program = Program(
    seed=5622,
    engine="native",
    mode="infer",
    given={
        "x0": Given("int32", ((3, 4, 12, 7),) * 3),
        "x1": Given("int64", ((),) * 3, below=4),
        "x15": Given("int32", ((1,),) * 3),
    },
    lines=(
        "v0 = x0[..., x1 :]  # sums",
        "v0[1:, :] += x15.clone()",
    ),
    outputs=("v0",),
    calls=(0,),
)
if __name__ == "__main__":
    replay(program)
