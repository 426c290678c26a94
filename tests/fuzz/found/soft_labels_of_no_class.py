"""A cross entropy over no classes is zero."""

from fuzz.program import Given, Program
from fuzz.search import replay

program = Program(
    seed=921236,
    engine="loaded",
    mode="infer",
    given={
        "xv0": Given("float32", ((24, 0),) * 3),
        "xv1": Given("float32", ((24, 0),) * 3),
    },
    lines=(
        "v0 = xv0",
        "v1 = xv1",
        "v2 = F.cross_entropy(v1, F.softmax(v0.detach()), soft_label=True, reduction='none')  # rough",
    ),
    outputs=("v2",),
    calls=(0,),
)
if __name__ == "__main__":
    replay(program)
