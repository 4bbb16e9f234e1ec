"""One kernel of a compiled program: its workload, its config, and where that came from."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from tuner.backends.ir.sizes.lengths import Lengths
from tuner.backends.ir.sizes.symbols import Dim
from tuner.backends.runtime.device import Array
from tuner.backends.runtime.memory import HOST
from tuner.backends.runtime.plan import Plan, Shape, Slot
from tuner.backends.runtime.runner import Given, Runner
from tuner.backends.targets import Target, backend_for
from tuner.database.choosing.lookup import Choice
from tuner.templates.operators.affine import dense_strides
from tuner.templates.operators.indexed import Gather
from tuner.templates.operators.views import Reshape
from tuner.templates.operators.workload import Workload
from tuner.templates.registry import schedule_for
from tuner.templates.scheduling.algorithm import Packing
from tuner.templates.scheduling.cost_features import estimated_seconds, rough_seconds
from tuner.templates.scheduling.space import ALGORITHM, Config, Space
from tuner.templates.variants import Variants, Wish

_LEAST_CROP_BYTES = 64 << 10
"""In bytes. Copying a smaller crop takes less time than binding a kernel for its strides."""


class Kernel:
    def __init__(
        self,
        workload: Workload,
        target: Target,
        choice: Choice,
        wishes: Sequence[Wish] = (),
        lazy: bool = False,
        group_limit: int = 1 << 30,
    ) -> None:
        """`wishes` are for a workload with open lengths, and `choice` is where the first one's config came from.

        A `lazy` kernel builds each variant when a call first needs it.
        """
        self.workload = workload
        self.origin, _, self.seconds, *_ = self._choice = choice
        self.backend = backend_for(target)
        self._target, self._lazy, self.wishes = target, lazy, wishes or [Wish(Lengths(), choice.config)]
        device, self.group_limit = self.backend.device, group_limit
        if device.groups and group_limit < device.groups.items:
            device = replace(device, groups=replace(device.groups, items=group_limit))
        self._variants = Variants(workload, device, self.wishes, wrong=choice.wrong)
        self._strided: dict[tuple[tuple[int, Shape], ...], Runner | None] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        # Another machine could prefer another algorithm, and the program's weights are packed for this one.
        first, *others = self.wishes
        wishes = [first._replace(config=first.config or {ALGORITHM: self.plan.algorithm}), *others]
        return Kernel, (self.workload, self._target, self._choice, wishes, self._lazy, self.group_limit)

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
        own = [node.note for node in self.workload.nodes if node.note]
        if dims := self.workload.dims:
            points = (", ".join(f"{dim} = {wish.lengths[dim]}" for dim in dims) for wish in self.wishes)
            how = "is compiled for each shape" if self._variants.is_per_shape else "takes any size"
            own.append(f"it {how}; its config is for {', and another for '.join(points)}")
        return (*self._choice.notes, *dict.fromkeys(own))

    @cached_property
    def estimated_seconds(self) -> float:
        workload, device = self.workload.at(self.wishes[0].lengths), self.backend.device
        if not self._choice.is_tunable:
            return rough_seconds(workload, 0, device)
        schedule = schedule_for(workload, device)
        return estimated_seconds(schedule, schedule.space.fit(self.config))

    @cached_property
    def space(self) -> Space[Any]:
        return self._variants.schedule().space

    @property
    def config(self) -> Config:
        return dict(self._variants.config)

    @cached_property
    def plan(self) -> Plan:
        return self._variants.lazy_plan() if self._lazy else self._variants.plan()

    @property
    def packings(self) -> Mapping[int, Packing]:
        """How the algorithm packs constant weights, by the position of the input."""
        return self._variants.packings

    @property
    def source(self) -> str:
        """The generated code: LLVM IR or OpenCL C."""
        return self.backend.source(self.plan)

    def on_crops(self, inputs: Sequence[Array], offered: Mapping[int, Array], given: Given) -> list[Array] | None:
        """Runs with the inputs that are crops read in place. Returns None, and runs nothing, if none can be.

        The inputs have the right shapes and dtypes, in any layout. Each stride between rows is one more open length.
        """
        slots, strides, pitches = self.plan.inputs, {}, dict[Dim, int]()
        for position, (array, slot) in enumerate(zip(inputs, slots, strict=True)):
            if self._in_place(array, slot):
                rows = _axes_of_rows(array)
                own = {_pitch(position, axis): array.strides[axis] // array.itemsize for axis in range(rows)}
                strides[position], pitches = (*own, *dense_strides(slot.shape)[rows:]), pitches | own
        if not strides:
            return None
        if (key := tuple(strides.items())) not in self._strided:
            self._strided[key] = self._for_strides(strides)
        if not (runner := self._strided[key]):
            return None
        lengths = Lengths(given)
        arrays = [
            memory_of(array).view(slot.dtype) if position in strides else HOST.fitted(array, slot.at(lengths))
            for position, (array, slot) in enumerate(zip(inputs, slots, strict=True))
        ]
        return runner(arrays, offered, given=(*given, *pitches.items()))

    def _in_place(self, array: Array, slot: Slot) -> bool:
        if not self.backend.shares_host_memory or not is_crop(array) or array.dtype != slot.dtype:
            return False
        # An open program compiles nothing in a call. Reshape and Gather need contiguous inputs.
        may_compile = self._lazy or not self.workload.dims
        return may_compile and not any(isinstance(node.op, Reshape | Gather) for node in self.workload.nodes)

    def _for_strides(self, strides: Mapping[int, Shape]) -> Runner | None:
        """A runner with the same config for these strides, or None if the algorithm does not support them."""
        lengths = Lengths(self.wishes[0].lengths)
        for position, own in strides.items():
            for stride, dense in zip(own, dense_strides(self.workload.inputs[position].shape), strict=True):
                lengths[stride] = lengths[dense] + 16 * (stride != dense)
        wish = Wish(lengths, self.wishes[0].config)
        variants = Variants(self.workload, self.backend.device, [wish], strides, self._choice.wrong)
        is_usable = not variants.is_per_shape and variants.packings == self.packings
        return Runner(self.backend, variants.lazy_plan()) if is_usable else None


@cache
def _pitch(position: int, axis: int) -> Dim:
    return Dim(f"stride {axis} of input {position}")


def _axes_of_rows(array: Array) -> int:
    """The number of leading axes after which the array is contiguous."""
    row = array.itemsize
    for axis in reversed(range(array.ndim)):
        if array.shape[axis] > 1 and array.strides[axis] != row:
            return axis + 1
        row *= array.shape[axis]
    return 0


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
    row = math.prod(array.shape[_axes_of_rows(array) :]) * array.itemsize
    return row >= 64 and math.gcd(*array.strides) % array.itemsize == 0
