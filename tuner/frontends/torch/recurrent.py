"""`nn.RNN`, `nn.GRU` and `nn.LSTM` as loops. Unrolled, they are slow to compile and have one length."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tuner import ops
from tuner.frontends.torch.layers import TRAINING
from tuner.graph.tensor import Tensor


def _layers(
    layer: Callable[..., Any],
    gates: Sequence[int],
    x: Tensor,
    states: Any,
    weights: Sequence[Tensor],
    has_biases: bool,
    count: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Any]:
    """`gates` has PyTorch's number for each of ONNX's gates."""
    if train and dropout:
        raise NotImplementedError(TRAINING)
    states, directions, kinds = (
        [states] if isinstance(states, Tensor) else states,
        1 + bidirectional,
        2 + 2 * has_biases,
    )
    hidden, lasts = states[0].shape[2], []
    ordered = [ops.concatenate([each[n * hidden : (n + 1) * hidden] for n in gates]) for each in weights]
    x = x.transpose(1, 0, 2) if batch_first else x
    for first in range(0, count * directions, directions):
        own = ordered[first * kinds : (first + directions) * kinds]
        w, r, *biases = (ops.stack(own[kind::kinds]) for kind in range(kinds))
        b, initial = ops.concatenate(biases, 1) if biases else None, [each[first:][:directions] for each in states]
        y, *last = layer(x, w, r, b, None, *initial, direction="bidirectional" if bidirectional else "forward")
        x = y.transpose(0, 2, 1, 3).reshape(*x.shape[:2], directions * hidden)
        lasts.append(last)
    return [x.transpose(1, 0, 2) if batch_first else x, *map(ops.concatenate, zip(*lasts, strict=True))]


def _relu_rnn(*given: Any, direction: str) -> Any:
    return ops.rnn(*given, direction=direction, activations=["relu"] * 2)


RECURRENT: dict[str, Callable[..., Any]] = {
    "gru.input": partial(_layers, partial(ops.gru, linear_before_reset=True), (1, 0, 2)),
    "lstm.input": partial(_layers, ops.lstm, (0, 3, 1, 2)),
    "rnn_relu.input": partial(_layers, _relu_rnn, (0,)),
    "rnn_tanh.input": partial(_layers, ops.rnn, (0,)),
}
