"""Support routines that can stop a run: the guard on its tensors, and polling."""

from oarlock.graph import DType, Shape
from oarlock.llvm.builder import WORD, Function, Index, Int
from oarlock.rt import interface
from oarlock.rt.interface import DATA, KIND, NEXT_POLL, PLATFORM, SHAPE, STRIDES, Service, Status

_ANY = -(2**63)  # In a pattern, a size or a stride that the caller checks itself.
_POLL_NANOSECONDS = 50_000_000


def pattern_of(dtype: DType, shape: Shape, strides: Shape | None, is_number: bool) -> list[int]:
    """What a tensor must match: its kind, the count of its strides, its sizes and those strides."""
    words = [size if isinstance(size, int) else _ANY for size in (*shape, *(strides or ()))]
    return [interface.kind_of(dtype, len(shape), is_number), len(strides or ()), *words]


def check_tensors(f: Function, tensors: Int, count: Int, patterns: Int) -> None:
    """Returns 1 if a tensor does not match its pattern."""

    def compare(expected: Int, actual: Int) -> None:
        f.ret_if(expected.differs(_ANY) & expected.differs(actual), 1)

    def check(position: Index, state: list[Int]) -> list[Int]:
        tensor, (pattern,) = interface.tensor_at(tensors, position), state
        f.ret_if(tensor[KIND].differs(pattern[0]), 1)
        rank, listed, sizes = pattern[0] & 0xFF, pattern[1], pattern + 2 * WORD
        shape, has_strides = tensor + SHAPE * WORD, tensor[STRIDES].differs(0)
        strides, steps = has_strides.select(tensor[STRIDES], shape), sizes + rank * WORD

        def measure(done: Index, state: list[Int]) -> list[Int]:
            axis, (step, gaps) = rank - 1 - done, state
            compare(sizes[axis], size := shape[axis])
            return [step * size, (size.differs(1) & strides[axis].differs(step)).select(1, gaps)]

        total, gaps = f.for_carried(0, rank, 1, [f.integer(1), f.integer(0)], measure)
        with f.when(total.differs(0)):
            f.ret_if(tensor[DATA].equals(0), 1)
            f.ret_if(gaps.differs(0) & has_strides & listed.equals(0), 1)
        with f.when(listed.differs(0)):
            f.ret_if(~has_strides, 1)
            f.for_range(0, listed, 1, lambda axis: compare(steps[axis], strides[axis]))
        return [steps + listed * WORD]

    f.for_carried(0, count, 1, [patterns], check)


def poll(f: Function, context: Int) -> None:
    """Asks the client now and then whether to stop, and tells it that long work follows."""
    platform, due = context[PLATFORM], context[NEXT_POLL]
    now = platform[Service.CLOCK].call()
    with f.when(now >= due):
        context[NEXT_POLL] = now + _POLL_NANOSECONDS
        with f.when(due.differs(0)):
            f.ret_if(platform[Service.IS_INTERRUPTED].call(context).differs(0), Status.ABORTED)
    platform[Service.BEFORE_LONG_WORK].call(context)


ROUTINES = (check_tensors, poll)
