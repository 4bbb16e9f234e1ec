"""ATen's operators, against PyTorch."""

import warnings

import numpy as np
import pytest

import tuner
from support import needs_torch

torch = needs_torch()
F, nn = torch.nn.functional, torch.nn
pytestmark = pytest.mark.slow


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def steps(x):
    return (x.flatten()[:6].abs() * 7).long() % 3


def _written(x):
    y = x.clone()
    y[:, 1] = x[:, 0] * 2
    y[..., ::2] += 1
    y[y > 1.5] = -1
    y[0, steps(x)[:1]] = 3.0
    return y, torch.zeros(3).index_put((steps(x),), x.flatten()[:6], accumulate=True)


def _attention(x):
    mask = x[0, 0, :, :6] > 0.5
    mask = mask & (torch.arange(x.shape[2]) > 0)[:, None]
    attend, keys = F.scaled_dot_product_attention, x[:, :, :6]
    return (
        attend(x, x, x, is_causal=True),
        attend(x, keys, keys, mask),
        attend(x, x[:, :2], x[:, :2], scale=0.3, enable_gqa=True),
    )


W = torch.linspace(-1, 1, 48).sin().reshape(2, 4, 3, 2)
GROUPS = {
    "arithmetic": lambda x: (
        torch.add(x, x.long(), alpha=2) - 1 / x,
        torch.div(x * 9, 2, rounding_mode="trunc") + (x * 9).int() // 2 + (x * 9).int() % -3,
        x.abs() ** 1.5 + 2**x + x.abs().rsqrt() + torch.atan2(x, x.flip(0)).sign(),
        (x.half() * 3.3 + 1).round(),
        (x.int() > 0.5) ^ (x.to(torch.int8) <= 1) | ~x.isnan(),
        x.clamp(min=x.mean()) + x.int().clamp(-0.5, 2),
    ),
    "activations": lambda x: (
        F.gelu(x) + F.gelu(x, approximate="tanh") + F.silu(x) + F.mish(x) + F.hardswish(x),
        F.elu(x, 0.3) + F.selu(x) + F.leaky_relu(x) + F.relu6(x * 4) + F.softplus(x) + F.glu(x, 1).repeat(1, 2, 1, 1),
    ),
    "views": lambda x: (
        torch.cat([x.transpose(1, 2)[:, ::2], x.new_ones(2, 1, 4, 9).long()], 1).roll(1, -1),
        *x.chunk(2, 1)[::-1],
        x[0, :, None].expand(3, -1, 2, -1, -1).squeeze((0, 1)).diagonal(1, -2, -1),
        F.pad(x, (1, -2, 0, 3), value=2) + F.pad(x, (0, -1, 2, 1), "reflect") + F.pad(x, (0, -1, 3, 0), "replicate"),
        x.unfold(3, 4, 2).tril(),
        F.pixel_shuffle(x, 2),
    ),
    "indices": lambda x: (
        F.embedding(steps(x), x[0, 0]),
        x.index_select(1, steps(x))[:, steps(x), :, steps(x)],
        x.gather(2, x.argmax(2, keepdim=True)[:1]),
        x.scatter(1, x.argmin(1, keepdim=True), 7) + x.scatter_add(2, x.argsort(2) % 2, x),
        F.embedding_bag(steps(x), W.view(4, 12), torch.tensor([0, 2, 2]), padding_idx=1),
        F.embedding_bag(steps(x), W.view(4, 12), torch.tensor([0, 4, 6, 6]), mode="max", include_last_offset=True),
        *x.topk(2, 1),
        *x.sort(2, descending=True),
        *_written(x),
    ),
    "reductions": lambda x: (
        x.sum((0, 2)) + x.mean() + x.amax(2).prod(0, keepdim=True).var(),
        *x.min(1),
        *torch.var_mean(x, 1, keepdim=True),
        (x > 0).sum(1).cumsum(-1),
        (x > 2).any(1) | (x > -2).all(),
        x.softmax(1) + x.log_softmax(-1) + x.std(2, keepdim=True) + F.normalize(x) + x.logsumexp(0),
    ),
    "convolutions": lambda x: (
        F.conv2d(x, W[:, :2], x[0, 0, 0, :2], stride=2, padding=(1, 0), groups=2),
        F.conv_transpose2d(x, W.transpose(0, 1), stride=2, padding=1, output_padding=1),
        F.conv1d(x[0].transpose(0, 1), W[:, :, 0], padding="same", dilation=2),
        F.linear(x, x[0, :, 0], x[0, 0, 0, :4]) + torch.einsum("bchw,bkw->bchk", x, x[:, :, 1]),
    ),
    "pools": lambda x: (
        F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.avg_pool2d(x[0], 2, padding=1, count_include_pad=False),
        F.max_pool1d(x[0], 2),
        F.adaptive_max_pool2d(x, (2, 3)),
        F.adaptive_avg_pool2d(x, (3, 4)) + F.adaptive_avg_pool2d(x, 1),
        F.adaptive_avg_pool2d(x.permute(0, 3, 1, 2), 1),
    ),
    "normalisations": lambda x: (
        F.batch_norm(x, x[0, :, 0, 0], x[0, :, 0, 1].abs()) + F.instance_norm(x) + F.group_norm(x, 2, x[0, :, 0, 2]),
        F.layer_norm(x, (9,), x[0, 0, 0], x[0, 0, 1]) + F.rms_norm(x, (9,)),
    ),
    "attention": _attention,
    "interpolation": lambda x: (
        F.interpolate(x, scale_factor=1.7),
        F.interpolate(x, (5, 13), mode="nearest-exact") + F.interpolate(x, (5, 13), mode="bicubic"),
        F.interpolate(x, (9, 4), mode="bilinear", align_corners=True)
        + F.interpolate(x, (9, 4), mode="bilinear", antialias=True),
        F.interpolate(x[0], scale_factor=2, mode="linear"),
        F.grid_sample(x, x[:, :, :, :2].tanh(), align_corners=False),
    ),
}


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=2e-4, atol=2e-5)


