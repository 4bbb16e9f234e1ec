"""A saved program's file: a ZIP archive of a manifest, code and `.npy` constants."""

import io
import zipfile
from pathlib import Path
from typing import IO

import numpy as np

from tuner.backends.runtime.device import Array
from tuner.backends.runtime.output_pool import aligned_empty
from tuner.compiled.manifest import Members

_CHUNK_BYTES = 1 << 20


def zipped(members: Members) -> bytes:
    """The archive's bytes. Members have no date, so equal programs give equal files."""
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            if isinstance(content, bytes):
                archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
            else:
                with archive.open(zipfile.ZipInfo(name), "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, np.asarray(content, order="C"), (1, 0), allow_pickle=False)
    return file.getvalue()


def unzipped(path: Path) -> Members:
    """Reads every member to its end, which verifies its checksum."""
    members: Members = {}
    with zipfile.ZipFile(path) as archive:
        for info in archive.infolist():
            with archive.open(info) as member:
                members[info.filename] = _array(member, info) if info.filename.endswith(".npy") else member.read()
    return members


def _array(member: IO[bytes], info: zipfile.ZipInfo) -> Array:
    """Reads a `.npy` member straight into aligned memory that kernels can use, so that weights are held only once."""
    np.lib.format.read_magic(member)
    shape, _, dtype = np.lib.format.read_array_header_1_0(member)
    if dtype.hasobject or np.prod(shape, dtype=object) * dtype.itemsize != info.file_size - member.tell():
        raise ValueError(f"{info.filename} is not the array that its header describes")
    array = aligned_empty(shape, dtype)
    data = array.reshape(-1).view(np.uint8)
    for start in range(0, len(data), _CHUNK_BYTES):
        data[start : start + _CHUNK_BYTES] = np.frombuffer(member.read(_CHUNK_BYTES), np.uint8)
    return array
