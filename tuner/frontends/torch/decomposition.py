"""Which of PyTorch's decompositions take a graph to the operators that we have."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from unittest.mock import patch

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, decomposition_table, get_decompositions
from torch._export.utils import _special_op_to_preserve_cia
from torch._subclasses.fake_impls import get_fast_op_impls, register_op_impl
from torch.export.exported_program import _override_composite_implicit_decomp

from tuner.frontends.torch.encoders import FUSED
from tuner.frontends.torch.layers import RESIZES
from tuner.frontends.torch.recurrent import RECURRENT

_aten: Any = torch.ops.aten
_COMPOSITE = (_aten.scaled_dot_product_attention.default, *(getattr(_aten, name).vec for name in RESIZES))
_WHOLE = (*_COMPOSITE, _aten.unfold.default)
_BEYOND_CORE = ("linalg_vector_norm", "_euclidean_dist")
_RECURRENT = [getattr(_aten, name.partition(".")[0]).input for name in RECURRENT]


def _unrolled_if_projected(x: Any, states: Any, *rest: Any) -> Any:
    is_projected = states[0].shape[2] != states[1].shape[2]
    return decomposition_table[_aten.lstm.input](x, states, *rest) if is_projected else NotImplemented


_LOOPS = dict.fromkeys(_RECURRENT, _special_op_to_preserve_cia) | {_aten.lstm.input: _unrolled_if_projected}


def _recurrent_results(mode: Any, op: Any, x: Any, states: Any, *rest: Any) -> tuple[Any, ...]:
    """Their shapes and strides, which PyTorch would find by taking every step."""
    states, (bidirectional, batch_first) = states if op is _aten.lstm.input else [states], rest[-2:]
    with mode:
        y = x.new_empty(x.shape[batch_first], x.shape[not batch_first], (1 + bidirectional) * states[0].shape[2])
        return y.transpose(0, 1) if batch_first else y, *(each.new_empty(each.shape) for each in states)


@cache
def decompositions(is_export: bool = False) -> dict[Any, Callable[..., Any]]:
    """Those to core ATen and a few more, without the ones for what stays whole.

    Only `torch.export` needs the composite operators listed, and listing them loads every operator that PyTorch has.
    """
    table = {
        **get_decompositions([getattr(_aten, name) for name in _BEYOND_CORE]),
        **(torch.export.default_decompositions() if is_export else _core_aten_decompositions_post_autograd()),
        **FUSED,
        **_LOOPS,
    }
    return {op: function for op, function in table.items() if op not in _WHOLE}


@contextmanager
def kept_whole(is_export: bool = False) -> Iterator[None]:
    """Outside `torch.export`, PyTorch decomposes a composite operator whatever the table says."""
    for op in _RECURRENT:
        register_op_impl(op)(_recurrent_results)  # leaving the block below removes it
    others = dict.fromkeys(() if is_export else _COMPOSITE, _special_op_to_preserve_cia)
    on_symbols = {op: lambda mode, *given, op=op: _recurrent_results(mode, op, *given) for op in _RECURRENT}
    with _override_composite_implicit_decomp(others | _LOOPS), patch.dict(get_fast_op_impls(), on_symbols):
        yield
