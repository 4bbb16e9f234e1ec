"""Where a user's code is while it is traced, and what its bytecode does there."""

import dis
import functools
import linecache
import os
import sys
from pathlib import Path
from types import CodeType, FrameType
from typing import NamedTuple

import numpy as np

_NOT_USERS = (f"{Path(__file__).parents[2]}{os.sep}", f"{Path(np.__file__).parent}{os.sep}")


class CallSite(NamedTuple):
    """One instruction of a function. Compiled code has no frames, so its calls seem to be its caller's."""

    code: CodeType
    offset: int

    @classmethod
    def of(cls, frame: FrameType) -> "CallSite":
        return cls(frame.f_code, frame.f_lasti)

    @classmethod
    def of_user(cls) -> "CallSite":
        """The innermost one that is neither ours nor NumPy's."""
        frame = sys._getframe()
        while frame.f_back and frame.f_code.co_filename.startswith(_NOT_USERS):
            frame = frame.f_back
        return cls.of(frame)

    def __str__(self) -> str:
        return f"{self.code.co_filename}, line {self._span.lineno}"

    @property
    def _span(self) -> dis.Positions:
        return _span(next(each for each in reversed(_instructions(self.code)) if each.offset <= self.offset))

    @property
    def source(self) -> str:
        """The first line of its expression, or "" if there is no file to read."""
        line, last, start, stop = self._span
        text = linecache.getline(self.code.co_filename, line or 0).encode()  # the columns count bytes
        return text[start : stop if line == last else None].decode(errors="replace").strip()

    def calls(self, attribute: str) -> bool:
        """Whether its expression starts by loading this attribute, as `np.zeros(n)` does."""
        return (self._span.lineno, self._span.col_offset) in _starts(self.code, attribute)

    def local_store(self) -> "CallSite | None":
        """The next instruction, if it stores this one's result to a local name."""
        after = next(each for each in _instructions(self.code) if each.offset > self.offset)
        return CallSite(self.code, after.offset) if after.opname.startswith("STORE_FAST") else None


@functools.lru_cache(maxsize=64)
def _instructions(code: CodeType) -> tuple[dis.Instruction, ...]:
    return tuple(dis.get_instructions(code))


@functools.lru_cache(maxsize=64)
def _starts(code: CodeType, attribute: str) -> set[tuple[int | None, int | None]]:
    return {(_span(each).lineno, _span(each).col_offset) for each in _instructions(code) if each.argval == attribute}


def _span(instruction: dis.Instruction) -> dis.Positions:
    return instruction.positions or dis.Positions()
