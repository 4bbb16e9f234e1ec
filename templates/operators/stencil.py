"""A depthwise convolution that is computed where it is read, so that it fuses into another anchor's loads."""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from tuner.backends.runtime.device import Array
from tuner.templates.operators.window import Windowed
from tuner.templates.operators.workload import Epilogue


@dataclass(frozen=True)
class Stencil(Windowed):
    """The weights are (taps, channels). Every kernel rounds each product and adds them in the order of the taps."""

    is_anchor = False
    epilogue = Epilogue.NONE

    def reference(self, *operands: Array) -> Array:
        x, weights = operands
        by_tap = weights.reshape(*self.kernel, -1, *[1] * len(self.kernel))
        return reduce(np.add, (seen * by_tap[tap] for tap, seen in self.seen(x, 0)))
