"""Paddle's backward kernel of `instance_norm` fails if the input wants no gradient."""

from fuzz.program import Given, Program
from fuzz.search import replay

program = Program(
    seed=171567,
    engine="native",
    mode="backward",
    given={
        "x0": Given("float64", ((3, 3, 9),) * 3),
        "w7": Given("float64", ((2,),) * 3),
        "w8": Given("float64", ((2,),) * 3),
    },
    lines=(
        "v0 = paddle.grad(total([x0]), x0, retain_graph=True, create_graph=True)[0]  # rough",
        "v4 = v0.diagonal(-1, 0, 1)",
        "v7 = F.instance_norm(v4, weight=w8.abs() + 1, bias=w7, eps=0.5)  # rough",
    ),
    outputs=("v7",),
    calls=(0,),
)
if __name__ == "__main__":
    replay(program)
