"""Object code in this process."""

from collections.abc import Iterable, Mapping
from typing import Any
from weakref import WeakValueDictionary

from tuner.backends.cpu import elf
from tuner.backends.cpu.host import host_cpu


class Library:
    """It is unloaded when this object is garbage-collected."""

    def __init__(self, code: bytes, exports: Iterable[str], imports: Mapping[str, int] | None = None) -> None:
        self.code = code
        self._symbols: Any
        if "linux" in host_cpu().triple and not host_cpu().is_arm:
            self._pages, self._symbols = elf.load(code, imports or {})
        else:
            from tuner.backends.cpu.jit import link

            self._symbols = link(code, exports, imports or {})

    def __getitem__(self, name: str) -> int:
        return int(self._symbols[name])


_kernels: WeakValueDictionary[bytes, Library] = WeakValueDictionary()


def load_kernel(code: bytes) -> Library:
    """Equal code is loaded once: each library takes up to two of the 65,530 mappings that Linux allows a process."""
    library = _kernels.get(code)
    if library is None:
        library = _kernels[code] = Library(code, ["kernel"])
    return library
