"""Recurrent layers, with ONNX's arguments. One product serves the inputs of all steps, and a loop does the rest."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tuner.errors import ArgumentError, ArgumentTypeError
from tuner.graph import control
from tuner.graph.operations import views
from tuner.graph.operations.arguments import as_flag, as_real, fixed_lengths, require_one_of, whole_number
from tuner.graph.tensor import Tensor
from tuner.ops import arithmetic, trigonometry
from tuner.ops.counting import positions
from tuner.ops.eager import as_operand, dispatch
from tuner.ops.indexing import as_indices
from tuner.ops.opening import Fixed
from tuner.ops.selecting import where

Activation = Callable[[Tensor], Tensor]

_ACTIVATIONS: dict[str, tuple[Callable[..., Any], tuple[float, ...]]] = {
    "relu": (arithmetic.relu, ()),
    "tanh": (trigonometry.tanh, ()),
    "sigmoid": (arithmetic.sigmoid, ()),
    "affine": (lambda alpha, beta, x: x * alpha + beta, (1.0, 0.0)),
    "leakyrelu": (lambda alpha, x: where(x < 0, x * alpha, x), (0.01,)),
    "thresholdedrelu": (lambda alpha, x: where(x > alpha, x, 0), (1.0,)),
    "scaledtanh": (lambda alpha, beta, x: trigonometry.tanh(x * beta) * alpha, (1.0, 1.0)),
    "hardsigmoid": (lambda alpha, beta, x: arithmetic.clip(x * alpha + beta, 0, 1), (0.2, 0.5)),
    "elu": (lambda alpha, x: where(x < 0, arithmetic.expm1(x) * alpha, x), (1.0,)),
    "softsign": (lambda x: x / (abs(x) + 1), ()),
    "softplus": (lambda x: arithmetic.relu(x) + arithmetic.log1p(arithmetic.exp(-abs(x))), ()),
}
"""Each takes its alpha and beta, which have these defaults, and then its operand."""
_DIRECTIONS = {"forward": (1,), "reverse": (-1,), "bidirectional": (1, -1)}
_GATES = {"rnn": 1, "gru": 3, "lstm": 4}
_USUAL = {"rnn": ["tanh"], "gru": ["sigmoid", "tanh"], "lstm": ["sigmoid", "tanh", "tanh"]}


class _Settings(NamedTuple):
    kind: str
    names: tuple[str, ...]  # of the operands
    steps: tuple[int, ...]  # through time, in each direction
    activations: tuple[tuple[Any, ...], ...]  # each a name, with its alpha and beta
    clip: float | None
    is_batch_first: bool
    variant: bool  # LSTM's `input_forget`, or GRU's `linear_before_reset`


def rnn(
    x: Any, w: Any, r: Any, b: Any = None, sequence_lens: Any = None, initial_h: Any = None, **attributes: Any
) -> Any:
    """ONNX's RNN. It returns the outputs, as (steps, directions, batch, hidden), and the last hidden state.

    `x` is (steps, batch, inputs), `w` (directions, gates * hidden, inputs), `r` (directions, gates * hidden, hidden),
    `b` (directions, 2 * gates * hidden), and a state (directions, batch, hidden). Past its length, a sequence keeps its
    state and has outputs of 0. The attributes are `direction`, `layout`, `activations`, `activation_alpha`,
    `activation_beta`, `clip` and `hidden_size`. float16 is computed in float32.

    >>> y, h = rnn([[[1.0]], [[2.0]]], [[[1.0]]], [[[0.5]]], activations=["Relu"])
    >>> y.ravel().tolist(), h.shape
    ([1.0, 2.5], (1, 1, 1))
    """
    return _layer(
        "rnn",
        {"x": x, "w": w, "r": r, "b": b, "sequence_lens": sequence_lens, "initial_h": initial_h},
        False,
        **attributes,
    )


def gru(
    x: Any,
    w: Any,
    r: Any,
    b: Any = None,
    sequence_lens: Any = None,
    initial_h: Any = None,
    *,
    linear_before_reset: bool = False,
    **attributes: Any,
) -> Any:
    """ONNX's GRU, otherwise as `rnn`. Its gates are update, reset and hidden. PyTorch's has `linear_before_reset`.

    >>> gru([[[1.0]]], [[[0.0], [0.0], [1.0]]], [[[0.0]] * 3])[1].round(4).tolist()
    [[[0.3808]]]
    """
    given = {"x": x, "w": w, "r": r, "b": b, "sequence_lens": sequence_lens, "initial_h": initial_h}
    return _layer("gru", given, as_flag(linear_before_reset, "linear_before_reset"), **attributes)


def lstm(
    x: Any,
    w: Any,
    r: Any,
    b: Any = None,
    sequence_lens: Any = None,
    initial_h: Any = None,
    initial_c: Any = None,
    p: Any = None,
    *,
    input_forget: bool = False,
    **attributes: Any,
) -> Any:
    """ONNX's LSTM, otherwise as `rnn`. It also returns the last cell state. Its gates are input, output, forget, cell.

    `p` has the peepholes of the first three, as (directions, 3 * hidden).

    >>> y, h, c = lstm([[[1.0]]], [[[0.0], [0.0], [0.0], [1.0]]], [[[0.0]] * 4])
    >>> h.round(4).tolist(), c.round(4).tolist()
    ([[[0.1817]]], [[[0.3808]]])
    """
    given = {"x": x, "w": w, "r": r, "b": b, "sequence_lens": sequence_lens, "initial_h": initial_h}
    return _layer("lstm", given | {"initial_c": initial_c, "p": p}, as_flag(input_forget, "input_forget"), **attributes)


def _layer(
    kind: str,
    given: Mapping[str, Any],
    variant: bool,
    /,
    direction: str = "forward",
    layout: int = 0,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    hidden_size: int | None = None,
    **others: Any,
) -> Any:
    if others:
        raise ArgumentTypeError(f"{kind} has no attribute {min(others)!r}; see help(ops.rnn) for those that it has")
    for name, listed in (
        ("activations", activations),
        ("activation_alpha", activation_alpha),
        ("activation_beta", activation_beta),
    ):
        if not isinstance(listed, list | tuple):
            raise ArgumentTypeError(f"{name} is {listed!r:.60}; pass a list")
    require_one_of(direction, "direction", _DIRECTIONS)
    operands = {
        name: as_indices(x) if name == "sequence_lens" else as_operand(x, name)
        for name, x in given.items()
        if x is not None or name in ("x", "w", "r")
    }
    if hidden_size is not None and fixed_lengths(operands["r"].shape, "the shape of r")[-1:] != (
        whole_number(hidden_size, "hidden_size"),
    ):
        raise ArgumentError(f"hidden_size is {hidden_size}, and r has shape {operands['r'].shape}; leave it out")
    usual, parameters, chosen = (
        _USUAL[kind] * len(_DIRECTIONS[direction]),
        (iter(activation_alpha), iter(activation_beta)),
        [],
    )
    if len(activations or usual) < len(usual):
        raise ArgumentError(f"activations is {activations}; pass {len(usual)} names, such as {usual}")
    for name in (str(each).lower() for each in (activations or usual)[: len(usual)]):
        require_one_of(name, "the activation", _ACTIVATIONS)
        defaults = zip(parameters, _ACTIVATIONS[name][1], strict=False)
        chosen.append(
            (name, *(as_real(next(values, default), "an activation's parameter") for values, default in defaults))
        )
    limit = None if clip is None else as_real(clip, "clip")
    settings = _Settings(
        kind, tuple(operands), _DIRECTIONS[direction], tuple(chosen), limit, as_flag(layout, "layout"), variant
    )
    return dispatch(kind, _run, operands, settings, fixed=Fixed(("w", "r", "b", "p")))


def _run(*given: Any) -> tuple[Tensor, ...]:
    *tensors, settings = given
    named: dict[str, Tensor] = dict(zip(settings.names, tensors, strict=True))
    dtype = np.result_type(*(named[name].dtype for name in "xwr"), np.float16)
    working = np.result_type(dtype, np.float32)
    named = _checked({name: x if name == "sequence_lens" else x.astype(working) for name, x in named.items()}, settings)
    *states, y = (
        views.stack(*each, 0)
        for each in zip(*(_direction(named, settings, n) for n in range(len(settings.steps))), strict=True)
    )
    if settings.is_batch_first:
        return tuple(
            x.astype(dtype) for x in (y.transpose(2, 1, 0, 3), *(state.transpose(1, 0, 2) for state in states))
        )
    return tuple(x.astype(dtype) for x in (y.transpose(1, 0, 2, 3), *states))


def _checked(named: dict[str, Tensor], settings: _Settings) -> dict[str, Tensor]:
    """The operands with the batch as their second axis, and with zeros for a bias or a state that was left out."""
    given = {name: x.shape for name, x in named.items()}
    if named["x"].ndim != 3 or named["r"].ndim != 3:
        raise ArgumentError(f"x has shape {given['x']} and r {given['r']}; give both three axes")
    for name in ("x", "initial_h", "initial_c") if settings.is_batch_first else ():
        named |= {name: named[name].transpose(1, 0, 2)} if name in named and named[name].ndim == 3 else {}
    x, directions, hidden = named["x"], len(settings.steps), named["r"].shape[2]
    batch, width = x.shape[1], _GATES[settings.kind] * hidden
    shapes = {"w": (directions, width, x.shape[2]), "r": (directions, width, hidden), "b": (directions, 2 * width)}
    shapes |= dict.fromkeys(("initial_h", "initial_c")[: 1 + (settings.kind == "lstm")], (directions, batch, hidden))
    zeros = {name: views.zeros(x, shape, x.dtype) for name, shape in shapes.items() if name not in named}
    for name, shape in (shapes | {"sequence_lens": (batch,), "p": (directions, 3 * hidden)}).items():
        if name in named:
            shown = (batch, directions, hidden) if settings.is_batch_first and name.startswith("initial") else shape
            mismatch = partial(
                "{} has shape {}; with x of {} and r of {} pass {}".format,
                name,
                given[name],
                given["x"],
                given["r"],
                shown,
            )
            x.graph.require(-abs(named[name].ndim - len(shape)), mismatch)
            for pair in zip(named[name].shape, shape, strict=True):
                x.graph.common_length(pair, mismatch)
            named[name] = named[name] if name == "w" else named[name].with_shape(shape)
    return named | zeros


def _direction(named: Mapping[str, Tensor], settings: _Settings, number: int) -> list[Tensor]:
    """The last states, and then the outputs as (steps, batch, hidden)."""
    own = {name: x[number] for name, x in named.items() if name not in ("x", "sequence_lens")}
    hidden, width, step, count = (
        own["r"].shape[1],
        own["r"].shape[0],
        settings.steps[number],
        len(_USUAL[settings.kind]),
    )
    activations = [_activation(*each, clip=settings.clip) for each in settings.activations[number * count :][:count]]
    outer, inner, weights = own["b"][:width], own["b"][width:], [own["r"].T]
    cell: Callable[..., list[Tensor]] = partial(_lstm, settings.variant) if settings.kind == "lstm" else _rnn
    if settings.kind == "gru" and settings.variant:  # the reset gate also scales a part of the inner bias
        cell, weights, inner = _gru_after_product, [own["r"].T, inner], views.zeros(inner, inner.shape, inner.dtype)
    elif settings.kind == "gru":
        cell, weights = _gru, [own["r"][: 2 * hidden].T, own["r"][2 * hidden :].T]
    weights += [own["p"]] if "p" in own else []
    scanned, states = (
        [named["x"][::step] @ own["w"].T + (outer + inner)],
        [own[name] for name in ("initial_h", "initial_c") if name in own],
    )
    if (lengths := named.get("sequence_lens")) is not None:
        scanned.append((positions(lengths.graph, named["x"].shape[0])[::step, None] < lengths)[..., None])

    def body(*given: Tensor) -> list[Tensor]:
        before, (row, *mask) = given[: len(states)], given[len(states) :]
        after = cell(activations, row, *before, *weights)
        if not mask:
            return [*after, after[0]]
        return [
            *(where(mask[0], new, old) for new, old in zip(after, before, strict=True)),
            where(mask[0], after[0], 0),
        ]

    *last, y = control.scan(body, states, scanned)
    # ONNX leaves the last state of an empty sequence open, and ONNX Runtime gives 0.
    return [*(x if lengths is None else where(lengths[:, None] > 0, x, 0) for x in last), y[::step]]


def _activation(name: str, *parameters: float, clip: float | None) -> Activation:
    function: Activation = partial(_ACTIVATIONS[name][0], *parameters)
    return function if clip is None else _Clipped(function, clip)


@dataclass(frozen=True)
class _Clipped:
    function: Activation
    limit: float

    def __call__(self, x: Tensor) -> Tensor:
        return self.function(arithmetic.clip(x, -self.limit, self.limit))


def _gates(x: Tensor, count: int) -> list[Tensor]:
    width = x.shape[-1] // count
    return [x[..., number * width : (number + 1) * width] for number in range(count)]


def _rnn(activations: Sequence[Activation], row: Tensor, h: Tensor, r: Tensor) -> list[Tensor]:
    return [activations[0](h @ r + row)]


def _gru(activations: Sequence[Activation], row: Tensor, h: Tensor, gates: Tensor, last: Tensor) -> list[Tensor]:
    (f, g), width = activations, gates.shape[1]
    update, reset = _gates(f(h @ gates + row[:, :width]), 2)
    return [(1 - update) * g((reset * h) @ last + row[:, width:]) + update * h]


def _gru_after_product(
    activations: Sequence[Activation], row: Tensor, h: Tensor, r: Tensor, bias: Tensor
) -> list[Tensor]:
    (f, g), inputs, recurrent = activations, _gates(row, 3), _gates(h @ r + bias, 3)
    update, reset = (f(inputs[n] + recurrent[n]) for n in (0, 1))
    return [(1 - update) * g(inputs[2] + reset * recurrent[2]) + update * h]


def _lstm(
    is_coupled: bool,
    activations: Sequence[Activation],
    row: Tensor,
    h: Tensor,
    c: Tensor,
    r: Tensor,
    peepholes: Tensor | None = None,
) -> list[Tensor]:
    (f, g, last), gates = activations, _gates(h @ r + row, 4)

    def gate(number: int, seen: Tensor) -> Tensor:
        return f(gates[number] if peepholes is None else gates[number] + _gates(peepholes, 3)[number] * seen)

    c = (1 - gate(0, c) if is_coupled else gate(2, c)) * c + gate(0, c) * g(gates[3])
    # The clip is for the gates. The cell state is not clipped, as in ONNX Runtime.
    return [gate(1, c) * (last.function if isinstance(last, _Clipped) else last)(c), c]
