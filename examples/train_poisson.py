"""Trains a physics-informed network, eagerly and compiled, with one unchanged training loop.

It solves u'' = -pi^2 sin(pi x) with u(-1) = u(1) = 0, whose solution is sin(pi x). The loss holds
a second derivative, so training takes a third.
"""

import math

import paddle
from paddle import nn
from side_by_side import compare

POINTS, STEPS = 256, 600


class Poisson(nn.Layer):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)
        )

    def forward(self, x):
        x = x.detach()
        x.stop_gradient = False
        u = self.net(x) * (1 - x * x)  # The factor makes it meet the boundary conditions.
        (slope,) = paddle.grad(u, x, create_graph=True)
        (curvature,) = paddle.grad(slope, x, create_graph=True)
        exact = paddle.sin(math.pi * x)
        error = (u - exact).abs().max().detach()
        return (curvature + math.pi**2 * exact).square().mean(), error


def train(wrap):
    """`wrap` is `oarlock.to_static` for the compiled run, and does nothing for the eager one."""
    paddle.seed(0)
    model, x = wrap(Poisson()), paddle.uniform([POINTS, 1], min=-1, max=1)
    optimizer = paddle.optimizer.Adam(0.002, parameters=model.parameters())
    while True:
        loss, error = model(x)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        yield loss, error


if __name__ == "__main__":
    compare(train, STEPS, "largest error")
