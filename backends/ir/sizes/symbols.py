"""A size is an integer, or a polynomial with integer coefficients in canonical form.

Its variables are atoms: `Dim`s, and the results of `//`, `min` and a few other functions. So `n - 3 + 3` is `n`, and
`(b * s * 384) // (b * s)` is 384.

In the compiler `==` tells whether two sizes are the same expression, and an expression is true. In a user's function
those would be guesses, so there they raise unless the ranges decide them, as `<` always does.
"""

from __future__ import annotations

import ctypes
import hashlib
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, lru_cache
from numbers import Integral, Real
from typing import Any, Literal, NoReturn, TypeAlias

from tuner.backends.ir.sizes.ufuncs import UfuncHook, size_ufunc
from tuner.backends.ir.sizes.user_code import calling_user, user_trace
from tuner.errors import ArgumentError, ArgumentTypeError, OpenLengthError

MAX_LENGTH = 1 << 40
Kind: TypeAlias = Literal["dim", "//", "min", "max", "==", "if", "broadcast", "floor", "floor32", "round"]
Monomial: TypeAlias = tuple["Atom", ...]


def _on_tensor(name: str) -> Callable[..., Any]:
    def method(self: Symbolic, *others: object) -> Any:
        return getattr(trace.tensor(self), name)(*others) if (trace := user_trace()) else NotImplemented

    return method


def _arithmetic(name: str, compute: Callable[[Size, Size], Any], swapped: bool = False) -> Callable[..., Any]:
    otherwise, divides = _on_tensor(f"__{'r' * swapped}{name}__"), name in ("floordiv", "mod", "divmod")

    def method(self: Symbolic, other: Any) -> Any:
        if not isinstance(other, int | Symbolic):
            if name == "mul" and isinstance(other, list | tuple):
                self.refuse(f"the value of {self}, by which a {type(other).__name__} is repeated,")
            if not isinstance(other, Integral):
                return otherwise(self, other)
            other = int(other)
        a, b = (other, self) if swapped else (self, other)
        if divides and isinstance(b, Symbolic) and (trace := calling_user()):
            trace.require(abs(b) - 1, lambda: f"{a} is divided by {b}, which is 0")
        return compute(a, b)

    return method


def _ordering(sign: str, margin: Callable[[Size, Size], Size]) -> Callable[..., Any]:
    def method(self: Symbolic, other: Any) -> Any:
        if not isinstance(other, Integral | Symbolic):
            return _on_tensor({"<": "__lt__", "<=": "__le__", ">": "__gt__", ">=": "__ge__"}[sign])(self, other)
        if (answer := decide(margin(self, other if isinstance(other, Symbolic) else int(other)))) is None:
            self.refuse(f"whether {self} {sign} {other}")
        return answer

    return method


def _add(a: Size, b: Size) -> Size:
    terms = dict(terms_of(a))
    for monomial, coefficient in terms_of(b).items():
        terms[monomial] = terms.get(monomial, 0) + coefficient
    return polynomial(terms)


def _multiply(a: Size, b: Size) -> Size:
    terms: dict[Monomial, int] = {}
    for left, x in terms_of(a).items():
        for right, y in terms_of(b).items():
            monomial = tuple(sorted(left + right, key=_order)) if left and right else left or right
            terms[monomial] = terms.get(monomial, 0) + x * y
    return polynomial(terms)


def _divide(a: Size, b: Size) -> Size:
    if not same(b, 0):
        return _quotient(a, b)
    if user_trace():
        raise ArgumentError(f"the length {a} is divided by 0")
    return 0


