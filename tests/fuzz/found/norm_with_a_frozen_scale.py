"""The bias was trained, which eager does only together with the scale."""

from fuzz.program import Given, Program
from fuzz.search import replay

program = Program(
    seed=15981,
    engine="native",
    mode="step",
    given={
        "x0": Given("float64", ((3, 32, 9, 3), (3, 32, 9, 33), (3, 32, 9, 17))),
        "x10": Given("float64", ((32,),) * 3),
        "w1": Given("float64", ((1,),) * 3),
        "w9": Given("float64", ((32,),) * 3),
    },
    lines=(
        "v0 = x0 * w1",
        "v2 = F.instance_norm(v0, weight=x10.abs() + 1, bias=w9, eps=0.5)  # rough",
    ),
    outputs=("v2",),
    optimizer="paddle.optimizer.Momentum(0.125, 0.5, use_nesterov=True, parameters=weights, weight_decay=0.25, grad_clip=paddle.nn.ClipGradByGlobalNorm(1))",
    calls=(0,),
)
if __name__ == "__main__":
    replay(program)
