"""A tensor that was filled in place left the tape."""

from fuzz.program import Given, Program
from fuzz.search import replay

program = Program(
    seed=5202,
    engine="native",
    mode="backward",
    given={
        "x15": Given("bool", ((),) * 3),
        "xv5": Given("float32", ((3, 4, 9, 7), (3, 4, 17, 3), (3, 4, 4, 3))),
    },
    lines=(
        "v5 = xv5",
        "if x15:",
        "    n18 = 0",
        "else:",
        "    v5 = v5.clone()",
        "    v5.zero_()",
    ),
    outputs=("v5",),
    calls=(0,),
)
if __name__ == "__main__":
    replay(program)
