"""ONNX's element types and stored tensors, as NumPy's."""

from typing import Any

import numpy as np
import onnx

from tuner.backends.device import Array
from tuner.errors import ModelError
from tuner.graph.spec import NUMBERS

_DTYPES: dict[int, np.dtype[Any]] = {onnx.helper.np_dtype_to_tensor_dtype(dtype): dtype for dtype in NUMBERS}


def dtype_of(element_type: int) -> np.dtype[Any]:
    if element_type not in _DTYPES:
        name = onnx.TensorProto.DataType.Name(element_type)
        raise ModelError(f"its type is {name}; only {', '.join(NUMBERS.values())} are supported")
    return _DTYPES[element_type]


def array_of(tensor: onnx.TensorProto) -> Array:
    dtype_of(tensor.data_type)
    if onnx.external_data_helper.uses_external_data(tensor):
        raise ModelError(f"the data of {tensor.name!r} is in another file, and was not loaded; pass the model's path")
    return onnx.numpy_helper.to_array(tensor)
