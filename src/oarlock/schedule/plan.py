"""Liveness analysis: which results reach memory, and after which step each storage is dead."""

from __future__ import annotations

from dataclasses import dataclass, field

from oarlock.schedule.fusion import Group
from oarlock.schedule.kernel import Launch, describe
from oarlock.schedule.steps import Action, OrderedBlock
from oarlock.schedule.views import Buffer


@dataclass
class Step:
    work: Launch | Action
    last_uses: list[Buffer]
    blocks: list[Plan] = field(default_factory=list)


@dataclass
class Plan:
    schedule: OrderedBlock
    steps: list[Step]
    made: set[Buffer]  # By its own steps.
    used: dict[Buffer, None]  # In a fixed order, so that equal graphs give equal code.

    @property
    def outer(self) -> list[Buffer]:
        local = self.made.union(self.schedule.params)
        return [storage for storage in self.used if storage not in local]


def plan(schedule: OrderedBlock) -> Plan:
    live = dict.fromkeys(view.storage for view in schedule.results)
    made: set[Buffer] = set()
    steps = []
    for item in reversed(schedule.steps):
        if isinstance(item, Group):
            made.update(operation.write.storage for operation in item.operations)
            launch = describe(item, live)
            if launch is None:
                continue
            step, uses = Step(launch, []), [view.storage for view in launch.places]
        else:
            made.update(item.outputs)
            step = Step(item, [], [plan(block) for block in item.blocks])
            uses = [view.storage for view in item.inputs] + item.outputs
            uses += [storage for block in step.blocks for storage in block.outer]
        step.last_uses = [storage for storage in dict.fromkeys(uses) if storage not in live]
        live.update(dict.fromkeys(uses))
        steps.append(step)
    return Plan(schedule, steps[::-1], made, live)
