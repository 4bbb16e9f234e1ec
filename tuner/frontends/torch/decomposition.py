"""Which of PyTorch's decompositions take a graph to the operators that we have."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch._export.utils import _special_op_to_preserve_cia
from torch.export.exported_program import _override_composite_implicit_decomp

from tuner.frontends.torch.encoders import FUSED
from tuner.frontends.torch.layers import RESIZES

_aten: Any = torch.ops.aten
_COMPOSITE = (_aten.scaled_dot_product_attention.default, *(getattr(_aten, name).vec for name in RESIZES))
_WHOLE = (*_COMPOSITE, _aten.unfold.default)


_BEYOND_CORE = ("linalg_vector_norm", "_euclidean_dist")


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """Those to core ATen and a few more, without the ones for what stays whole."""
    table = {
        **get_decompositions([getattr(_aten, name) for name in _BEYOND_CORE]),
        **torch.export.default_decompositions(),
        **FUSED,
    }
    return {op: function for op, function in table.items() if op not in _WHOLE}


@contextmanager
def kept_whole() -> Iterator[None]:
    """Outside `torch.export`, PyTorch decomposes a composite operator whatever the table says."""
    with _override_composite_implicit_decomp(dict.fromkeys(_COMPOSITE, _special_op_to_preserve_cia)):
        yield