class Symbolic:
    """A size that is not an integer."""

    __array_ufunc__ = UfuncHook(size_ufunc)

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = terms

    @cached_property
    def key(self) -> int:
        """A digest of the canonical form, which is the same in every process."""
        return _digest(sorted(([atom.key for atom in monomial], n) for monomial, n in self.terms.items()))

    @cached_property
    def dims(self) -> frozenset[Dim]:
        return frozenset(dim for monomial in self.terms for atom in monomial for dim in atom.dims)

    @cached_property
    def bounds(self) -> tuple[float, float]:
        """A range that holds every value, by interval arithmetic."""
        ends = []
        for monomial, coefficient in self.terms.items():
            corners: list[float] = [coefficient]
            for atom in monomial:
                corners = [x and y and x * y for x in (min(corners), max(corners)) for y in atom.bounds]
            ends.append((min(corners), max(corners)))
        return sum(low for low, _ in ends), sum(high for _, high in ends)

    @cached_property
    def samples(self) -> tuple[int, ...]:
        """Its values at a few lengths. They refute most false claims at once."""
        products = (
            [math.prod(values) for values in zip([n] * _SAMPLES, *(atom.samples for atom in monomial), strict=True)]
            for monomial, n in self.terms.items()
        )
        return tuple(map(sum, zip(*products, strict=True)))

    def __hash__(self) -> int:
        # In a user's set or dict, a size would silently match no integer.
        if user_trace() and calling_user():
            self.refuse(f"the value of {self}")
        return self.key

    def __eq__(self, other: object) -> Any:
        if isinstance(other, Symbolic) and self.key == other.key:
            return True
        if user_trace() and hasattr(other, "ndim") and not isinstance(other, Integral):
            return _on_tensor("__eq__")(self, other)
        if user_trace() and isinstance(other, Real | Symbolic):
            gap = self - (other if isinstance(other, Symbolic) else math.floor(other))
            if decide(gap) is not False and decide(-gap) is not False:
                self.refuse(f"whether {self} == {other}")
        return False

    def __ne__(self, other: object) -> Any:
        equal = self == other
        return not equal if isinstance(equal, bool) else ~equal

    def __bool__(self) -> bool:
        return not self.__eq__(0)

    def __float__(self) -> NoReturn:
        self.refuse(f"the value of {self}")

    def __index__(self) -> NoReturn:
        self.refuse(f"the value of {self}")

    def refuse(self, what: str) -> NoReturn:
        raise OpenLengthError(
            f"{what} is not known while tracing, since it depends on an open axis or a count; compute with "
            "+ - * // %, ops.minimum, ops.maximum, ops.less and ops.where, narrow the Dim's range, or fix the length"
        )

    def __repr__(self) -> str:
        text = ""
        for monomial, n in sorted(self.terms.items(), key=lambda term: (term[1] < 0, -len(term[0]), _grade(term[0]))):
            is_alone = n == 1 and len(monomial) == 1
            factors = [f"({atom})" if atom.kind == "//" and not is_alone else str(atom) for atom in monomial]
            text += (" - " if n < 0 else " + ") + "*".join([str(abs(n))] * (abs(n) != 1 or not factors) + factors)
        return text[3:] if text[1] == "+" else f"-{text[3:]}"

    def __reduce__(self) -> tuple[Any, ...]:
        return polynomial, (dict(self.terms),)

    def __deepcopy__(self, memo: object) -> Symbolic:
        return self

    def __neg__(self) -> Size:
        return _multiply(self, -1)

    def __pos__(self) -> Size:
        return self

    def __abs__(self) -> Size:
        return greatest(self, -self)

    def __pow__(self, exponent: Any) -> Any:
        is_small = isinstance(exponent, int) and 0 <= exponent <= 8
        return math.prod([self] * exponent) if is_small else _on_tensor("__pow__")(self, exponent)

    __add__, __radd__ = _arithmetic("add", _add), _arithmetic("add", _add, True)
    __mul__, __rmul__ = _arithmetic("mul", _multiply), _arithmetic("mul", _multiply, True)
    __sub__, __rsub__ = (_arithmetic("sub", lambda a, b: _add(a, -b), swapped) for swapped in (False, True))
    __floordiv__, __rfloordiv__ = (_arithmetic("floordiv", _divide, swapped) for swapped in (False, True))
    __mod__, __rmod__ = (_arithmetic("mod", lambda a, b: a - a // b * b, swapped) for swapped in (False, True))
    __divmod__, __rdivmod__ = (_arithmetic("divmod", lambda a, b: (a // b, a % b), each) for each in (False, True))
    __truediv__, __rtruediv__, __rpow__ = map(_on_tensor, ("__truediv__", "__rtruediv__", "__rpow__"))
    __lt__, __le__ = _ordering("<", lambda a, b: b - a - 1), _ordering("<=", lambda a, b: b - a)
    __gt__, __ge__ = _ordering(">", lambda a, b: a - b - 1), _ordering(">=", lambda a, b: a - b)


Size: TypeAlias = int | Symbolic


class Atom(Symbolic):
    """A function of other sizes. Division by zero gives 0, and "==" gives 0 or 1.

    "broadcast" is the length that its operands broadcast to. "floor" and "round" take (size, numerator, denominator),
    and multiply in float64. "floor32" multiplies in float32.
    """

    def __init__(self, kind: Kind, operands: tuple[Size, ...]) -> None:
        self.kind, self.operands = kind, operands
        self.depth: int = 1 + max((a.depth for x in operands for each in terms_of(x) for a in each), default=-1)
        self.key = _digest([kind, *(x if isinstance(x, int) else [x.key] for x in operands)])

    @property
    def terms(self) -> Mapping[Monomial, int]:  # type: ignore[override]
        return {(self,): 1}

    @cached_property
    def dims(self) -> frozenset[Dim]:
        return frozenset(dims_of(self.operands))

    @cached_property
    def bounds(self) -> tuple[float, float]:
        lows, highs = zip(*map(bounds_of, self.operands), strict=True)
        match self.kind:
            case "min":
                return max(min(lows), 0 if all(map(is_nonnegative, self.operands)) else -math.inf), min(highs)
            case "max":
                return max(lows), max(highs)
            case "==":
                return 0, 1
            case "if":
                return min(lows[1:]), max(highs[1:])
            case "broadcast":
                return max(lows) if min(lows) > 0 else 0, max(highs)
        if not all(map(is_nonnegative, self.operands)):
            return -math.inf, math.inf
        if self.kind == "//":
            low = max(lows[0], 0) // highs[1] if lows[1] > 0 and highs[1] < math.inf else 0
            return low, highs[0] // max(lows[1], 1) if highs[0] < math.inf else math.inf
        return 0, math.inf

    @cached_property
    def samples(self) -> tuple[int, ...]:
        columns = ([x] * _SAMPLES if isinstance(x, int) else x.samples for x in self.operands)
        return tuple(map(FUNCTIONS[self.kind], *columns))

    def __repr__(self) -> str:
        if self.kind not in ("//", "=="):
            return f"{self.kind}({', '.join(map(str, self.operands))})"
        text = f" {self.kind} ".join(str(x) if isinstance(x, int | Dim) else f"({x})" for x in self.operands)
        return f"({text})" if self.kind == "==" else text

    def __reduce__(self) -> tuple[Any, ...]:
        return Atom, (self.kind, self.operands)


class Dim(Atom):
    """A length that is known only when the program is called. Equal names are equal lengths.

    A call with a length outside `min` to `max` is an error. `typical` is the length, or lengths, to tune for.

    >>> n = Dim("n", min=1, typical=(1, 128))
    >>> 2 * (n + 1) - n, n > 0
    (n + 2, True)
    """

    def __init__(
        self, name: str, min: int = 0, max: int | None = None, typical: int | Iterable[int] | None = None
    ) -> None:
        if not (isinstance(name, str) and name):
            raise ArgumentTypeError(f"a Dim's name is {name!r:.60}; pass a string such as 'batch'")
        try:
            low, high = operator.index(min), MAX_LENGTH if max is None else operator.index(max)
            listed = () if typical is None else typical if isinstance(typical, Iterable) else [typical]
            lengths = tuple(map(operator.index, listed))
        except TypeError:
            raise ArgumentTypeError(f"min, max and typical of the Dim {name!r} must be whole numbers") from None
        if not 0 <= low <= high <= MAX_LENGTH:
            raise ArgumentError(f"the Dim {name!r} has min={min} and max={max}; pass 0 <= min <= max <= 2^40")
        if outside := [n for n in lengths if not low <= n <= high]:
            raise ArgumentError(f"the Dim {name!r} has typical={outside[0]}; pass a length from {low} to {high}")
        self.name, self.min, self.max, self.typicals = name, low, None if max is None else high, lengths
        self.typical = lengths[0] if len(lengths) == 1 else lengths or None
        self.kind, self.operands, self.depth = "dim", (), 0
        self.key = _digest([name, low, self.max, lengths])
        self.bounds = low, math.inf if max is None else high

    @cached_property
    def dims(self) -> frozenset[Dim]:
        return frozenset([self])

    @cached_property
    def samples(self) -> tuple[int, ...]:
        spans = (1, 2, 4, 40, 5000, 1 << 20)
        return tuple(int(min(self.min + (self.key >> 20 * n) % span, self.bounds[1])) for n, span in enumerate(spans))

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return Dim, (self.name, self.min, self.max, self.typical)


_SAMPLES = 6
FUNCTIONS: dict[Kind, Callable[..., int]] = {
    "//": lambda a, b: b and a // b,
    "min": min,
    "max": max,
    "if": lambda condition, a, b: a if condition else b,
    "==": lambda a, b: int(a == b),
    "broadcast": lambda *lengths: min(lengths) and max(lengths),
    "floor": lambda n, above, below: math.floor(n * (above / below)),
    "floor32": lambda n, above, below: math.floor(ctypes.c_float(n * (above / below)).value),
    "round": lambda n, above, below: round(n * (above / below)),
}


def _digest(value: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=16).digest())


def _order(atom: Atom) -> tuple[int, str, int]:
    return atom.depth, getattr(atom, "name", ""), atom.key


def _grade(monomial: Monomial) -> tuple[int, list[tuple[int, str, int]]]:
    return len(monomial), list(map(_order, monomial))


def terms_of(size: Size) -> Mapping[Monomial, int]:
    return {(): size} if isinstance(size, int) else size.terms


def bounds_of(size: Size) -> tuple[float, float]:
    return (size, size) if isinstance(size, int) else size.bounds


def dims_of(sizes: Iterable[Size]) -> list[Dim]:
    """The `Dim`s in these sizes, in order of name."""
    return sorted({dim for size in sizes if isinstance(size, Symbolic) for dim in size.dims}, key=_order)


def polynomial(terms: Mapping[Monomial, int]) -> Size:
    terms = {monomial: n for monomial, n in terms.items() if n}
    if len(terms) > 1:
        return Symbolic(terms)
    monomial, n = next(iter(terms.items()), ((), 0))
    return n if not monomial else monomial[0] if n == len(monomial) == 1 else Symbolic(terms)


def same(a: Size, b: Size) -> bool:
    """Whether they are one expression."""
    return getattr(a, "key", [a]) == getattr(b, "key", [b])


def content(size: Size) -> int:
    """The greatest common divisor of the coefficients."""
    return math.gcd(*terms_of(size).values())


def exact_quotient(a: Size, b: Size) -> Size | None:
    """The polynomial that gives `a` when it is multiplied by `b`, if there is one."""
    if isinstance(b, int):
        return polynomial({m: n // b for m, n in terms_of(a).items()}) if b and content(a) % b == 0 else None
    leading, quotient = max(b.terms, key=_grade), 0
    while not same(a, 0):
        monomial = max(terms_of(a), key=_grade)
        rest = dict(enumerate(monomial))
        for atom in leading:
            if (found := next((n for n, each in rest.items() if each.key == atom.key), None)) is None:
                return None
            del rest[found]
        factor, spare = divmod(terms_of(a)[monomial], b.terms[leading])
        if spare:
            return None
        term = polynomial({tuple(rest.values()): factor})
        a, quotient = a - term * b, quotient + term
    return quotient


def applied(kind: Kind, *operands: Size) -> Size:
    """The function of these operands: an integer where their ranges fix it, else an `Atom`."""
    if all(isinstance(x, int) for x in operands):
        return FUNCTIONS[kind](*operands)
    low, high = (atom := Atom(kind, operands)).bounds
    return int(low) if low == high else atom


@lru_cache(maxsize=4096)
def _quotient(a: Size, b: Size) -> Size:
    if (quotient := exact_quotient(a, b)) is not None:
        return quotient
    if not isinstance(b, int):
        return applied("//", a, b)
    if b < 0:
        return -a // -b
    # Whole multiples of the divisor leave the atom, and common factors cancel.
    whole = polynomial({monomial: n // b for monomial, n in terms_of(a).items()})
    rest = {monomial: n % b for monomial, n in terms_of(a).items() if n % b}
    common = math.gcd(b, *(n for monomial, n in rest.items() if monomial))
    a, b = polynomial({monomial: n // common for monomial, n in rest.items()}), b // common
    inner = a - (constant := terms_of(a).get((), 0))
    if isinstance(inner, Atom) and inner.kind == "//" and isinstance(divisor := inner.operands[1], int):
        return whole + (inner.operands[0] + constant * divisor) // (divisor * b)
    return whole + (a if b == 1 else applied("//", a, b))


@lru_cache(maxsize=4096)
def _smaller(a: Size, b: Size) -> Size:
    if is_nonnegative(gap := a - b):
        return b
    if is_nonnegative(-gap):
        return a
    # What the two have in common leaves the atom.
    above = polynomial({monomial: n for monomial, n in terms_of(gap).items() if n > 0})
    parts = (exact_quotient(x, content(gap)) for x in (above, above - gap))
    return a - above + content(gap) * applied("min", *in_order(x for x in parts if x is not None))


def in_order(sizes: Iterable[Size]) -> list[Size]:
    return sorted(sizes, key=lambda x: (1, x) if isinstance(x, int) else (0, x.key))


def least(first: Size, *others: Size) -> Size:
    for other in others:
        first = min(first, other) if isinstance(first, int) and isinstance(other, int) else _smaller(first, other)
    return first


def greatest(first: Size, *others: Size) -> Size:
    for other in others:
        first = first + other - least(first, other)
    return first


def decide(size: Size) -> bool | None:
    """Whether `size >= 0` at every length, or at none. None if it may be either."""
    return True if is_nonnegative(size) else False if is_nonnegative(-size - 1) else None


def is_nonnegative(size: Size, effort: int = 10) -> bool:
    """Whether `size >= 0` can be proved. It replaces one atom after another by its worst case."""
    if isinstance(size, int):
        return size >= 0
    return size.bounds[0] >= 0 or (effort > 0 and min(size.samples) >= 0 and _proves(size, effort - 1))


@lru_cache(maxsize=4096)
def _proves(size: Symbolic, effort: int) -> bool:
    # A minimum that is added is split into its cases first, since both must hold.
    ranked = (((atom.depth, atom.kind == "min" and n > 0, atom.key), atom) for m, n in size.terms.items() for atom in m)
    atom = max(ranked, key=operator.itemgetter(0))[1]
    rest = polynomial({m: n for m, n in size.terms.items() if all(each.key != atom.key for each in m)})
    factor: Any = exact_quotient(size - rest, atom)
    rises = is_nonnegative(factor, effort)
    falls = not rises and is_nonnegative(-factor, effort)
    if atom.kind == "min":
        cases = (is_nonnegative(rest + factor * x, effort) for x in atom.operands)
        return any(cases) if falls else all(cases)
    if not (rises or falls):
        return False
    if atom.kind == "//" and isinstance(divisor := atom.operands[1], int):
        times_divisor = rest * divisor + factor * (atom.operands[0] - rises * (divisor - 1))
        if is_nonnegative(times_divisor + divisor - 1, effort):
            return True
    worst = atom.bounds[falls]
    return math.isfinite(worst) and is_nonnegative(rest + factor * int(worst), effort)
