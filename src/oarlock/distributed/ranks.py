"""The communication between the ranks of a job. All of it can be traced."""

import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Literal

import paddle
import paddle.distributed as dist
from paddle import Tensor

BUCKET_BYTES = 25 * 2**20

HEARTBEAT_SECONDS = 10.0
"""The heartbeat's period. Gloo gives up on a rank after 30 s, which Paddle cannot change."""


class RankFailed(RuntimeError):
    """Another rank's failure. Its argument has a flag per rank, which a trace need not read."""

    def __str__(self) -> str:
        return f"rank {int(self.args[0].argmax())} raised an error in this step, which is given up"


class Ranks:
    """The process group. A step passes a barrier, computes, and sums a report before gradients.

    Its `stage` is "absent", "present" and "reported" in turn, and "sharing" while a sharded update
    has reached only some of the parameters.
    """

    def __init__(self) -> None:
        if dist.get_world_size() > 1 and not dist.is_initialized():
            if paddle.get_device() == "cpu":
                os.environ.setdefault("PADDLE_DISTRI_BACKEND", "gloo")
            dist.init_parallel_env()
        self.rank: int = dist.get_rank()
        self.count: int = dist.get_world_size()
        self.stage: Literal["absent", "present", "reported", "sharing"] = "reported"

    def total(self, x: Tensor) -> Tensor:
        """The sum over the ranks, in the place of `x`."""
        if self.count > 1:
            dist.all_reduce(x)
        return x

    def barrier(self) -> None:
        """A barrier, which waits for as long as any rank is compiling."""
        while self.count > 1 and self.total(paddle.zeros([1])):
            pass
        self.stage = "present"

    @contextmanager
    def sending_heartbeats(self) -> Iterator[None]:
        """Sends heartbeats to the ranks at the barrier, so that they do not time out."""
        is_done = threading.Event()

        def beat() -> None:
            with suppress(RuntimeError):  # A lost rank shows at the next collective too.
                while not is_done.wait(HEARTBEAT_SECONDS):
                    self.total(paddle.ones([1]))

        thread = threading.Thread(target=beat, daemon=True)
        thread.start()
        try:
            yield
        finally:
            is_done.set()
            thread.join()

    def sum_reports(self, report: Tensor, has_failed: bool = False) -> Tensor:
        """The sum of the ranks' reports. It raises on the others if one of them has failed."""
        failures = [float(has_failed and rank == self.rank) for rank in range(self.count)]
        totals = self.total(paddle.concat([paddle.to_tensor(failures, "float64"), report]))
        self.stage = "reported"
        if self.count > 1 and not has_failed and totals[: self.count].sum() > 0:
            raise RankFailed(totals[: self.count])
        return totals[self.count :]

    def announce_failure(self, blank_report: Tensor) -> None:
        with suppress(RuntimeError):  # This rank's own error says more.
            if self.stage == "absent":
                self.barrier()
            if self.stage == "present":
                self.sum_reports(blank_report, has_failed=True)

    def totals(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if self.count == 1:
            return list(tensors)
        return _in_buckets(tensors, lambda parts: self.total(_joined(parts)))

    def share(self, tensors: Sequence[Tensor], source: int) -> None:
        """Gives the tensors of every rank the elements that those of `source` have."""

        def broadcast(parts: list[Tensor]) -> Tensor:
            size = sum(math.prod(x.shape) for x in parts)
            bucket = _joined(parts) if self.rank == source else paddle.empty([size], parts[0].dtype)
            dist.broadcast(bucket, source)
            return bucket

        with paddle.no_grad():
            shared = _in_buckets(tensors, broadcast)
            if self.rank != source:
                for tensor, elements in zip(tensors, shared, strict=True):
                    tensor.copy_(elements, True)

    def gather(self, item: Any) -> list[Any]:
        """What each rank gives, by rank."""
        if self.count == 1:
            return [item]
        items: list[Any] = []
        dist.all_gather_object(items, item)
        return items


def bytes_of(tensor: Tensor) -> int:
    return math.prod(tensor.shape) * tensor.element_size()


def buckets_of(tensors: Sequence[Tensor]) -> list[list[int]]:
    """The tensors' positions, in buckets of one dtype. Only shapes and dtypes decide them."""
    buckets: list[list[int]] = []
    newest: dict[Any, tuple[list[int], int]] = {}
    for position, tensor in enumerate(tensors):
        if size := bytes_of(tensor):
            bucket, used = newest.get(tensor.dtype, ([], BUCKET_BYTES))
            if used + size > BUCKET_BYTES:
                bucket, used = [], 0
                buckets.append(bucket)
            bucket.append(position)
            newest[tensor.dtype] = bucket, used + size
    return buckets


def _joined(parts: list[Tensor]) -> Tensor:
    return paddle.concat([x.flatten() for x in parts])


def _in_buckets(tensors: Sequence[Tensor], send: Callable[[list[Tensor]], Tensor]) -> list[Tensor]:
    """Communicates by buckets. `send` turns each into one vector, which is cut up again."""
    results = list(tensors)
    for bucket in buckets_of(tensors):
        flat, start = send([tensors[i] for i in bucket]), 0
        for i in bucket:
            end = start + math.prod(tensors[i].shape)
            results[i] = flat[start:end].reshape(tensors[i].shape)
            start = end
    return results
