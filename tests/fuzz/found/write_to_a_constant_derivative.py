"""A derivative that depends on no input came out as a leaf, which refused a write."""

from fuzz.program import Given, Program
from fuzz.search import replay

program = Program(
    seed=113875,
    engine="native",
    mode="backward",
    given={
        "x0": Given("float32", ((3, 64, 2),) * 3),
        "x7": Given("int64", ((),) * 3, below=4),
        "x22": Given("bool", ((6, 64, 2), (12, 64, 2), (6, 64, 2))),
    },
    lines=(
        "v0 = paddle.grad(total([x0]), x0, retain_graph=True, create_graph=True)[0]  # rough",
        "v3 = v0",
        "rows = [v3]",
        "for _ in range(x7):",
        "    rows.append(v3)",
        "v3 = paddle.concat(rows)",
        "v6 = v3.clone()",
        "v6[x22] = 1",
    ),
    outputs=("v6",),
    calls=(0,),
)
is_whole = False
if __name__ == "__main__":
    replay(program)
