"""Loads x86-64 object code on Linux, so that a saved program runs without LLVM, which takes 50 MiB of memory."""

import ctypes
import mmap
import struct
from collections.abc import Mapping
from typing import NamedTuple

from tuner.errors import DeviceError

_SYMBOLS, _RELOCATIONS, _NO_BITS = 2, 4, 8  # kinds of section
_WRITTEN, _ALLOCATED = 1, 2  # a section's flags
_ABSOLUTE, _RELATIVE, _CALL, _RELATIVE_64 = 1, 2, 4, 24  # kinds of relocation
_THROUGH_TABLE = (9, 41, 42)
_JUMP = bytes.fromhex("ff2502000000cccc")
"""A stub's first half, which jumps to the address in its second."""

_process = ctypes.CDLL(None, use_errno=True)
_mprotect = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(("mprotect", _process))


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int

    def content(self, code: bytes) -> bytes:
        return code[self.offset : self.offset + self.size]


class Pages:
    """Memory for code, which is unmapped when this object is garbage-collected."""

    def __init__(self, nbytes: int) -> None:
        self.memory = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))

    def make_executable(self, nbytes: int) -> None:
        """The first so many bytes can then no longer be written."""
        if _mprotect(self.address, nbytes, mmap.PROT_READ | mmap.PROT_EXEC):
            raise DeviceError("this system does not let the process run generated code; allow executable memory for it")


def load(code: bytes, imports: Mapping[str, int]) -> tuple[Pages, dict[str, int]]:
    """The object in one mapping, and the address of each symbol. It calls other libraries through stubs."""
    (table,), (count,) = struct.unpack_from("<Q", code, 0x28), struct.unpack_from("<H", code, 0x3C)
    sections = [_Section(*struct.unpack_from("<IIQQQQIIQQ", code, table + 64 * n)) for n in range(count)]
    listed = next(each for each in sections if each.kind == _SYMBOLS)
    names, entries = sections[listed.link].content(code), list(struct.iter_unpack("<I2xHQ8x", listed.content(code)))

    # A stub for each symbol comes first, then code and constants, then the pages that are written.
    starts, end, ends = dict[int, int](), 16 * len(entries), []
    for flags in (_ALLOCATED, _ALLOCATED | _WRITTEN):
        for number, section in enumerate(sections):
            if section.flags & (_ALLOCATED | _WRITTEN) == flags:
                starts[number] = end + -end % max(section.alignment, 1)
                end = starts[number] + section.size
        ends.append(end := end + -end % mmap.PAGESIZE)
    pages, symbols, addresses = Pages(end), {}, []
    for number, start in starts.items():
        if sections[number].kind != _NO_BITS:
            pages.memory[start : start + sections[number].size] = sections[number].content(code)
    for number, (first, home, value) in enumerate(entries):
        name = names[first : names.index(0, first)].decode()
        if home in starts:
            value = symbols[name] = pages.address + starts[home] + value
        elif name and not home and name != "_GLOBAL_OFFSET_TABLE_":
            value = imports.get(name) or ctypes.cast(_process[name], ctypes.c_void_p).value
        addresses.append(value)
        struct.pack_into("<8sQ", pages.memory, 16 * number, _JUMP, value)

    for section in (each for each in sections if each.kind == _RELOCATIONS and each.info in starts):
        for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", section.content(code)):
            place, stub, target = starts[section.info] + offset, pages.address + 16 * symbol, addresses[symbol]
            if kind in _THROUGH_TABLE or (kind == _CALL and not entries[symbol][1]):
                target = stub + len(_JUMP) * (kind != _CALL)
            elif kind not in (_ABSOLUTE, _RELATIVE, _CALL, _RELATIVE_64):
                raise ValueError(f"its code has a relocation of kind {kind}")
            origin = 0 if kind == _ABSOLUTE else pages.address + place
            struct.pack_into(
                "<q" if kind in (_ABSOLUTE, _RELATIVE_64) else "<i", pages.memory, place, target + addend - origin
            )
    pages.make_executable(ends[0])
    return pages, symbols
