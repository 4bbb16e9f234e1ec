"""ONNX's element types and stored tensors, as NumPy's."""

from typing import Any, TypeAlias

import numpy as np
import onnx

from tuner.backends.runtime.device import Array
from tuner.errors import ModelError
from tuner.graph.operations.arguments import known
from tuner.graph.spec import NUMBERS, check_size

Stored: TypeAlias = onnx.TensorProto | onnx.SparseTensorProto

_DTYPES: dict[int, np.dtype[Any]] = {onnx.helper.np_dtype_to_tensor_dtype(dtype): dtype for dtype in NUMBERS}
_NARROW = (
    "INT4",
    "UINT4",
    "INT2",
    "UINT2",
    "FLOAT4E2M1",
    "FLOAT8E4M3FN",
    "FLOAT8E4M3FNUZ",
    "FLOAT8E5M2",
    "FLOAT8E5M2FNUZ",
)
NARROW_CODES: dict[int, np.dtype[Any]] = {
    number: onnx.helper.tensor_dtype_to_np_dtype(number)
    for name, number in onnx.TensorProto.DataType.items()
    if name in _NARROW
}
"""The types that only QuantizeLinear writes and DequantizeLinear reads. An element takes a byte."""


def stored_dtype(element_type: int) -> np.dtype[Any]:
    return NARROW_CODES[element_type] if element_type in NARROW_CODES else dtype_of(element_type)


def dtype_of(element_type: int) -> np.dtype[Any]:
    if element_type not in _DTYPES:
        name = onnx.TensorProto.DataType.Name(element_type)
        raise ModelError(f"its type is {name}; only {', '.join(NUMBERS.values())} are supported")
    return _DTYPES[element_type]


def array_of(tensor: Stored) -> Array:
    if isinstance(tensor, onnx.SparseTensorProto):
        return _dense(tensor)
    stored_dtype(tensor.data_type)
    if onnx.external_data_helper.uses_external_data(tensor):
        raise ModelError(f"the data of {tensor.name!r} is in another file, and was not loaded; pass the model's path")
    return onnx.numpy_helper.to_array(tensor)


def _dense(tensor: onnx.SparseTensorProto) -> Array:
    """Expands a sparse tensor, whose indices are flat positions or rows of coordinates."""
    values, shape = array_of(tensor.values), tuple(tensor.dims)
    check_size(shape, values.dtype)
    dense = np.zeros(shape, values.dtype)
    if values.size:
        indices = array_of(tensor.indices)
        positions = np.ravel_multi_index(tuple(np.atleast_2d(indices.T)), shape if indices.ndim == 2 else (dense.size,))
        dense.reshape(-1)[positions] = values
    return dense


def scalar(value: Any, name: str) -> Any:
    """A number that must be known while tracing. Exporters also write it as a list of one."""
    return np.asarray(known(value, name)).reshape(())[()]
