"""The values of size expressions in one call."""

from collections.abc import Iterable

from tuner.backends.ir.sizes.symbols import FUNCTIONS, Atom, Dim, Size, dims_of


class Lengths(dict[Size, int]):
    """It starts with the length of each `Dim`. Indexing it with any size evaluates that size, once."""

    def __missing__(self, size: Size) -> int:
        if isinstance(size, int):
            value = size
        elif isinstance(size, Dim):
            raise KeyError(size)
        elif isinstance(size, Atom):
            value = FUNCTIONS[size.kind](*map(self.__getitem__, size.operands))
        else:
            value = 0
            for monomial, term in size.terms.items():
                for atom in monomial:
                    term *= self[atom]
                value += term
        self[size] = value
        return value

    def of(self, sizes: Iterable[Size]) -> tuple[int, ...]:
        return tuple(map(self.__getitem__, sizes))


def estimate(size: Size) -> int:
    """The size at moderate lengths, for choices that only affect speed and must not depend on typical lengths."""
    if isinstance(size, int):
        return size
    return Lengths({dim: max(dim.min, int(min(64, dim.bounds[1]))) for dim in dims_of([size])})[size]
