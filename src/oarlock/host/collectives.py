"""The collectives of Paddle's gloo groups as kernels, and how each is made only once.

A graph that fails is run again eagerly, but the other ranks have already answered its collectives.
So a graph keeps what it received, and the second run is handed that in place of communicating.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

from paddle.base import core

from oarlock.graph import GraphFailure
from oarlock.host.kernels import PaddleOp
from oarlock.host.tensors import write_back

GlooGroup: Any = getattr(core, "ProcessGroupGloo", None)

WRITTEN: dict[str, int | None] = {
    **dict.fromkeys(["all_reduce", "reduce", "broadcast", "recv", "scatter", "scatter_tensor"], 0),
    **{"all_gather": 0, "all_gather_into_tensor": 0, "gather": 1, "send": None, "barrier": None},
}
"""The methods that gloo has, and the position of the tensor or the list that each one fills."""

METHODS: dict[str, Any] = {name: vars(core.ProcessGroup)[name].__func__ for name in WRITTEN}

prepare_reducer: Any = vars(core.EagerReducer)["prepare_for_backward"].__func__
"""How `DataParallel` says that the next backward pass is to average the gradients."""


class FinishedTask:
    """What a collective returns. On gloo it is over by then, whatever `sync_op` says."""

    def wait(self, timeout: Any = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def is_sync(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


@dataclass(frozen=True, repr=False)
class Collective(PaddleOp):
    method: str = ""


def collective(group: Any, method: str) -> Collective:
    return Collective(f"distributed.{method}", partial(_make, group, method), True, method)


def filled_by(method: str, args: Sequence[Any]) -> list[Any]:
    position = WRITTEN[method]
    filled = [] if position is None else args[position]
    return list(filled) if isinstance(filled, list | tuple) else [filled]


class Receipt(NamedTuple):
    """The recorded outcome of one collective, for the eager run after a failed graph."""

    group: Any
    method: str
    tensors: list[Any]
    error: Exception | None = None


class FailureWithReceipts(GraphFailure):
    """The failure of a graph that had made collectives by then."""

    def __init__(self, failure: GraphFailure, receipts: list[Receipt]) -> None:
        super().__init__(str(failure), error=failure.error)
        self.location, self.receipts = failure.location, receipts


class _Thread(threading.local):
    def __init__(self) -> None:
        self.kept: list[Receipt] | None = None  # By the graph that is running.
        self.owed: deque[Receipt] = deque()  # To the second run.


_thread = _Thread()


def _make(group: Any, method: str, /, *args: Any, **kwargs: Any) -> None:
    kept = [] if _thread.kept is None else _thread.kept
    try:
        getattr(group, method)(*args, **kwargs)
    except Exception as error:
        kept.append(Receipt(group, method, [], error))
        raise
    kept.append(Receipt(group, method, filled_by(method, args)))


def keeping_receipts(run: Callable[..., Any]) -> Callable[..., Any]:
    def run_and_keep(*inputs: Any) -> Any:
        kept: list[Receipt] = []
        outer, _thread.kept = _thread.kept, kept
        try:
            return run(*inputs)
        except GraphFailure as failure:
            if kept:
                raise FailureWithReceipts(failure, kept) from failure.__cause__
            raise
        finally:
            _thread.kept = outer

    return run_and_keep


def _diverged(receipt: Receipt) -> RuntimeError:
    return RuntimeError(
        f"a compiled graph failed after it had made `{receipt.method}`, and the eager run that"
        " took over did not make the same call, so the ranks are out of step"
    )


def _stand_in(method: str) -> Callable[..., Any]:
    def redeem_or_make(group: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not _thread.owed:
            return METHODS[method](group, *args, **kwargs)
        receipt = _thread.owed.popleft()
        if receipt.group is not group or receipt.method != method:
            raise _diverged(receipt)
        if receipt.error is not None:
            raise receipt.error
        targets = filled_by(method, args)
        if [x.shape for x in targets] != [x.shape for x in receipt.tensors]:
            raise _diverged(receipt)
        for target, contents in zip(targets, receipt.tensors, strict=True):
            write_back(target, contents)
        return FinishedTask()

    return redeem_or_make


STAND_INS = {method: _stand_in(method) for method in WRITTEN}


@cache
def _install_stand_ins() -> None:
    for method, stand_in in STAND_INS.items():
        setattr(GlooGroup, method, stand_in)


@contextmanager
def replaying_receipts(receipts: Sequence[Receipt]) -> Iterator[None]:
    """Replays the receipts: this thread's next collectives give these, and do not communicate."""
    if receipts:
        _install_stand_ins()
    owed = _thread.owed
    later = len(owed)  # Those of a graph around this one, which failed earlier.
    owed.extendleft(reversed(receipts))
    try:
        yield
        if len(owed) > later:
            raise _diverged(owed[0])
    finally:
        while len(owed) > later:
            owed.popleft()
