"""Finds the memory that a loader, such as `safetensors` or `torch.load(mmap=True)`, has mapped from a file."""

import os
from contextlib import suppress
from pathlib import Path


def loaded_ranges() -> list[range]:
    """The addresses of the private mappings of closed files. Only Linux tells.

    Python's `mmap`, and so NumPy's, keeps its file open, and its owner may still write through it.
    """
    try:
        lines, descriptors = Path("/proc/self/maps").read_bytes().splitlines(), list(Path("/proc/self/fd").iterdir())
    except OSError:
        return []
    opened, ranges = set[int](), []
    for descriptor in descriptors:
        with suppress(OSError):
            opened.add(os.stat(descriptor).st_ino)
    for span, access, _, _, inode, *_ in map(bytes.split, lines):
        if access.endswith(b"p") and int(inode) and int(inode) not in opened:
            ranges.append(range(*(int(end, 16) for end in span.split(b"-"))))
    return ranges
