"""One call of an operator, as a command line or a workload file writes it."""

import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tuner import ops
from tuner.backends.ir.sizes.symbols import Dim
from tuner.backends.runtime.device import Array
from tuner.errors import ArgumentError, not_one_of
from tuner.graph.spec import NUMBERS, Spec

_SHORT_KINDS = {"f": "float", "fp": "float", "i": "int", "u": "uint"}
_TENSORS = {
    *("condition", "x", "y", "indices", "updates", "arrays", "w", "scale", "bias", "a", "v", "r", "b"),
    *("grid", "theta", "rois", "batch_indices", "matrix", "boxes", "scores", "segment_ids", "lengths", "signal"),
}
_OWN_TENSORS = {
    "bincount": ["weights"], "stft": ["window"], "reverse_sequence": ["sequence_lens"],
    **{op: ["values"] for op in ("put_along_axis", "fill_diagonal", "sparse_to_dense", "sparse_fill_empty_rows")},
}  # fmt: skip
"""The parameters that are tensors in one operator, and settings in another."""


@dataclass(frozen=True)
class Call:
    """An operator with its inputs and arguments. It is callable on tensors, so it can be traced as a program."""

    op: str
    inputs: tuple[Spec | Array, ...]
    arguments: Mapping[str, object]
    name: str | None = None

    def __post_init__(self) -> None:
        if self.op not in ops.__all__:
            raise not_one_of("the operator", self.op, ops.__all__)
        if getattr(ops, self.op).__module__ == ops.cond.__module__:
            raise ArgumentError(f"{self.op} takes a function; call it in one of your own, and pass FILE.py:FUNCTION")
        parameters = inspect.signature(getattr(ops, self.op)).parameters
        tensors, keywords = self._tensors, [name for name in parameters if name not in (*self._tensors, "attributes")]
        least = sum(parameters[name].default is inspect.Parameter.empty for name in tensors)
        if not least <= len(self.inputs) <= len(tensors) and not (tensors == ["arrays"] and self.inputs):
            counts = f"{least} to " * (least < len(tensors)) + str(len(tensors))
            raise ArgumentError(
                f"{self.op} takes {counts} input{'s' * (len(tensors) != 1)} ({', '.join(tensors)}), "
                f"not {len(self.inputs)}; write each as DTYPE:SHAPE, such as float32:1x3x224x224"
            )
        for name in self.arguments:
            if name not in keywords and "attributes" not in parameters:
                if not keywords:
                    raise ArgumentError(f"{self.op} takes no arguments besides its inputs; remove {name!r}")
                raise not_one_of(f"the {self.op} argument", name, keywords)
        for name in keywords:
            if name not in self.arguments and parameters[name].default is inspect.Parameter.empty:
                raise ArgumentError(f"{self.op} needs the argument {name}; add {name}=...")

    def __call__(self, *tensors: Any) -> Any:
        arguments = dict(self.arguments)
        if isinstance(dtype := arguments.get("dtype"), str):
            arguments["dtype"] = parse_dtype(dtype)
        function = getattr(ops, self.op)
        if self._tensors != ["arrays"]:
            return function(**dict(zip(self._tensors, tensors, strict=False)), **arguments)
        if inspect.signature(function).parameters["arrays"].kind != inspect.Parameter.VAR_POSITIONAL:
            return function(tensors, **arguments)
        first = [arguments.pop("subscripts")] if "subscripts" in arguments else []
        return function(*(",".join(map(str, x)) if isinstance(x, list) else x for x in first), *tensors, **arguments)

    @property
    def _tensors(self) -> list[str]:
        names = inspect.signature(getattr(ops, self.op)).parameters
        is_random = self.op.startswith("random")
        return [name for name in names if (name in _TENSORS and not is_random) or name in _OWN_TENSORS.get(self.op, ())]


def parse_dtype(text: str) -> str:
    """A dtype's NumPy name. It also takes `FLOAT32`, and short forms such as `f32`, `i8` or `u8`, which count bits."""
    name = text.strip().lower()
    if (short := re.fullmatch(r"(fp?|i|u)(\d+)", name)) is not None:
        name = _SHORT_KINDS[short[1]] + short[2]
    if name not in NUMBERS.values():
        raise not_one_of("the dtype", text, NUMBERS.values())
    return name


def parse_input(text: str, folder: Path = Path()) -> Spec | Array:
    """Parses an input: `DTYPE:SHAPE`, or the path of a `.npy` file."""
    if text.lower().endswith(".npy"):
        try:
            with (folder / text).open("rb") as file:
                return np.lib.format.read_array(file, allow_pickle=False)
        except (OSError, ValueError, EOFError, MemoryError) as error:
            raise ArgumentError(f"cannot read {text} as an array: {error}") from None
    dtype, colon, shape = text.partition(":")
    length, separator = r"\s*(?:[0-9]{1,18}|\?|\{[^{}]+\})\s*", "[xX\N{MULTIPLICATION SIGN},]"
    if not colon or not re.fullmatch(rf"\s*|{length}(?:{separator}{length})*", shape):
        raise ArgumentError(
            f"input {text!r} is neither DTYPE:SHAPE, such as float32:1x3x224x224 or int64:1x{{seq}}, nor a .npy file"
        )
    lengths = (each.strip() for each in re.findall(length, shape))
    return Spec([None if n == "?" else Dim(n[1:-1]) if n[0] == "{" else int(n) for n in lengths], parse_dtype(dtype))


def parse_dims(words: Sequence[str]) -> dict[str, Dim]:
    """Parses `NAME=LENGTH,LENGTH`, the typical lengths of an open dimension."""
    dims = {}
    for word in words:
        if not (found := re.fullmatch(r"(.+)=(\s*[0-9]{1,18}\s*(?:,\s*[0-9]{1,18}\s*)*)", word)):
            raise ArgumentError(f"--dim is {word!r}; pass a name and its typical lengths, such as seq=1,128")
        if found[1] in dims:
            raise ArgumentError(f"--dim has {found[1]} twice; give all of its lengths at once, such as seq=1,128")
        dims[found[1]] = Dim(found[1], typical=list(map(int, re.findall("[0-9]+", found[2]))))
    return dims


def _parse_value(text: str) -> object:
    text = text.strip()
    if "," in text or re.fullmatch(r"[(\[].*[)\]]", text):
        return [_parse_value(part) for part in text.strip("()[]").split(",") if part.strip()]
    if re.fullmatch(r"\d+([xX]\d+)+", text):
        return [int(part) for part in text.lower().split("x")]
    for number in (int, float):
        try:
            return number(text)
        except ValueError:
            continue
    return {"true": True, "false": False, "none": None}.get(text.lower(), text)


def parse_words(op: str, words: Sequence[str]) -> Call:
    return Call(op, *parse_arguments(words))


def parse_arguments(words: Sequence[str]) -> tuple[tuple[Spec | Array, ...], dict[str, object]]:
    """Parses inputs and `name=value` arguments, in any order."""
    inputs, arguments = [], {}
    for word in words:
        name, equals, value = word.partition("=")
        if not equals or word.lower().endswith(".npy"):
            inputs.append(parse_input(word))
        elif name in arguments:
            raise ArgumentError(f"{name} is given twice; keep one")
        else:
            arguments[name] = _parse_value(value)
    return tuple(inputs), arguments
