"""The values of size expressions in one call."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any

from tuner.backends.ir.sizes.symbols import FUNCTIONS, Atom, Dim, Size, dims_of

_INLINE = {
    "//": "{1} and {0} // {1}",
    "min": "{0} if {0} < {1} else {1}",
    "==": "1 if {0} == {1} else 0",
    "if": "{1} if {0} else {2}",
}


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


class Evaluator:
    """Evaluates a list of sizes for one call after another, about twenty times as fast as `Lengths`."""

    def __init__(self, sizes: Iterable[Size] = ()) -> None:
        self._sizes = list(sizes)

    def place(self, size: Size) -> int:
        """Adds a size to the list, before the first evaluation, and returns its position."""
        self._sizes.append(size)
        return len(self._sizes) - 1

    def places(self, sizes: Iterable[Size]) -> slice:
        start = len(self._sizes)
        self._sizes += sizes
        return slice(start, len(self._sizes))

    def __call__(self, dims: Mapping[Size, int]) -> tuple[int, ...]:
        return self._function(dims)

    @cached_property
    def _function(self) -> Callable[[Mapping[Size, int]], tuple[int, ...]]:
        """Straight-line Python. Its text has only integers and names of our own, never a `Dim`'s name."""
        scope: dict[str, Any] = {f"function{n}": function for n, function in enumerate(FUNCTIONS.values())}
        names, lines = dict[Size, str](), list[str]()

        def name(size: Size) -> str:
            if isinstance(size, int):
                return f"({size:d})"
            if size not in names:
                if isinstance(size, Dim):
                    scope[dim := f"dim{len(scope)}"] = size
                    text = f"dims[{dim}]"
                elif isinstance(size, Atom):
                    call = f"function{list(FUNCTIONS).index(size.kind)}({', '.join(['{}'] * len(size.operands))})"
                    text = _INLINE.get(size.kind, call).format(*map(name, size.operands))
                else:
                    terms: Any = size.terms.items()
                    text = " + ".join("*".join(map(name, each if n == 1 and each else (n, *each))) for each, n in terms)
                names[size] = f"size{len(names)}"
                lines.append(f"    {names[size]} = {text}")
            return names[size]

        if all(isinstance(size, int) for size in self._sizes):
            known: Any = tuple(self._sizes)
            return lambda _: known
        results = "".join(f"{name(size)}, " for size in self._sizes)
        exec("\n".join(["def evaluate(dims):", *lines, f"    return {results}"]), scope)
        function: Callable[[Mapping[Size, int]], tuple[int, ...]] = scope["evaluate"]
        return function


def estimate(size: Size) -> int:
    """The size at moderate lengths, for choices that only affect speed and must not depend on typical lengths."""
    if isinstance(size, int):
        return size
    return Lengths({dim: max(dim.min, int(min(64, dim.bounds[1]))) for dim in dims_of([size])})[size]
