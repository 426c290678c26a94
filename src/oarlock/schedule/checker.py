"""The plan checker: a step uses only live buffers, and a kernel stays within them."""

from collections.abc import Iterator

from oarlock.graph import sizes
from oarlock.ops import primitives as p
from oarlock.schedule.kernel import STORE, Launch
from oarlock.schedule.plan import Plan
from oarlock.schedule.printer import format_plan
from oarlock.schedule.views import Buffer, View

_WRITES = (STORE, p.scatter)


def check_plan(plan: Plan) -> None:
    """Raises AssertionError, with the plan as text, if the scheduler has made a mistake."""
    if problem := next(_problems(plan, set()), None):
        raise AssertionError(f"{problem}:\n{format_plan(plan)}")


def _problems(plan: Plan, outer: set[Buffer]) -> Iterator[str]:
    written, dead = outer.union(plan.schedule.params), set[Buffer]()

    def is_live(view: View) -> bool:
        storage = view.storage
        is_set = storage in written or not storage.is_owned or 0 in storage.shape
        return is_set and storage not in dead

    for number, step in enumerate(plan.steps):
        if isinstance(work := step.work, Launch):
            places = (i for x in work.kernel.instructions if x.op in _WRITES for i in x.places)
            written.update(work.places[i].storage for i in places)
            # A sort is laid over its whole row, though it may write less.
            walks = any(isinstance(x.op, p.Sequential) for x in work.kernel.instructions)
            if not walks and any(map(_overruns, work.places)):
                yield f"step {number} reaches beyond a buffer"
        if not all(map(is_live, work.places if isinstance(work, Launch) else work.inputs)):
            yield f"step {number} uses a buffer before it is written, or after its last use"
        for inner in step.blocks:
            yield from (f"in step {number}, {x}" for x in _problems(inner, written - dead))
        written.update(() if isinstance(work, Launch) else work.outputs)
        dead.update(step.last_uses)
    if not all(map(is_live, plan.schedule.results)):
        yield "a result is not live"


def _overruns(view: View) -> bool:
    """Whether it surely has an element outside its buffer. An input's extent is not known here."""
    size = sizes.product(view.storage.shape)
    if not view.storage.is_owned or sizes.symbols_in([size, view.shape, view.strides, view.offset]):
        return False
    reaches = [sizes.hint((n - 1) * step) for n, step in zip(view.shape, view.strides, strict=True)]
    first, last = (sizes.hint(view.offset) + sum(end(x, 0) for x in reaches) for end in (min, max))
    # A gather from an empty table fails on its index, before it reads.
    return size != 0 and not view.is_empty and not 0 <= first <= last < sizes.hint(size)
