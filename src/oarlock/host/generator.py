"""Paddle's random generators: their states, and the masks that dropout draws on the CPU."""

from collections.abc import Callable
from typing import Any

import numpy as np
from paddle.base import core

from oarlock.graph import DType, GraphFailure
from oarlock.host import eager
from oarlock.host.eager import CPU_GENERATOR
from oarlock.host.memory import WORD, word_at

ENGINE_WORDS = 312
"""The state words of a `std::mt19937_64`. In GNU's library the next one's position follows."""

# In words: a `phi::Generator` has a vector of states, and each state points to its engine.
CURRENT_INDEX, STATES, STATE_WORDS, ENGINE = 0, 1, 5, 3
_SEED, _WRAPPED = 1, 2  # The second is where pybind11's object points to the C++ one.


def rewinding_on_failure(run: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a graph so that a failure undoes its draws, which the eager run then makes."""

    def run_or_rewind(*inputs: Any) -> Any:
        restore = eager.generator_restorer()
        try:
            return run(*inputs)
        except GraphFailure:
            restore()
            raise

    return run_or_rewind


def cpu_generator_address() -> int | None:
    """The `phi::Generator`'s address, or None if it is not laid out as the offsets above say."""
    address = word_at(id(CPU_GENERATOR) + _WRAPPED * WORD).value
    index = word_at(address + CURRENT_INDEX * WORD).value
    first, end = (word_at(address + (STATES + i) * WORD).value for i in range(2))
    state = first + index * STATE_WORDS * WORD
    if index != CPU_GENERATOR.get_state_index() or not state + STATE_WORDS * WORD <= end:
        return None
    if word_at(state + _SEED * WORD).value != CPU_GENERATOR.initial_seed():
        return None
    engine = word_at(state + ENGINE * WORD).value
    printed = bytes(CPU_GENERATOR.get_state().__getstate__()[3]).split()
    words = [word_at(engine + i * WORD).value for i in range(ENGINE_WORDS + 1)]
    return address if words == [*map(int, printed)] else None


def eager_mask(count: int, rate: float) -> Any:
    """The flags of the elements that Paddle's dropout keeps, as an array."""
    ones = eager.filled([count], 1, DType.FLOAT32)
    kept = core.eager.ops.dropout(ones, None, rate, False, "downgrade_in_infer", 0, False)
    return np.asarray(kept.numpy(), bool)
