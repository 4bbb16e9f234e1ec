"""Writes docs/reference.md from the operators' docstrings."""

import inspect
import itertools
import textwrap
from collections.abc import Iterable
from pathlib import Path

from tuner import ops
from tuner.frontends.numpy import table as numpy
from tuner.frontends.onnx import operators as onnx
from tuner.frontends.tensorflow import operators as tensorflow
from tuner.frontends.torch import layers, pointwise, recurrent, tensors
from tuner.templates.operators.ufuncs import DEFINITIONS

PATH = Path(__file__).parents[2] / "docs" / "reference.md"
_SECTIONS = {
    "resizing": "Resizing",
    "sampling": "Sampling",
    "selecting": "Selecting",
    "arithmetic": "Arithmetic",
    "trigonometry": "Trigonometric and hyperbolic functions",
    "logic": "Comparison and logic",
    "transforming": "Dtypes and shapes",
    "joining": "Joining and repeating",
    "indexing": "Indices",
    "scattering": "Scatters",
    "rearranging": "Rolls, windows, diagonals and sequences",
    "sparse": "Sparse tensors",
    "ordering": "Order",
    "counting": "Ranges, triangles and running totals",
    "reducing": "Reductions",
    "contracting": "Products and convolutions",
    "quantising": "Quantisation",
    "summation": "Einstein summation",
    "fourier": "Fourier transforms",
    "pooling": "Pooling",
    "recurrent": "Recurrent layers",
    "control": "Branches and loops",
    "random": "Random numbers",
}
_HEAD = """# Operator reference

Everything in `tuner.ops`. [Operators](operators.md) has what they share, and the details of resize.
`scripts/upkeep/write_reference.py` generates this page from the docstrings, whose examples the tests run.
"""
_DEFINED = """Any operator that ONNX defines as a function of these is imported too. Among them are Attention,
RotaryEmbedding, CenterCropPad, the window functions and the losses.
"""


def entry(function: object) -> str:
    assert inspect.isfunction(function)
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    text, example = inspect.cleandoc(function.__doc__ or "").split("\n\n>>> ", 1)
    name = function.__name__
    if (definition := DEFINITIONS.get("power" if name == "pow" else name)) and any(definition.ulps):
        single, double = definition.ulps
        text += f"\n\nError bound: 1 ulp in float16, {single} in float32 and {double} in float64."
    call = f"{name}{inspect.Signature(bare)}"
    return f"### {name}\n\n`{call}`\n\n{text}\n\n```pycon\n>>> {example}\n```\n"


def _listed(title: str, names: Iterable[str]) -> str:
    return textwrap.fill(f"**{title}:** {', '.join(sorted(names))}.", 120) + "\n"


def page() -> str:
    functions = dict.fromkeys(getattr(ops, name) for name in ops.__all__)
    order = {f"tuner.ops.{module}": title for module, title in _SECTIONS.items()}
    ordered = sorted(functions, key=lambda each: (list(order).index(each.__module__), each.__name__))
    parts = [_HEAD]
    for module, members in itertools.groupby(ordered, lambda each: each.__module__):
        parts += [f"## {order[module]}\n", *map(entry, members)]
    parts.append("## Imported operators\n")
    fused = [name.removeprefix("com.microsoft.") for name in onnx.FUSED]
    lists = {"ONNX": onnx.OPERATORS.keys() - onnx.FUSED, "ONNX Runtime's fused operators": fused}
    parts += itertools.starmap(_listed, (lists | {"TensorFlow": tensorflow.OPERATORS}).items())
    parts += [_DEFINED, "## NumPy and PyTorch\n"]
    aten = layers.LAYERS | pointwise.POINTWISE | pointwise.COMPARISONS | recurrent.RECURRENT | tensors.TENSORS
    lists = {
        "Ufuncs of NumPy and scipy.special": list(numpy.UFUNCS),
        "NumPy's other functions": [each.__name__ for each in numpy.FUNCTIONS],
        "ATen, after decomposition": {f"`{name.partition('.')[0]}`" for name in aten},
    }
    parts += itertools.starmap(_listed, lists.items())
    return "\n".join(parts)


if __name__ == "__main__":
    PATH.write_text(page())
