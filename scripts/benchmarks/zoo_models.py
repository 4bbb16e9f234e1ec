"""The zoo's models, each with inputs. Those that are not downloaded are built with seeded weights, and cached."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
import torch
import transformers
import zoo_modules
from decoders import Decoder, Feed, empty_cache
from huggingface_hub import hf_hub_download
from networks import NETWORKS, TEXT, cached, classifier, minilm_path, photograph, silero_path, text_recogniser_path

Axes = Mapping[str, Mapping[int, str]]


class Model(NamedTuple):
    path: Path
    feeds: Sequence[Feed]  # the first is timed, and any others have other lengths
    tolerance: float = 1e-3  # as a share of each result's range
    unordered_axis: int | None = None  # is ordered by scores, which may tie to within rounding


class _Results(torch.nn.Module):
    """Calls a model of transformers with named inputs, and keeps some of its results."""

    def __init__(self, model: Any, inputs: Sequence[str], results: Sequence[str]) -> None:
        super().__init__()
        self.model, self.inputs, self.results = model, inputs, results

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        found = self.model(**dict(zip(self.inputs, inputs, strict=True)))
        return tuple(found[name] for name in self.results)


def _calibrate(module: torch.nn.Module, example: Sequence[torch.Tensor]) -> None:
    """Takes batch normalisation's statistics from the example. Otherwise the results hardly depend on the input."""

    def measure(layer: Any, inputs: tuple[torch.Tensor]) -> None:
        values = inputs[0].transpose(0, 1).flatten(1)
        variance = values.var(1, correction=0) + values.square().mean() / 10
        layer.running_mean.copy_(values.mean(1))
        layer.running_var.copy_(variance)
        layer.weight.copy_(torch.rand_like(variance) / 2 + 0.5)

    hooks = [each.register_forward_pre_hook(measure) for each in module.modules() if hasattr(each, "running_var")]
    module(*example)
    for hook in hooks:
        hook.remove()


def _exported(name: str, build: Callable[[], Any], feeds: Sequence[Feed], axes: Axes, dynamo: bool = False) -> Model:
    """`axes` names the open axes of each input."""

    def write(path: Path) -> None:
        torch.manual_seed(0)
        module, example = build().eval(), tuple(map(torch.from_numpy, feeds[-1].values()))
        shapes = {"dynamic_shapes": (tuple(axes.get(each) for each in feeds[0]),)} if dynamo else {"dynamic_axes": axes}
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            if any(hasattr(each, "running_var") for each in module.modules()):
                _calibrate(module, example)
            torch.onnx.export(module, example, path, input_names=[*feeds[0]], opset_version=18, dynamo=dynamo, **shapes)

    return Model(cached(f"zoo/{name}", write), feeds)


def _transformer(
    name: str, kind: str, config: Any, feeds: Sequence[Feed], axes: Axes, *results: str, dynamo: bool = False
) -> Model:
    def build() -> torch.nn.Module:
        return _Results(getattr(transformers, kind)(config), [*feeds[0]], results or ["logits"])

    return _exported(name, build, feeds, axes, dynamo)


def _tokens(batch: int, length: int) -> np.ndarray:
    return np.resize(np.frombuffer(TEXT.encode(), "uint8"), (batch, length)).astype("int64")


def sound(batch: int, length: int) -> np.ndarray:
    """A buzz whose pitch rises, over noise."""
    time = np.arange(batch * length).reshape(batch, length) / 16000
    buzz = sum(np.sin(2 * np.pi * n * (120 + 40 * time) * time) / n for n in range(1, 20))
    return np.asarray(buzz / 5 + np.random.default_rng(0).normal(0, 0.01, time.shape), "float32")


def _sentences(*shapes: tuple[int, int]) -> list[dict[str, np.ndarray]]:
    """Each sentence of a batch is three tokens shorter than the one before."""
    masks = [np.arange(length) < length - 3 * np.arange(batch)[:, None] for batch, length in shapes]
    return [{"input_ids": _tokens(*mask.shape), "attention_mask": mask.astype("int64")} for mask in masks]


