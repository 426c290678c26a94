"""A size from data was made up smaller than the indices, and probing wrote beyond a tensor."""

from fuzz.program import Given, Program
from fuzz.search import replay

program = Program(
    seed=3298,
    engine="native",
    mode="infer",
    given={
        "x0": Given("float32", ((3, 16, 2), (3, 4, 3), (3, 8, 1))),
        "x2": Given("int64", ((),) * 3, below=4),
        "x10": Given("float32", ((1, 9, 16, 2), (4, 9, 4, 3), (4, 9, 8, 1))),
        "x13": Given("int64", ((1, 9, 16, 2), (4, 9, 4, 3), (4, 9, 8, 1)), below=3),
    },
    lines=(
        "v0 = x0",
        "rows = [v0]",
        "for _ in range(x2):",
        "    rows.append(v0)",
        "v0 = paddle.stack(rows)",
        "v1 = paddle.put_along_axis(v0, x13, x10, 1, 'add', broadcast=False)  # sums",
    ),
    outputs=("v1",),
    calls=(1,),
)
if __name__ == "__main__":
    replay(program)
