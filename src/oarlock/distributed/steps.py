"""The programs of a model. Each is an ordinary function, and does the same when it runs eagerly."""

from typing import Any

import paddle
from paddle import Tensor, nn

from oarlock.api.static_function import is_traced
from oarlock.distributed.ranks import Ranks, bytes_of
from oarlock.distributed.strategy import ParallelPlan
from oarlock.host import parallel


class ModelSteps:
    def __init__(
        self,
        layer: Any,
        loss: Any,
        optimizer: Any,
        metrics: list[Any],
        plan: ParallelPlan,
        ranks: Ranks,
    ) -> None:
        self.layer, self.loss, self.optimizer, self.metrics = layer, loss, optimizer, metrics
        self.plan, self.ranks = plan, ranks
        self.parameters = [] if optimizer is None else parallel.parameters_of(optimizer)
        self.owners = [ranks.rank] * len(self.parameters)
        if plan.shards:
            self.owners = _assign_shards(self.parameters, ranks.count)
        # As after `clear_grad()`, a parameter is updated from the first gradient that it gets.
        self.is_used = paddle.zeros([len(self.parameters)], "bool")
        self._expect([not x.stop_gradient for x in self.parameters])
        summed = [(i, self.parameters[i]) for i in self.updated if plan.calls_per_update > 1]
        self.sums = {i: paddle.zeros(x.shape, x.dtype) for i, x in summed}
        self.forget_gradients()

    def _expect(self, is_used: list[bool]) -> None:
        self.expected = paddle.to_tensor(is_used, "bool")
        self.updated = tuple([i for i, flag in enumerate(is_used) if flag])

    def forget_gradients(self) -> None:
        for total in self.sums.values():
            total.zero_()
        self.divisor = paddle.zeros([], "float64")
        self._clear_gradients()

    def predict(self, inputs: list[Tensor]) -> Any:
        return self.layer(*inputs)

    def evaluate(self, inputs: list[Tensor], labels: list[Tensor]) -> tuple[Tensor, Any]:
        self.ranks.barrier()
        loss, weight, scores = self._forward(inputs, labels)
        return self._report(loss, weight, self.blank_report()[2:])[0], scores

    def train(self, inputs: list[Tensor], labels: list[Tensor]) -> tuple[Tensor, Any]:
        self.ranks.barrier()
        loss, weight, scores = self._forward(inputs, labels)
        if scores is not None:
            (loss * weight.astype(loss.dtype)).backward()
        taken = [parallel.take_gradient(x) for x in self.parameters]
        grads = {i: x for i, (x, _) in enumerate(taken) if not self.parameters[i].stop_gradient}
        mean, divisor = self._report(loss, weight, paddle.stack([flag for _, flag in taken]))
        with paddle.no_grad():
            if self.plan.calls_per_update == 1:
                self._update(grads, divisor)
            else:
                self._accumulate(grads, divisor)
        return mean, scores

    def update(self) -> None:
        """Applies what several calls of `train` have accumulated."""
        self.ranks.barrier()
        self.ranks.stage = "reported"
        with paddle.no_grad():
            self._update(self.sums, self.divisor)
            self.forget_gradients()

    def _forward(self, inputs: list[Tensor], labels: list[Tensor]) -> tuple[Tensor, Tensor, Any]:
        """The loss, its weight among the ranks, and for each metric what to update it with."""
        if inputs[0].ndim and inputs[0].shape[0] == 0:
            return paddle.zeros([]), paddle.zeros([], "float64"), None
        outputs = as_list(self.layer(*inputs))
        first, *others = as_list(self.loss(*outputs, *labels))
        loss = sum(others, first)
        if any(size != 1 for size in loss.shape):
            raise ValueError(f"the loss must be one number, but has the shape {loss.shape}")
        with paddle.no_grad():
            outputs = [x.detach() if isinstance(x, Tensor) else x for x in outputs]
            scores = [as_list(metric.compute(*outputs, *labels)) for metric in self.metrics]
            return loss, self._weight(inputs, labels), scores

    def _weight(self, inputs: list[Tensor], labels: list[Tensor]) -> Tensor:
        """The weight of this rank's loss: what the loss has divided its terms by."""
        loss = self.loss
        if self._is_sum() or not inputs[0].ndim:
            return paddle.ones([], "float64")
        if type(loss) in (nn.CrossEntropyLoss, nn.NLLLoss) and labels[0].is_integer():
            ignored, weights = parallel.class_options(loss)
            label = labels[0].flatten()
            terms = (label != ignored).astype("float64")
            if weights is not None:
                classes = paddle.where(label != ignored, label, paddle.zeros_like(label))
                terms = terms * paddle.gather(weights, classes).astype("float64")
            return terms.sum()
        return paddle.full([], inputs[0].shape[0], "float64")

    def _is_sum(self) -> bool:
        return parallel.reduction_of(self.loss) == "sum"

    def _clear_gradients(self) -> None:
        for x in self.parameters:
            x.clear_gradient(False)

    def blank_report(self) -> Tensor:
        return paddle.zeros([2 + len(self.parameters)], "float64")

    def _report(self, loss: Tensor, weight: Tensor, flags: Tensor) -> tuple[Tensor, Tensor]:
        """The loss of the joint batch, and what the sum of the gradients is to be divided by."""
        parts = [loss.detach().astype("float64") * weight, weight, flags.astype("float64")]
        totals = self.ranks.sum_reports(paddle.concat([x.flatten() for x in parts]))
        self.is_used = self.is_used | (totals[2:] > 0)
        ones = paddle.ones([], "float64")
        divisor = ones if self._is_sum() else paddle.where(totals[1] > 0, totals[1], ones)
        return (totals[0] / divisor).astype(loss.dtype), divisor

    def _accumulate(self, grads: dict[int, Tensor], divisor: Tensor) -> None:
        averages = self.plan.averages_calls
        self.divisor = self.divisor + divisor if averages else paddle.ones([], "float64")
        for i, grad in grads.items():
            term = grad if averages else grad / divisor.astype(grad.dtype)
            if i in self.sums:
                self.sums[i].add_(term)
            else:
                self.sums[i] = term

    def _update(self, sums: dict[int, Tensor], divisor: Tensor) -> None:
        if (self.is_used != self.expected).any():
            if is_traced():  # The graph fails, and the step goes on eagerly.
                raise RuntimeError("other parameters have gradients than were expected")
            self._expect(self.is_used.tolist())
        parameters, ranks = self.parameters, self.ranks
        updated = [i for i in self.updated if i in sums and not parameters[i].stop_gradient]
        totals = zip(updated, ranks.totals([sums[i] for i in updated]), strict=True)
        grads = {i: total * (1 / divisor).astype(total.dtype) for i, total in totals}
        if not self.plan.shards:
            self._step(grads)
            return
        with parallel.clipped_beforehand(self.optimizer, grads) as grads:
            ranks.stage = "sharing"
            self._step({i: grads[i] for i in updated if self.owners[i] == ranks.rank})
        for rank in range(ranks.count):
            ranks.share([parameters[i] for i in updated if self.owners[i] == rank], rank)
        ranks.stage = "reported"

    def _step(self, grads: dict[int, Tensor]) -> None:
        for i, grad in grads.items():
            self.parameters[i].grad = grad
        self.optimizer.step()
        self._clear_gradients()


def as_list(items: Any) -> list[Any]:
    return list(items) if isinstance(items, list | tuple) else [items]


def _assign_shards(parameters: list[Tensor], rank_count: int) -> list[int]:
    """The owner of each: the largest go first, to the rank that has the least."""
    loads, owners = [0] * rank_count, [0] * len(parameters)
    for i, x in sorted(enumerate(parameters), key=lambda x: (x[1].stop_gradient, -bytes_of(x[1]))):
        owners[i] = loads.index(min(loads))
        loads[owners[i]] += bytes_of(x)
    return owners
