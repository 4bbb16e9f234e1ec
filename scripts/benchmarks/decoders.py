"""Exports a GPT-2 and a Llama with a key-value cache, through both of PyTorch's exporters. Exports are cached.

As a script, it checks that ONNX Runtime generates the same greedy tokens from each export as transformers does.
"""

import argparse
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from networks import TEXT, cached

Feed = Mapping[str, np.ndarray]
Run = Callable[[Feed], Feed]

_PRETRAINED = {"gpt2": "distilbert/distilgpt2", "llama": "HuggingFaceTB/SmolLM2-135M-Instruct"}


@dataclass(frozen=True)
class Decoder:
    architecture: str
    dynamo: bool
    tiny: bool  # two seeded layers of width 64, whose tokens are bytes
    opset: int = 18

    @property
    def name(self) -> str:
        exporter = "torchscript" if not self.dynamo else "dynamo" if self.opset == 18 else f"opset{self.opset}"
        return f"{'tiny-' * self.tiny}{self.architecture}-{exporter}"

    def path(self) -> Path:
        return cached(f"decoders/{self.name}", lambda path: _export(self.module(), path, self.dynamo, self.opset))

    def module(self) -> Any:
        import torch
        from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig

        if not self.tiny:
            return AutoModelForCausalLM.from_pretrained(_PRETRAINED[self.architecture], dtype=torch.float32).eval()
        # With the default range of weights, the model repeats one token whatever came before.
        shared = {"vocab_size": 256, "initializer_range": 0.2, "bos_token_id": None, "eos_token_id": None}
        shared |= {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4}
        if self.architecture == "gpt2":
            config = GPT2Config(**shared)
        else:
            config = LlamaConfig(num_key_value_heads=2, intermediate_size=160, **shared)
        torch.manual_seed(0)
        return AutoModelForCausalLM.from_config(config).eval()

    def prompt(self) -> list[int]:
        from huggingface_hub import hf_hub_download
        from tokenizers import Tokenizer

        if self.tiny:
            return list(TEXT[:40].encode())
        tokenizer = Tokenizer.from_file(hf_hub_download(_PRETRAINED[self.architecture], "tokenizer.json"))
        # The text starts again, so the model copies it from its cache. Otherwise GPT-2 generates only line breaks.
        return tokenizer.encode(TEXT + TEXT[: TEXT.index(",")]).ids


DECODERS = {
    decoder.name: decoder
    for tiny in (True, False)
    for architecture in _PRETRAINED
    for decoder in (Decoder(architecture, False, tiny), Decoder(architecture, True, tiny))
}


def _export(model: Any, path: Path, dynamo: bool, opset: int) -> None:
    """The inputs and outputs are named as Optimum names them."""
    import torch
    from transformers import DynamicCache

    class WithCache(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, input_ids: Any, attention_mask: Any, position_ids: Any, past: list[Any]) -> tuple[Any, ...]:
            cache = DynamicCache()
            for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
                cache.update(keys, values, layer)
            logits = self.model(
                input_ids, attention_mask=attention_mask, position_ids=position_ids, past_key_values=cache
            ).logits
            return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))

    config = model.config
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    parts = [f"{layer}.{part}" for layer in range(config.num_hidden_layers) for part in ("key", "value")]
    batch, sequence, past = 2, 5, 7  # torch.export fixes an example length of 0 or 1
    example = (
        torch.ones(batch, sequence, dtype=torch.int64),
        torch.ones(batch, past + sequence, dtype=torch.int64),
        torch.arange(past, past + sequence).repeat(batch, 1),
        [torch.zeros(batch, heads, past, config.hidden_size // config.num_attention_heads) for _ in parts],
    )
    new, total = {0: "batch", 1: "sequence"}, {0: "batch", 1: "total"}
    cached = {f"past_key_values.{part}": {0: "batch", 2: "past"} for part in parts}
    inputs = {"input_ids": new, "attention_mask": total, "position_ids": new, **cached}
    outputs = {"logits": new, **{f"present.{part}": {0: "batch", 2: "total"} for part in parts}}
    axes = {"dynamic_shapes": (new, total, new, [*cached.values()])} if dynamo else {"dynamic_axes": inputs | outputs}
    names = {"input_names": [*inputs], "output_names": [*outputs]}
    with torch.no_grad():
        torch.onnx.export(WithCache().eval(), example, path, dynamo=dynamo, opset_version=opset, **names, **axes)


def empty_cache(path: Path) -> Feed:
    """The past keys and values of one sequence that has no tokens yet."""
    inputs = onnx.load(path, load_external_data=False).graph.input
    shapes = {each.name: [n.dim_value for n in each.type.tensor_type.shape.dim] for each in inputs[3:]}
    return {name: np.zeros((1, heads, 0, width), "float32") for name, (_, heads, _, width) in shapes.items()}


def generate(run: Run, prompt: list[int], cache: Feed, count: int) -> list[int]:
    """Greedy decoding from an empty cache. It does not stop at an end-of-text token."""
    tokens, past = list(prompt), 0
    for _ in range(count):
        feed = {
            "input_ids": np.array([tokens[past:]], "int64"),
            "attention_mask": np.ones((1, len(tokens)), "int64"),
            "position_ids": np.arange(past, len(tokens), dtype="int64")[None],
        }
        results, past = run({**feed, **cache}), len(tokens)
        cache = {name: results[name.replace("past_key_values", "present")] for name in cache}
        tokens.append(int(results["logits"][0, -1].argmax()))
    return tokens[len(prompt) :]


def on_onnxruntime(path: Path, threads: int) -> Run:
    """A session that takes and returns dicts, as `Compiled.run` does."""
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = threads, 4
    session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda feed: dict(zip(names, session.run(names, feed), strict=True))


def _on_transformers(model: Any, prompt: list[int], count: int) -> list[int]:
    import torch

    ids = torch.tensor([prompt])
    settings = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **settings)[0, len(prompt) :].tolist()


def main() -> None:
    import torch

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=DECODERS, default=DECODERS)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    for name in options.only:
        decoder = DECODERS[name]
        path, prompt = decoder.path(), decoder.prompt()
        tokens = generate(on_onnxruntime(path, options.threads), prompt, empty_cache(path), options.tokens)
        if tokens != (expected := _on_transformers(decoder.module(), prompt, options.tokens)):
            raise SystemExit(f"{name}: ONNX Runtime generates {tokens}, but transformers generates {expected}")
        print(f"{path}: the same {len(tokens)} tokens as transformers, {len(set(tokens))} distinct", flush=True)


if __name__ == "__main__":
    main()
