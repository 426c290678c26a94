"""`Resize` takes row 1 / (2 / 14) for 6.99, where eager has 7."""

from fuzz.program import Given, Program
from fuzz.search import replay

program = Program(
    seed=174567,
    engine="onnx",
    mode="infer",
    given={
        "xv0": Given("float32", ((3, 5, 14, 12),) * 3),
    },
    lines=(
        "v0 = xv0",
        "v1 = F.interpolate(v0, [2, 5], mode='nearest', data_format='NCHW')  # coarse",
    ),
    outputs=("v1",),
    calls=(0,),
)
if __name__ == "__main__":
    replay(program)
