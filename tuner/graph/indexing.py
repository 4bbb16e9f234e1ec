"""NumPy's basic indexing as a Slice operator."""

from numbers import Integral

from tuner.errors import ArgumentError, ArgumentTypeError
from tuner.templates.injective.views import Slice
from tuner.templates.workload import Shape


def slice_for(shape: Shape, key: object) -> Slice:
    parts = list(key) if isinstance(key, tuple) else [key]
    ellipses = [position for position, part in enumerate(parts) if part is Ellipsis]
    spare = len(shape) - sum(part is not None and part is not Ellipsis for part in parts)
    if spare < 0 or len(ellipses) > 1:
        raise ArgumentError(f"index {key!r} has too many parts for a tensor of {len(shape)} axes")
    gap = ellipses[0] if ellipses else len(parts)
    parts[gap : gap + 1] = [slice(None)] * spare

    starts: list[int] = []
    sources: list[tuple[int, int] | None] = []
    lengths = []
    for part in parts:
        axis = len(starts)
        if part is None:
            sources.append(None)
            lengths.append(1)
            continue
        if not isinstance(part, slice | Integral) or isinstance(part, bool):
            raise ArgumentTypeError(f"a traced tensor is indexed by integers, slices, ... and None, not {part!r}")
        try:
            chosen = range(shape[axis])[part if isinstance(part, slice) else int(part)]
        except (IndexError, TypeError, ValueError):
            raise ArgumentError(f"index {part!r} does not fit axis {axis}, of length {shape[axis]}") from None
        starts.append(chosen if isinstance(chosen, int) else max(chosen.start, 0))
        if isinstance(chosen, range):
            sources.append((axis, chosen.step))
            lengths.append(len(chosen))
    return Slice(tuple(sources), tuple(starts), tuple(lengths))
