"""Loads the tensors that a model keeps in other files."""

import math
from pathlib import Path

import onnx

from tuner.errors import ModelError


def load_external_data(tensor: onnx.TensorProto, model: Path) -> None:
    """Moves the data into the tensor. ONNX's own loader refuses links, which a Hugging Face cache is made of."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, offset, length = entries.get("location", ""), int(entries.get("offset", 0)), int(entries.get("length", 0))
    length = length or math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    try:
        path = _resolved(location, model)
        if min(offset, length) < 0 or offset + length > path.stat().st_size:
            raise ModelError(f"{location!r} does not hold {length:,} bytes from byte {offset:,} on; is it whole?")
        with path.open("rb") as file:
            file.seek(offset)
            tensor.raw_data = file.read(length)
    except (OSError, RuntimeError) as error:  # RuntimeError means a loop of links
        raise ModelError(f"cannot read its data from {location!r}: {getattr(error, 'strerror', error)}") from None
    tensor.data_location = onnx.TensorProto.DEFAULT
    del tensor.external_data[:]


def _resolved(location: str, model: Path) -> Path:
    """The data file's real path. It must lie under the model's folder, or that of the model's link target."""
    folders = model.parent.resolve(), model.resolve().parent
    paths = [(folder / location).resolve() for folder in folders]
    path = next((each for each in paths if each.exists()), paths[0])
    if not any(map(path.is_relative_to, folders)):
        raise ModelError(f"its data, {location!r}, is at {path}, outside the model's folder; copy it into {folders[0]}")
    if not path.is_file():
        raise ModelError(f"its data is in {location!r}, and {folders[0]} has no such file; put it there")
    return path
