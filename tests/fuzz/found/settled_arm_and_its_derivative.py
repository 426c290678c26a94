"""An arm that is always taken, and its copy in the derivative, bound one size in one block."""

from fuzz.program import Given, Program
from fuzz.search import replay

program = Program(
    seed=64051,
    engine="native",
    mode="backward",
    given={
        "x24": Given("int64", ((),) * 3, below=4),
        "xv5": Given("float32", ((1,),) * 3),
    },
    lines=(
        "v5 = xv5",
        "v6 = F.pad(v5, [2, 0], value=0)",
        "v7 = v6[..., 0]",
        "v8 = v7.clone()",
        "if v8.astype('float32').sum() > 2.13:",
        "    n16 = 0",
        "else:",
        "    for _ in range(x24):",
        "        v8.subtract_(v7.clone())",
    ),
    outputs=("v8",),
    calls=(0,),
)
if __name__ == "__main__":
    replay(program)
