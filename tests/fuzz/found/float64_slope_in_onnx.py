"""The slope went into a float32 attribute."""

from fuzz.program import Given, Program
from fuzz.search import replay

program = Program(
    seed=60601,
    engine="onnx",
    mode="infer",
    given={
        "xv2": Given("float64", ((3, 8, 1, 2),) * 3),
    },
    lines=(
        "v2 = xv2",
        "v3 = F.leaky_relu(v2)  # rounds",
    ),
    outputs=("v3",),
    calls=(0,),
)
if __name__ == "__main__":
    replay(program)
