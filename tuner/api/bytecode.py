"""What a function's code reads from each of its variables, found in its bytecode.

A use that is not recognised counts as a read of the whole value, so another Python version only costs precision.
"""

import dis
from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache
from types import CellType, CodeType
from typing import Literal, NamedTuple

_GLOBALS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_CELLS = ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")


class Step(NamedTuple):
    """One link of an access chain: `.key`, or `[key]` with a constant key."""

    is_attribute: bool
    key: Hashable

    def __str__(self) -> str:
        return f".{self.key}" if self.is_attribute else f"[{self.key!r}]"


class Read(NamedTuple):
    scope: Literal["global", "local", "import"]  # a closure's variables count as local
    name: str  # of the variable, or of the module with its leading dots
    steps: tuple[Step, ...] = ()
    is_stored_to: bool = False  # the code only assigns to an attribute or an item of the value


@lru_cache(maxsize=1024)
def reads_of(code: CodeType) -> tuple[Read, ...]:
    """What the code reads, including what its nested functions and comprehensions read."""
    inner = (read for each in code.co_consts if isinstance(each, CodeType) for read in reads_of(each))
    listed = [each for each in dis.get_instructions(code) if each.opname not in ("EXTENDED_ARG", "NOP")]
    return tuple(dict.fromkeys([*_reads(listed), *inner]))


def _reads(listed: Sequence[dis.Instruction]) -> Iterator[Read]:
    for position, each in enumerate(listed):
        if each.opname == "IMPORT_NAME":
            module = "." * listed[position - 2].argval + each.argval
            yield Read("import", module)
            dot = "." * bool(each.argval)
            yield from (Read("import", f"{module}{dot}{name}") for name in listed[position - 1].argval or ())
        elif each.opname in _GLOBALS or each.opname in _CELLS or "LOAD_FAST" in each.opname:
            *others, name = each.argval if isinstance(each.argval, tuple) else [each.argval]
            yield from (Read("local", other) for other in others)
            steps, end = _steps(listed, position + 1)
            after = listed[end : end + 4]
            if steps or not _is_counter_update(name, after):
                yield Read("global" if each.opname in _GLOBALS else "local", name, steps, _is_stored_to(after))


def _steps(listed: Sequence[dis.Instruction], position: int) -> tuple[tuple[Step, ...], int]:
    """The attribute and item accesses that start at `position`, and the position after them."""
    steps = []
    while position < len(listed):
        each = listed[position]
        if each.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            steps.append(Step(True, each.argval))
            position += 1
        elif each.opname in _CONSTANTS and type(each.argval) in (int, str) and _is_subscript(listed[position + 1]):
            steps.append(Step(False, each.argval))
            position += 2
        else:
            break
    return tuple(steps), position


def _is_subscript(each: dis.Instruction) -> bool:
    return each.opname == "BINARY_SUBSCR" or (each.opname, each.argrepr) == ("BINARY_OP", "[]")


def _is_counter_update(name: str, after: Sequence[dis.Instruction]) -> bool:
    """Whether the read is `name += 1` or the like, whose result only goes back into the variable."""
    return (
        len(after) > 2
        and after[0].opname in _CONSTANTS
        and after[1].opname == "BINARY_OP"
        and after[2].opname in ("STORE_GLOBAL", "STORE_DEREF")
        and after[2].argval == name
    )


def _is_stored_to(after: Sequence[dis.Instruction]) -> bool:
    """Whether the next instructions are `value.name = ...`, `value[key] = ...`, or an augmented form such as `+=`."""
    match [(each.opname, each.arg) for each in after]:
        case [("STORE_ATTR", _), *_] | [("COPY", 1), ("LOAD_ATTR", _), *_]:
            return True
        case [(key, _), ("STORE_SUBSCR", _), *_] | [(key, _), ("COPY", 2), ("COPY", 2), *_]:
            return key in (*_CONSTANTS, *_CELLS, "LOAD_GLOBAL", "LOAD_FAST", "LOAD_FAST_BORROW")
    return False


def contents_of(cell: CellType, default: object) -> object:
    """The value of a closure's variable, or `default` if it has not been assigned yet."""
    try:
        return cell.cell_contents
    except ValueError:
        return default
