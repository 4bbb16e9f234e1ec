"""PyTorch modules for the zoo: a detector, an LSTM, and small stand-ins for models that only exist as ONNX files."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


class _Suppress(torch.autograd.Function):
    """Exports as NonMaxSuppression. Tracing needs only the result's shape."""

    @staticmethod
    def forward(_: Any, boxes: Tensor, scores: Tensor, most: Tensor, overlap: Tensor, least: Tensor) -> Tensor:
        return torch.zeros(3, 3, dtype=torch.int64)

    @staticmethod
    def symbolic(graph: Any, *inputs: Any) -> Any:
        return graph.op("NonMaxSuppression", *inputs)


class _Align(torch.autograd.Function):
    """Exports as RoiAlign."""

    @staticmethod
    def forward(_: Any, features: Tensor, boxes: Tensor, images: Tensor) -> Tensor:
        return features.new_zeros(len(boxes), features.shape[1], 7, 7)

    @staticmethod
    def symbolic(graph: Any, *inputs: Any) -> Any:
        bins = {"output_height_i": 7, "output_width_i": 7}
        return graph.op("RoiAlign", *inputs, **bins, sampling_ratio_i=2, spatial_scale_f=1 / 8)


def _block(inputs: int, outputs: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.SiLU())


class Detector(nn.Module):
    """An anchor-free detector on two levels, with top-k, suppression by class, and a mask for each box."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.fine = nn.Sequential(_block(3, width, 2), _block(width, 2 * width, 2), _block(2 * width, 4 * width, 2))
        self.coarse = nn.Sequential(_block(4 * width, 8 * width, 2), _block(8 * width, 4 * width, 1))
        self.head = nn.Sequential(_block(4 * width, 4 * width, 1), nn.Conv2d(4 * width, 4 + classes, 1))
        self.mask = nn.Sequential(nn.ConvTranspose2d(4 * width, width, 2, 2), nn.ReLU(), nn.Conv2d(width, 1, 1))

    def _decoded(self, features: Tensor, stride: int) -> Tensor:
        raw = self.head(features)
        y, x = torch.meshgrid(torch.arange(raw.shape[2]), torch.arange(raw.shape[3]), indexing="ij")
        centres, reach = torch.stack([x, y]) + 0.5, functional.softplus(raw[:, :4]) * 4
        boxes = torch.cat([centres - reach[:, :2], centres + reach[:, 2:]], 1) * stride
        return torch.cat([boxes, (raw[:, 4:] * 4 - 2).sigmoid()], 1).flatten(2)

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        coarse = self.coarse(fine := self.fine(image))
        fine = fine + functional.interpolate(coarse, size=fine.shape[2:])
        found = torch.cat([self._decoded(fine, 8), self._decoded(coarse, 16)], 2)
        found = found[:, :, found[0, 4:].amax(0).topk(60).indices]
        boxes, scores = found[:, :4].transpose(1, 2), found[:, 4:]
        kept = _Suppress.apply(boxes, scores, torch.tensor([10]), torch.tensor([0.45]), torch.tensor([0.4]))
        images, labels, places = kept.unbind(1)
        masks = self.mask(_Align.apply(fine, boxes[images, places], images))
        return boxes[images, places], labels, scores[images, labels, places], masks


class Tagger(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embed, self.label = nn.Embedding(256, width), nn.Linear(2 * width, 17)
        self.lstm = nn.LSTM(width, width, num_layers=2, batch_first=True, bidirectional=True)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.label(self.lstm(self.embed(tokens))[0]).log_softmax(-1)


class _Listener(nn.Module):
    def __init__(self, window: int) -> None:
        super().__init__()
        self.window = window
        self.spectrum = nn.Conv1d(1, 18, window, window // 2, bias=False)
        self.encode = nn.Sequential(nn.Conv1d(9, 16, 3, 2, 1), nn.ReLU(), nn.Conv1d(16, 16, 3, 2, 1), nn.ReLU())
        self.lstm, self.decide = nn.LSTM(16, 16), nn.Linear(16, 1)

    def forward(self, sound: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        parts = self.spectrum(functional.pad(sound[:, None], (0, self.window // 4), "reflect"))
        frames = self.encode((parts[:, :9] ** 2 + parts[:, 9:] ** 2).sqrt()).permute(2, 0, 1)
        heard, (hidden, cell) = self.lstm(frames, (state[:1], state[1:]))
        return self.decide(heard).sigmoid().mean(0), torch.cat([hidden, cell])


class VoiceActivity(nn.Module):
    """Like Silero VAD: the sample rate chooses one of two recurrent networks, and the caller keeps the state."""

    def __init__(self) -> None:
        super().__init__()
        self.wide, self.narrow = _Listener(256), _Listener(128)

    def forward(self, input: Tensor, state: Tensor, sr: Tensor) -> tuple[Tensor, Tensor]:
        if bool(sr == 16000):
            return self.wide(input, state)
        return self.narrow(input, state)


class Voice(nn.Module):
    """Like a Piper voice: predicted durations decide the length of the sound."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.durations = nn.Embedding(256, 16), nn.Conv1d(16, 1, 3, padding=1)
        self.gates = nn.Conv1d(16, 32, 5, padding=2)
        self.decode = nn.Sequential(
            nn.ConvTranspose1d(16, 8, 8, 4, 2), nn.LeakyReLU(0.1), nn.Conv1d(8, 1, 3, padding=3, dilation=3), nn.Tanh()
        )

    def forward(self, input: Tensor, input_lengths: Tensor, scales: Tensor) -> Tensor:
        mask = (torch.arange(input.shape[1]) < input_lengths[:, None])[:, None]
        text = self.embed(input).transpose(1, 2) * mask
        ends = (self.durations(text).exp() * mask * scales[1]).ceil().cumsum(2)
        frames = torch.arange(ends[:, 0, -1].long().clamp_min(1).max())
        reached = (frames < ends.transpose(1, 2)).float()
        latent = text @ (reached - functional.pad(reached, (0, 0, 1, 0))[:, :-1])
        signal, gate = self.gates((latent + torch.randn_like(latent) * scales[0]).flip(1)).chunk(2, 1)
        return self.decode(signal.tanh() * gate.sigmoid())