@pytest.mark.parametrize("name", GROUPS)
def test_operators_at_any_size(name):
    """Both ways in give one graph, so each group takes one of them."""
    torch.manual_seed(0)
    torch.compiler.reset()
    module, inputs = Function(GROUPS[name]), [torch.randn(2, 4, height, 9) for height in (7, 12)]
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", "tensor-tuner")
        if list(GROUPS).index(name) % 2:
            compiled = tuner.compile(module, tuner.Spec((2, 4, tuner.Dim("height", typical=10), 9), "float32"))
        else:
            torch._dynamo.maybe_mark_dynamic(inputs[0], 2)
            compiled = torch.compile(module, backend="tuner", fullgraph=True)
        for x in inputs:
            assert_close(compiled(x), module(x))


def test_layers_stay_whole():
    def layers(x):
        y = F.interpolate(F.layer_norm(x, (16,)), scale_factor=2, mode="bilinear")
        return F.scaled_dot_product_attention(y, y, y, is_causal=True)

    names = " ".join(kernel.name for kernel in tuner.compile(Function(layers), torch.ones(1, 2, 16, 16)).kernels)
    assert [name in names for name in ("layer_norm", "resize", "attention", "take")] == [True, True, True, False]


def test_a_negative_index_is_refused_where_pytorch_refuses_it():
    compiled = tuner.compile(nn.Embedding(5, 3), np.array([1]))
    with pytest.raises(IndexError, match="out of range"):
        compiled(np.array([-1]))


def test_the_fused_encoder_layer_and_attention():
    torch.manual_seed(0)
    first = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    second = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True, norm_first=True).eval()
    padding, causal = torch.arange(5) > torch.tensor([[2], [4]]), torch.ones(5, 5).triu(1).bool()

    def function(x):
        y = second(first(x, src_key_padding_mask=padding), causal)
        return first.self_attn(y, y, y, padding)

    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", "tensor-tuner")
        for weight in (*first.parameters(), *second.parameters()):
            weight.normal_(std=0.4)
        assert_close(torch.compile(function, backend="tuner", fullgraph=True)(x := torch.randn(2, 5, 8)), function(x))


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(8, 4, 2, batch_first=True, bidirectional=True),
        lambda: nn.GRU(8, 4),
        lambda: nn.RNN(8, 4, bias=False, nonlinearity="relu"),
    ],
)
def test_a_recurrent_layer_takes_any_number_of_steps(make):
    torch.manual_seed(0)
    compiled = tuner.compile(net := make().eval(), tuner.Spec(("a", "b", 8), "float32"))
    for x in (torch.randn(5, 3, 8), torch.randn(1, 7, 8)):
        assert_close(compiled(x), net(x))
