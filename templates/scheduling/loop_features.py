"""A few numbers that summarise a loop nest, so that the cost model can generalise across shapes."""

from typing import NamedTuple


class LoopFeatures(NamedTuple):
    """Computed from the knobs without building the kernel, so that thousands of configs can be ranked."""

    operations: float  # estimated total instruction count
    vector_bytes: float  # bytes stored per iteration of the innermost loop
    inner_iterations: float
    tasks: float  # CPU tasks, or work-groups
    group: int = 1  # work-items per work-group
    working_bytes: float = 0  # a task's working set
    temporary_bytes: float = 0  # bytes stored between passes and read back
    sums: int = 1  # independent vector accumulators
