"""One kernel of a compiled program: its workload, its config, and where that came from."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from tuner.backends.runtime.device import Array
from tuner.backends.runtime.memory import HOST
from tuner.backends.runtime.plan import Plan, Slot
from tuner.backends.runtime.runner import Runner
from tuner.backends.targets import Target, backend_for
from tuner.database.choosing.lookup import Choice
from tuner.templates.operators.indexed import Gather
from tuner.templates.operators.views import Reshape
from tuner.templates.operators.workload import Shape, Workload
from tuner.templates.registry import schedule_for
from tuner.templates.scheduling.algorithm import Packing
from tuner.templates.scheduling.schedule import Schedule
from tuner.templates.scheduling.space import ALGORITHM, Config, Space

_LEAST_CROP_BYTES = 64 << 10
"""In bytes. Copying a smaller crop takes less time than planning a kernel for its strides."""
_MOST_VARIANTS = 8

_Strides = tuple[tuple[int, Shape], ...]


class Kernel:
    def __init__(
        self,
        workload: Workload,
        target: Target,
        choice: Choice,
        general: bool = False,
        steady: bool = False,
        algorithm: str = "",
        plan: Plan | None = None,
    ) -> None:
        """`algorithm` applies if the choice has no config. Given a `plan`, the kernel runs only that plan."""
        self.workload = workload
        self.origin, self._config, self.seconds, *_ = self._choice = choice
        self.backend = backend_for(target)
        self._target, self._general, self._steady, self._plan = target, general, steady, plan
        self._algorithm = plan.algorithm if plan else algorithm
        self._strided: dict[_Strides, Runner] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        # Another machine could prefer another algorithm, and the program's weights are packed for this one.
        return Kernel, (self.workload, self._target, self._choice, self._general, self._steady, self.plan.algorithm)

    def __repr__(self) -> str:
        return f"<Kernel {self.workload}: {self.origin}>"

    @property
    def name(self) -> str:
        return self.workload.name

    @property
    def description(self) -> str:
        return str(self.workload)

    @property
    def notes(self) -> tuple[str, ...]:
        return (*self._choice.notes, *dict.fromkeys(node.note for node in self.workload.nodes if node.note))

    @cached_property
    def estimated_seconds(self) -> float:
        """An estimate from the loop nest, at a typical core's speed. It is good only for ranking kernels."""
        operations = self._schedule().configured(self.config).loop_features().operations
        return round(1e-6 + (operations / 4e9 + self.workload.nbytes / 4e10) / self.backend.device.threads, 9)

    @cached_property
    def space(self) -> Space[Any]:
        return self._schedule().space

    @property
    def config(self) -> Config:
        return self.space.fit({ALGORITHM: self._algorithm}) if self._config is None else dict(self._config)

    @cached_property
    def plan(self) -> Plan:
        return self._plan or self._schedule().plan(self.config if self._algorithm else self._config)

    @cached_property
    def packings(self) -> Mapping[int, Packing]:
        """How the algorithm packs constant weights, by the position of the input."""
        if self.workload.constant_weights is None:
            return {}
        return self._schedule().algorithms[self.plan.algorithm].packings

    @property
    def source(self) -> str:
        """The generated code: LLVM IR or OpenCL C."""
        return self.backend.source(self.plan)

    def on_crops(self, inputs: Sequence[Array], offered: Mapping[int, Array]) -> list[Array] | None:
        """Runs with the inputs that are crops read in place. Returns None, and runs nothing, if none can be.

        The inputs have the right shapes and dtypes, in any layout.
        """
        slots = self.plan.inputs
        strides = {
            position: tuple(stride // array.itemsize for stride in array.strides)
            for position, (array, slot) in enumerate(zip(inputs, slots, strict=True))
            if self._in_place(array, slot)
        }
        if not strides or not (runner := self._for_strides(tuple(strides.items()))):
            return None
        arrays = [
            memory_of(array).view(slot.dtype) if position in strides else HOST.fitted(array, slot)
            for position, (array, slot) in enumerate(zip(inputs, slots, strict=True))
        ]
        return runner(arrays, offered)

    def _schedule(self) -> Schedule:
        return schedule_for(self.workload, self.backend.device, self._general, steady=self._steady)

    def _in_place(self, array: Array, slot: Slot) -> bool:
        if self._plan or not self.backend.shares_host_memory or not is_crop(array) or array.dtype != slot.dtype:
            return False
        # Reshape and Gather need contiguous inputs.
        return not any(isinstance(node.op, Reshape | Gather) for node in self.workload.nodes)

    def _for_strides(self, strides: _Strides) -> Runner | None:
        """A runner for these strides: a general kernel with the same config, so another pitch needs no new code.

        Returns None if the algorithm does not support such strides.
        """
        runner = self._strided.get(strides)
        if runner is None:
            schedule = schedule_for(self.workload, self.backend.device, general=True, strides=dict(strides))
            if self.plan.algorithm not in schedule.algorithms:
                return None
            config = schedule.space.fit({ALGORITHM: self.plan.algorithm, **(self._config or {})})
            runner = Runner(self.backend, schedule.plan(config))
            self._strided = {**(self._strided if len(self._strided) < _MOST_VARIANTS else {}), strides: runner}
        return runner


def memory_of(crop: Array) -> Array:
    """A flat view of the memory from a crop's first element to its last."""
    span = sum((n - 1) * stride for n, stride in zip(crop.shape, crop.strides, strict=True)) // crop.itemsize + 1
    return np.lib.stride_tricks.as_strided(crop, (span,), (crop.itemsize,))


def is_crop(array: Array) -> bool:
    """Whether an array is long contiguous rows with gaps between them."""
    if array.flags.c_contiguous or array.nbytes < _LEAST_CROP_BYTES:
        return False
    if not array.flags.aligned or min(array.strides) < 0:
        return False
    row = array.itemsize
    for n, stride in zip(reversed(array.shape), reversed(array.strides), strict=True):
        if n > 1 and stride != row:
            break
        row *= n
    return row >= 64 and math.gcd(*array.strides) % array.itemsize == 0