def _vision(name: str, kind: str, config: Any, side: int, *results: str, dynamo: bool = False) -> Model:
    image = photograph(side, side)
    feeds = [{"pixel_values": image}, {"pixel_values": np.concatenate([image[..., ::-1], image])}]
    return _transformer(name, kind, config, feeds, {"pixel_values": {0: "batch"}}, *results, dynamo=dynamo)


def _classic(name: str, family: str, task: str = "ImageClassification", side: int = 224, **settings: Any) -> Model:
    config = getattr(transformers, f"{family}Config")(num_labels=21, **settings)
    return _vision(name, f"{family}For{task}", config, side)


def _named(path: Path, *inputs: Sequence[np.ndarray]) -> Model:
    graph = onnx.load(path, load_external_data=False).graph
    return Model(path, [{declared.name: x for declared, x in zip(graph.input, each, strict=True)} for each in inputs])


def _detector(tiny: bool) -> Model:
    feeds = [{"image": photograph(*size)} for size in ([(64, 80), (96, 56)] if tiny else [(640, 640), (360, 500)])]
    build = partial(zoo_modules.Detector, *((4, 3) if tiny else (32, 20)))
    return _exported("tiny-" * tiny + "detector", build, feeds, {"image": {2: "height", 3: "width"}})


_TINY_LAYERS = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
_TINY_LAYERS |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
_TINY_RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic"}


def _detr(tiny: bool) -> Model:
    backbone = transformers.ResNetConfig(**_TINY_RESNET if tiny else {})
    config = transformers.DetrConfig(backbone_config=backbone, num_labels=20, **_TINY_LAYERS if tiny else {})
    feeds = [
        {"pixel_values": photograph(*size)} for size in ([(48, 64), (72, 40)] if tiny else [(480, 640), (333, 500)])
    ]
    axes = {"pixel_values": {2: "height", 3: "width"}}
    return _transformer("tiny-" * tiny + "detr", "DetrForObjectDetection", config, feeds, axes, "logits", "pred_boxes")


def _rt_detr(tiny: bool) -> Model:
    resnet = _TINY_RESNET if tiny else {"hidden_sizes": [64, 128, 256, 512], "depths": [2] * 4, "layer_type": "basic"}
    backbone = transformers.RTDetrResNetConfig(**resnet, out_indices=[1, 2] if tiny else [2, 3, 4])
    settings = {"encoder_in_channels": [128, 256, 512], "hidden_expansion": 0.5, "decoder_layers": 3}
    if tiny:
        settings = {"encoder_in_channels": [8, 16], "feat_strides": [4, 8], "encode_proj_layers": [1], "num_queries": 9}
        settings |= {"encoder_hidden_dim": 32, "decoder_in_channels": [32, 32], "num_feature_levels": 2, **_TINY_LAYERS}
    config = transformers.RTDetrConfig(backbone_config=backbone, num_labels=20, initializer_range=0.05, **settings)
    name, side = ("tiny-rt-detr", 32) if tiny else ("rt-detr", 640)
    return _vision(name, "RTDetrForObjectDetection", config, side, "logits", "pred_boxes")._replace(unordered_axis=1)


