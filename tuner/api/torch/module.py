"""What `compile` returns for a module or an exported program."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tuner.api.torch.programs import Build, Programs
from tuner.compiled.compiled import Compiled
from tuner.errors import ArgumentError
from tuner.frontends.torch.exported import Exported


class CompiledModule(Compiled):
    """Its other methods are those of the program for contiguous arrays, with the weights as they are at the time."""

    def __init__(self, exported: Exported, build: Build) -> None:
        self._exported, self._build, count = exported, build, len(exported.examples)
        self._programs = Programs(exported.segment, range(count, len(exported.segment.inputs)), build, False)
        self._plain: tuple[Compiled, Compiled] | None = None
        self._programs.bound([*exported.examples, *exported.weights()], needs_arrays=False)

    def __call__(self, *arrays: Any, out: Any = None) -> Any:
        """Given tensors, it returns what the module does. Given NumPy's arrays, it returns an array or a flat tuple."""
        given = self._exported.arrays(arrays)
        if out is None and any(isinstance(x, torch.Tensor) for x in given):
            self._require_shapes(given)
            return self._exported.structured(self._programs([*given, *self._exported.weights()]))
        return self._flat(given, out)

    def _require_shapes(self, given: Sequence[Any]) -> None:
        """A tensor that is not contiguous reaches the program in another shape, so it is checked here."""
        segment = self._exported.segment
        for x, node in zip(given, segment.inputs, strict=False):
            if isinstance(x, torch.Tensor) and not x.is_contiguous() and not segment.specs[node].takes(x.shape):
                raise ArgumentError(f"{node.name} has shape {tuple(x.shape)}; pass shape {segment.specs[node].shape}")

    def _flat(self, given: Sequence[Any], out: Any) -> Any:
        plain = [x.contiguous() if isinstance(x, torch.Tensor) else x for x in given]
        compiled, arrays = self._programs.bound([*plain, *self._exported.weights()])
        return compiled(*arrays, out=out)

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        return self._by_name(feed, lambda *given: self._flat(given, None))

    def _frozen(self, is_exact: bool = False) -> Compiled:
        """A weight that cannot be watched is an input of the usual program, so then another is built."""
        exported = self._exported
        usual, _ = self._programs.bound([*exported.segment.specs.values(), *exported.weights()], needs_arrays=False)
        if len(usual.inputs) == len(exported.examples):
            return usual
        if is_exact or not self._plain or self._plain[0] is not usual:
            self._plain = usual, self._build(*exported.plain_program())
        return self._plain[1]

    def _members(self) -> Any:
        return self._frozen(is_exact=True)._members()

    def __reduce__(self) -> tuple[Any, ...]:
        return self._frozen(is_exact=True).__reduce__()

    def profile(self, *arrays: Any) -> Any:
        return self._frozen().profile(
            *(x.detach().contiguous() if torch.is_tensor(x) else x for x in self._exported.arrays(arrays))
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_plain" not in vars(self):
            raise AttributeError(name)
        return getattr(self._frozen(), name)
