"""A loop nest in a few numbers, from which the cost model learns what holds for every shape."""

from typing import NamedTuple


class LoopFeatures(NamedTuple):
    """Worked out from the knobs without building the kernel, so that thousands of configs can be ranked."""

    operations: float  # roughly, instructions in all
    vector_bytes: float  # that the innermost loop stores in one turn
    inner_turns: float
    tasks: float  # or work-groups
    group: int = 1  # work-items in one
    working_bytes: float = 0  # that a task keeps, and comes back to
    temporary_bytes: float = 0  # that are stored between passes, and read back
    sums: int = 1  # vectors that are being worked on at once