def _swin(tiny: bool) -> Model:
    settings = {"image_size": 32, "embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2], "window_size": 4}
    config = transformers.SwinConfig(num_labels=21, initializer_range=0.1, **settings if tiny else {})
    return _vision("tiny-" * tiny + "swin", "SwinForImageClassification", config, config.image_size)


def _decoder(architecture: str, dynamo: bool, opset: int, tiny: bool) -> Model:
    path, feeds = Decoder(architecture, dynamo, tiny, opset).path(), []
    for new, past in ((32, 0), (1, 19)):
        rng = np.random.default_rng(0)
        cache = {
            n: rng.standard_normal((*x.shape[:2], past, x.shape[3]), "float32") for n, x in empty_cache(path).items()
        }
        places = {
            "attention_mask": np.ones((1, past + new), "int64"),
            "position_ids": np.arange(past, past + new)[None],
        }
        feeds.append({"input_ids": _tokens(1, new), **places, **cache})
    return Model(path, feeds)


def _whisper(part: str, tiny: bool) -> Model:
    small = {**_TINY_LAYERS, "num_mel_bins": 8, "max_source_positions": 20, "vocab_size": 256, "pad_token_id": 0}
    small |= {"bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config, rng = (
        transformers.WhisperConfig(use_cache=False, init_std=0.05, **small if tiny else {}),
        np.random.default_rng(0),
    )
    if part == "encoder":
        shape, axes = (config.num_mel_bins, 2 * config.max_source_positions), {"input_features": {0: "batch"}}
        feeds = [{"input_features": rng.standard_normal((batch, *shape), "float32")} for batch in (1, 2)]
    else:
        heard = rng.standard_normal((2, config.max_source_positions, config.d_model), "float32")
        feeds = [
            {"input_ids": _tokens(n, length), "encoder_hidden_states": heard[:n]} for n, length in ((1, 24), (2, 5))
        ]
        axes = {"input_ids": {0: "batch", 1: "sequence"}, "encoder_hidden_states": {0: "batch"}}

    def build() -> torch.nn.Module:
        return _Results(getattr(transformers.WhisperModel(config), part), [*feeds[0]], ["last_hidden_state"])

    return _exported(f"{'tiny-' * tiny}whisper-{part}", build, feeds, axes, dynamo=part == "decoder")


def _t5(tiny: bool) -> Model:
    small = {"vocab_size": 256, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}
    config = transformers.T5Config(use_cache=False, **small if tiny else {})
    feeds = [
        {**each, "decoder_input_ids": _tokens(len(each["input_ids"]), length)}
        for each, length in zip(_sentences((1, 64), (2, 19)), (16, 7), strict=True)
    ]
    axes = {name: {0: "batch", 1: "target" if "decoder" in name else "source"} for name in feeds[0]}
    return _transformer("tiny-" * tiny + "t5", "T5ForConditionalGeneration", config, feeds, axes, dynamo=True)


def _wav2vec2() -> Model:
    feeds = [{"input_values": sound(1, length)} for length in (32000, 7001)]
    return _transformer(
        "wav2vec2", "Wav2Vec2ForCTC", transformers.Wav2Vec2Config(), feeds, {"input_values": {1: "samples"}}
    )


def _lstm(tiny: bool) -> Model:
    feeds = [{"tokens": _tokens(*shape)} for shape in ((1, 100), (3, 17), (1, 2))]
    build = partial(zoo_modules.Tagger, 12 if tiny else 256)
    return _exported("tiny-" * tiny + "lstm", build, feeds, {"tokens": {0: "batch", 1: "sequence"}})


def _silero(tiny: bool) -> Model:
    feeds, rng = [], np.random.default_rng(0)
    for batch, length, rate in ((1, 576, 16000), (3, 288, 8000), (1, 576, 16000)):
        state = rng.uniform(-0.5, 0.5, (2, batch, 16 if tiny else 128)).astype("float32")
        feeds.append({"input": sound(batch, length), "state": state, "sr": np.array(rate)})
    if not tiny:
        return Model(silero_path(), feeds)
    axes = {"input": {0: "batch", 1: "samples"}, "state": {1: "batch"}}
    return _exported("tiny-silero-vad", lambda: torch.jit.script(zoo_modules.VoiceActivity().eval()), feeds, axes)


def _piper(tiny: bool) -> Model:
    """The noise is scaled by 0, because each runtime draws its own."""
    feeds = [
        {"input": _tokens(1, n), "input_lengths": np.array([n]), "scales": np.array([0, pace, 0], "float32")}
        for n, pace in ((60, 1), (11, 1.5))
    ]
    if tiny:
        return _exported("tiny-piper", zoo_modules.Voice, feeds, {"input": {0: "batch", 1: "phonemes"}})
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    return Model(Path(hf_hub_download("rhasspy/piper-voices", voice)), feeds)


def _bert(tiny: bool) -> Model:
    feeds = [{**each, "token_type_ids": np.zeros_like(each["input_ids"])} for each in _sentences((1, 128), (3, 21))]
    if not tiny:
        return Model(minilm_path(), feeds)
    small = {"vocab_size": 256, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(intermediate_size=48, initializer_range=0.2, **small)
    axes = {name: {0: "batch", 1: "sequence"} for name in feeds[0]}
    return _transformer("tiny-bert", "BertModel", config, feeds, axes, "last_hidden_state")


def _float16(tiny: bool) -> Model:
    """ONNX Runtime computes most float16 nodes in float32, and drops the rounding between them."""
    from onnxruntime.transformers.float16 import convert_float_to_float16

    def write(path: Path) -> None:
        onnx.save(convert_float_to_float16(onnx.load(source.path), keep_io_types=True), path)

    source = _bert(tiny)
    return Model(cached(f"zoo/{'tiny-' * tiny}minilm-float16", write), source.feeds, 1e-2)


def _optimised(name: str, model: Callable[[bool], Model], tiny: bool) -> Model:
    """Saved by a session, with the fused operators of `com.microsoft`."""

    def write(path: Path) -> None:
        settings = onnxruntime.SessionOptions()
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        settings.optimized_model_filepath = str(path)
        onnxruntime.InferenceSession(source.path, settings, providers=["CPUExecutionProvider"])

    source = model(tiny)
    return source._replace(path=cached(f"zoo/{'tiny-' * tiny}{name}-optimised", write))


def _fused_minilm() -> Model:
    """Saved by ONNX Runtime's optimiser for transformers, which also fuses attention and the embeddings."""
    from onnxruntime.transformers.optimizer import optimize_model

    def write(path: Path) -> None:
        optimize_model(str(source.path), "bert", opt_level=0).save_model_to_file(str(path))

    source = _bert(False)
    return source._replace(path=cached("zoo/minilm-fused", write))


def _single(network: Callable[[], tuple[Path, list[np.ndarray]]]) -> Model:
    return _named(*network())


WITH_TINY_VERSIONS: dict[str, Callable[[bool], Model]] = {
    "detector": _detector,
    "detr": _detr,
    "rt-detr": _rt_detr,
    "swin": _swin,
    "llama": partial(_decoder, "llama", False, 18),
    "llama-opset23": partial(_decoder, "llama", True, 23),
    "whisper-encoder": partial(_whisper, "encoder"),
    "whisper-decoder": partial(_whisper, "decoder"),
    "t5": _t5,
    "lstm": _lstm,
    "silero-vad": _silero,
    "piper": _piper,
    "minilm-float16": _float16,
    "minilm-optimised": partial(_optimised, "minilm", _bert),
}
MODELS: dict[str, Callable[[], Model]] = {
    **{name: partial(model, False) for name, model in WITH_TINY_VERSIONS.items()},
    "minilm": partial(_bert, False),
    "minilm-fused": _fused_minilm,
    "detr-optimised": partial(_optimised, "detr", _detr, False),
    "distilgpt2": partial(_decoder, "gpt2", True, 18, False),
    "wav2vec2": _wav2vec2,
    "vit": lambda: _vision("vit", "ViTForImageClassification", transformers.ViTConfig(num_labels=21), 224, dynamo=True),
    "convnext": partial(_classic, "convnext", "ConvNext", layer_scale_init_value=0.5),
    "mobilenet-v2": partial(_classic, "mobilenet-v2", "MobileNetV2", tf_padding=False),
    "efficientnet-b0": partial(
        _classic, "efficientnet-b0", "EfficientNet", width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280
    ),
    "deeplab-v3": partial(_classic, "deeplab-v3", "MobileViT", "SemanticSegmentation", 256, output_stride=16),
    "segformer": partial(_classic, "segformer", "Segformer", "SemanticSegmentation", 512),
    **{
        name: partial(_single, partial(classifier, name))
        for name in ("resnet50", "squeezenet", "shufflenet", "densenet121", "inception_v2")
    },
    "pp-ocrv4-det": partial(_single, NETWORKS["pp-ocrv4-det"]),
    "pp-ocrv4-rec": lambda: _named(text_recogniser_path(), [photograph(48, 320)], [photograph(48, 173)]),
}
