"""An empty constant is reshaped to a shape with a free size."""

from fuzz.program import Given, Program
from fuzz.search import replay

program = Program(
    seed=212610,
    engine="loaded",
    mode="infer",
    given={
        "xv2": Given("float32", ((2, 17, 1, 2), (3, 17, 1, 2), (3, 17, 1, 2))),
    },
    lines=(
        "v2 = xv2",
        "with paddle.enable_grad():",
        "    v7 = v2.detach()",
        "    v7.stop_gradient = False",
        "    energy = v7[..., :, ::2, :-1, -2:]",
        "    v7 = paddle.grad(total([energy]), v7)[0]  # rough",
    ),
    outputs=("v7",),
    calls=(0,),
)
if __name__ == "__main__":
    replay(program)
