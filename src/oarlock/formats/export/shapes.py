"""The reshapes and slices of a graph, in the terms that both formats use for them."""

from collections.abc import Sequence

from oarlock.graph import Node, Size, sizes
from oarlock.ops import primitives as p


def added_axes(shorter: Sequence[Size], longer: Sequence[Size]) -> list[int] | None:
    """The axes of size 1 that make one shape into the other, if nothing else differs."""
    rest, added = list(shorter), []
    for axis, size in enumerate(longer):
        if rest and size == rest[0]:
            del rest[0]
        elif size == 1:
            added.append(axis)
        else:
            return None
    return None if rest else added


def reshape_request(before: Sequence[Size], after: Sequence[Size]) -> list[Size]:
    """The new shape, with 0 for "as before" and -1 for "the rest" where that saves computing.

    There is no rest beside an empty axis. Paddle also takes 0 literally if the tensor is empty.
    """
    free = [axis for axis, size in enumerate(after) if not isinstance(size, int)]
    if 0 in after:
        return list(after)
    if len(free) == 1:
        return [-1 if axis in free else size for axis, size in enumerate(after)]
    copied = [axis for axis in free if axis < len(before) and before[axis] == after[axis]]
    is_filled = all(sizes.bounds(size)[0] >= 1 for size in before)
    if is_filled and len(free) - len(copied) <= 1:
        return [0 if axis in copied else -1 if axis in free else n for axis, n in enumerate(after)]
    return list(after)


def window(node: Node) -> tuple[list[int], list[Size], list[Size], list[int]]:
    """The axes, starts, ends and steps of a `slice` or an `update_slice`.

    A window that runs backwards is given forwards, and is to be flipped.
    """
    whole = node.inputs[0].shape
    part = (node.output if node.op is p.strided_slice else node.inputs[1]).shape
    axes, starts, ends, steps = [], [], [], []
    for axis, (start, step) in enumerate(
        zip(node.attrs["starts"], node.attrs["steps"], strict=True)
    ):
        if (start, step, part[axis]) != (0, 1, whole[axis]):
            first = start if step > 0 else sizes.maximum(start + (part[axis] - 1) * step, 0)
            axes.append(axis)
            starts.append(first)
            ends.append(first + part[axis] * abs(step))
            steps.append(abs(step))
    return axes, starts, ends, steps


def reversed_axes(node: Node) -> list[int]:
    return [axis for axis, step in enumerate(node.attrs["steps"]) if step < 0]
