"""Size expressions as a manifest holds them."""

from collections.abc import Sequence

from tuner.backends.ir.sizes.symbols import Atom, Dim, Size, polynomial
from tuner.compiled import manifest


class SizeWriter:
    def __init__(self) -> None:
        self.atoms: list[manifest.Dim | manifest.Function] = []
        self._positions: dict[Atom, int] = {}

    def __call__(self, size: Size) -> manifest.Size:
        if isinstance(size, int):
            return size
        return [[coefficient, *map(self._position, monomial)] for monomial, coefficient in size.terms.items()]

    def _position(self, atom: Atom) -> int:
        if atom not in self._positions:
            if isinstance(atom, Dim):
                self.atoms.append(manifest.Dim(atom.name, atom.min, atom.max, list(atom.typicals)))
            else:
                assert atom.kind != "dim"
                self.atoms.append(manifest.Function(atom.kind, list(map(self, atom.operands))))
            self._positions[atom] = len(self.atoms) - 1
        return self._positions[atom]


class SizeReader:
    def __init__(self, atoms: Sequence[manifest.Dim | manifest.Function]) -> None:
        self._atoms: list[Atom] = []
        self._known: dict[str, Size] = {}  # equal sizes become one object, which is quick to look up
        for each in atoms:
            if isinstance(each, manifest.Dim):
                self._atoms.append(Dim(each.name, each.min, each.max, each.typical))
            else:
                self._atoms.append(Atom(each.kind, tuple(map(self, each.operands))))

    def __call__(self, size: manifest.Size) -> Size:
        if isinstance(size, int):
            return size
        if (text := str(size)) not in self._known:
            self._known[text] = polynomial({tuple(self._atoms[n] for n in factors): n for n, *factors in size})
        return self._known[text]

    def dim(self, size: manifest.Size) -> Dim:
        if not isinstance(dim := self(size), Dim):
            raise ValueError(f"{dim} is no dimension")
        return dim
