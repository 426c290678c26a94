"""PaddleScience's Solver on Laplace's equation, with `to_static=True`, and its export."""

import numpy as np
import paddle
import ppsci
from checks import deploys_alike, trains_alike, weights

solvers = []


def train(to_static):
    model = ppsci.arch.MLP(("x", "y"), ("u",), 2, 16)
    square, equation = ppsci.geometry.Rectangle((0, 0), (1, 1)), ppsci.equation.Laplace(dim=2)
    loader = {"dataset": "IterableNamedArrayDataset", "iters_per_epoch": 2, "batch_size": 16}
    loss, edge = ppsci.loss.MSELoss("mean"), {"u": lambda out: np.cos(out["x"]) * np.cosh(out["y"])}
    value = {"u": lambda out: out["u"]}
    constraints = [
        ppsci.constraint.InteriorConstraint(
            equation.equations, {"laplace": 0}, square, dict(loader), loss, name="EQ"
        ),
        ppsci.constraint.BoundaryConstraint(value, edge, square, dict(loader), loss, name="BC"),
    ]
    samples = {"dataset": "IterableNamedArrayDataset", "total_size": 16}
    validator = ppsci.validate.GeometryValidator(
        value, edge, square, samples, loss, metric={"MSE": ppsci.metric.MSE()}, name="error"
    )
    before = weights(model)
    solver = ppsci.solver.Solver(
        model,
        {constraint.name: constraint for constraint in constraints},
        optimizer=ppsci.optimizer.SGD(0.01)(model),
        epochs=2,
        iters_per_epoch=2,
        equation={"laplace": equation},
        validator={"error": validator},
        to_static=to_static,
    )
    solver.train()
    solvers.append((solver, solver.eval()[0]))
    return before, weights(model)


trains_alike("Laplace", train, 1e-4)
(_, eager_error), (solver, error) = solvers
np.testing.assert_allclose(error, eager_error, 1e-4)

points = {name: np.random.rand(5, 1).astype("float32") for name in "xy"}
expected = solver.predict(points)
solver.export([{x: paddle.static.InputSpec([None, 1], name=x) for x in points}], "exported/model")
deploys_alike("Laplace", "exported/model", points, expected)
