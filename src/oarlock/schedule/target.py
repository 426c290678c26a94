"""The description of the machine that code is generated for."""

from dataclasses import dataclass

from oarlock.graph import DType

CACHE_LINE = 64


@dataclass(frozen=True)
class Thresholds:
    """The sizes and costs at which the generated code changes form."""

    work_a_part: int = 2**17  # For a thread. Less is over before it has reached another core.
    large_sum: int = 2**15  # The terms from which a sum is split into runs for threads.
    near_bytes: int = 16 * 1024  # What surely stays in the first-level cache.
    attention_block: int = 2**17  # Scores. With their softmax they about fill the second level.
    attention_rows: int = 96  # The fewest in a block, since each packs all keys and values again.
    # Of Winograd's transforms, in multiply-adds of a matrix product for each element:
    image_cost: int = 14
    weight_cost: int = 45
    fixed_weight_cost: int = 7  # Where the weights are transformed once for all calls.


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    cache_bytes: int = 512 * 1024  # Of the second level, which each core has to itself.
    is_guarded: bool = False  # Whether each buffer lies between guard pages.
    thresholds: Thresholds = Thresholds()

    def width(self, dtype: DType) -> int:
        """How many elements fill a register."""
        return self.vector_bytes // dtype.itemsize
