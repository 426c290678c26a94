"""A plan as text: its steps in order, each kernel's instructions, and where buffers die."""

from collections.abc import Callable, Iterable, Iterator

from oarlock.schedule.kernel import DimArg, Launch
from oarlock.schedule.plan import Plan
from oarlock.schedule.views import Buffer


def format_plan(plan: Plan) -> str:
    names: dict[Buffer, str] = {}

    def name(storage: Buffer) -> str:
        return names.setdefault(storage, f"{storage.kind.name.lower()}{len(names)}")

    def listed(storages: Iterable[Buffer]) -> str:
        return ", ".join(map(name, storages))

    def lines(block: Plan, indent: str) -> Iterator[str]:
        yield f"{indent}block({listed(block.schedule.params)}):"
        for step in block.steps:
            if isinstance(work := step.work, Launch):
                yield from (f"{indent}  {line}" for line in _launch_lines(work, name))
            else:
                op = work.node.op.name if work.node else "private_copy"
                call = f"{op}({listed(view.storage for view in work.inputs)})"
                yield f"{indent}  {listed(work.outputs) or '_'} = {call}"
            for inner in step.blocks:
                yield from lines(inner, indent + "    ")
            if step.last_uses:
                yield f"{indent}  last use of {listed(step.last_uses)}"
        yield f"{indent}  yield {listed(view.storage for view in block.schedule.results)}"

    return "\n".join(lines(plan, ""))


def _launch_lines(launch: Launch, name: Callable[[Buffer], str]) -> Iterator[str]:
    kernel = launch.kernel

    def shown(dim: int | DimArg) -> str:
        return str(dim if isinstance(dim, int) else launch.parameters[dim.position])

    def place(number: int) -> str:
        view, strides = launch.places[number], kernel.places[number].strides
        return f"{name(view.storage)}[{view.offset} by {', '.join(map(shown, strides))}]"

    axes = zip(kernel.roles, kernel.shape, strict=True)
    yield f"kernel({', '.join(f'{role.name.lower()} {shown(size)}' for role, size in axes)}):"
    for number, inst in enumerate(kernel.instructions):
        terms = [*(f"%{i}" for i in inst.operands), *map(place, inst.places)]
        terms += [*map(shown, inst.extents), *(f"{key}={value}" for key, value in inst.attrs)]
        op = inst.op if isinstance(inst.op, str) else inst.op.name
        yield f"  %{number}: {inst.dtype.value} = {op}({', '.join(terms)})"
