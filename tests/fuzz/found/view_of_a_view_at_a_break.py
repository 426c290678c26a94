"""After a break, the gradient of a view went round the view that it was taken from."""

from fuzz.program import Given, Program
from fuzz.search import replay

program = Program(
    seed=213656,
    engine="native",
    mode="backward",
    given={
        "x0": Given("float32", ((9, 3), (9, 65), (9, 31))),
    },
    lines=(
        "v0 = x0.unsqueeze(0)",
        "v1 = v0[:]",
        "v2 = v1",
        "v2 = v2 - paddle.to_tensor(v0.numpy().copy() * 2)  # sums",
        "v3 = paddle.grad(total([v2]), v0, retain_graph=True, create_graph=False)[0]  # rough",
    ),
    outputs=("v3",),
    calls=(0,),
)
is_whole = False
if __name__ == "__main__":
    replay(program)
