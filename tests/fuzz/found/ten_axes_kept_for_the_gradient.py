"""The windows of a grouped convolution were handed to Paddle with ten axes."""

from fuzz.program import Given, Program
from fuzz.search import replay

program = Program(
    seed=65586,
    engine="native",
    mode="backward",
    given={
        "xv3": Given("float32", ((3, 3, 8, 6, 31), (3, 3, 8, 3, 31), (3, 3, 8, 1, 31))),
        "w44": Given("float32", ((3, 1, 4, 1, 1),) * 3),
    },
    lines=(
        "v3 = xv3",
        "v4 = F.conv3d(v3, w44, None, stride=[1, 1, 1], padding=[0, 0, 0], dilation=[1, 1, 1], groups=3, data_format='NCDHW')  # rounds",
        "v5 = v4.amax(axis=4, keepdim=False)  # sums",
    ),
    outputs=("v5",),
    calls=(0,),
)
if __name__ == "__main__":
    replay(program)
