"""A result is on the tape on a path where only a leaf within the call is behind it."""

from fuzz.program import Given, Program
from fuzz.search import replay

program = Program(
    seed=143050,
    engine="native",
    mode="backward",
    given={
        "x22": Given("bool", ((),) * 3),
        "x26": Given("float32", ((),) * 3),
        "xv1": Given("float32", ((31,),) * 3),
    },
    lines=(
        "v1 = xv1",
        "v2 = v1.detach().clone()",
        "v2.stop_gradient = False",
        "if x22:",
        "    v2 = v2.clone()",
        "    v2.add_(x26.clone())",
        "v2 = F.softmax(v2, 0)  # rounds",
    ),
    outputs=("v2",),
    calls=(1,),
)
if __name__ == "__main__":
    replay(program)
