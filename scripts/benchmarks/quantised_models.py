"""Models that ONNX Runtime's tools have quantised, each with its float original. They are built once, and cached.

The image models need `pip install --no-deps torchvision timm`.
"""

import logging
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from decoders import Decoder, Feed, empty_cache, on_onnxruntime
from networks import NETWORKS, admit_torchvision, cached, photograph
from onnx.version_converter import convert_version
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

logging.disable(logging.WARNING)  # the quantisers log a line for each node


class Quantised(NamedTuple):
    path: Path
    original: Path
    feeds: list[Feed]  # of one shape; the first is timed


class _Calibration(quantization.CalibrationDataReader):
    def __init__(self, feeds: Iterable[Feed]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> Any:
        return next(self._feeds, None)


def static(original: Path, feeds: Iterable[Feed], path: Path, **options: Any) -> None:
    """QDQ, with unsigned activations and signed weights, which is what ONNX Runtime runs fastest on x86."""
    options = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8} | options
    quantization.quantize_static(original, path, _Calibration(feeds), **options)


def weight_only(original: Path, path: Path, **options: Any) -> None:
    quantiser = MatMulNBitsQuantizer(onnx.load(original), **{"block_size": 32, "is_symmetric": True} | options)
    quantiser.process()
    onnx.save(quantiser.model.model, path)


def _crops(first: int) -> Iterator[Feed]:
    for number in range(first, first + 8):
        side = 224 + 24 * number
        top, left = np.random.default_rng(number).integers(side - 223, size=2)
        yield {"image": photograph(side, side)[..., top : top + 224, left : left + 224].copy()}


def _classifier(name: str) -> Quantised:
    def export(path: Path) -> None:
        admit_torchvision()
        import timm
        import torch

        module, example = timm.create_model(name, pretrained=True).eval(), (torch.zeros(1, 3, 224, 224),)
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(module, example, path, input_names=["image"], opset_version=18, dynamo=False)
        quantization.quant_pre_process(path, path, skip_symbolic_shape=True)

    original = cached(f"quantised/{name}", export)
    return Quantised(cached(f"quantised/{name}-qdq", partial(static, original, _crops(8))), original, [*_crops(0)])


def _minilm(is_static: bool) -> Quantised:
    source, (tokens, mask, kinds) = NETWORKS["minilm-l6"]()
    original = source
    if is_static:  # DequantizeLinear takes a scale for each channel from opset 13 on
        original = cached("quantised/minilm", lambda path: onnx.save(convert_version(onnx.load(source), 13), path))
    feeds: list[Feed] = [
        {"input_ids": np.where(mask, np.roll(tokens, 7 * n, 1), 0), "attention_mask": mask, "token_type_ids": kinds}
        for n in range(8)
    ]
    if is_static:  # quantising the masked scores, or the steps of a normalisation, would ruin the model
        write = partial(static, original, feeds, op_types_to_quantize=["MatMul"])
    else:
        write = partial(quantization.quantize_dynamic, original, per_channel=True)
    return Quantised(cached(f"quantised/minilm-{'qdq' if is_static else 'dynamic'}", write), original, feeds)


def _decoder(accuracy_level: int) -> Quantised:
    """One token after 128. At accuracy level 4, ONNX Runtime also rounds the activations to 8 bits."""
    admit_torchvision()
    decoder = Decoder("llama", dynamo=False, tiny=False)
    original, tokens, past = decoder.path(), np.resize(decoder.prompt(), (1, 136)), 128
    prompt = {"input_ids": tokens[:, :past], "position_ids": np.arange(past)[None], **empty_cache(original)}
    found = on_onnxruntime(original, 1)({**prompt, "attention_mask": np.ones((1, past), "int64")})
    cache = {name: found[name.replace("past_key_values", "present")] for name in empty_cache(original)}
    places = {"attention_mask": np.ones((1, past + 1), "int64"), "position_ids": np.array([[past]])}
    feeds: list[Feed] = [{"input_ids": token.reshape(1, 1), **places, **cache} for token in tokens[0, past:]]
    write = partial(weight_only, original, accuracy_level=accuracy_level)
    return Quantised(cached(f"quantised/llama-4bit-level{accuracy_level}", write), original, feeds)


EIGHT_BIT: dict[str, Callable[[], Quantised]] = {
    "resnet50": partial(_classifier, "resnet50.a1_in1k"),
    "mobilenet-v3": partial(_classifier, "mobilenetv3_large_100.ra_in1k"),
    "minilm-dynamic": partial(_minilm, False),
    "minilm-qdq": partial(_minilm, True),
}
FOUR_BIT: dict[str, Callable[[], Quantised]] = {
    "llama-4bit": partial(_decoder, 0),
    "llama-4bit-level4": partial(_decoder, 4),
}
