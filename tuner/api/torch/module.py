"""What `compile` returns for a module or an exported program."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tuner.api.snapshots import same_contents
from tuner.api.torch.programs import Build, Programs
from tuner.compiled.compiled import Compiled
from tuner.errors import ArgumentError
from tuner.frontends.torch.exported import Exported


class _Version:
    """The programs of one export of a module."""

    def __init__(self, exported: Exported, build: Build) -> None:
        self.exported, self._build = exported, build
        self._contents = list(map(same_contents, exported.attributes.arrays))
        weights = range(len(exported.examples), len(exported.segment.inputs))
        self._flat = self._shared = Programs(exported.segment, weights, build, False)
        if exported.for_tensors is not exported.segment:
            self._shared = Programs(exported.for_tensors, weights, build, True)
        self._plain: tuple[Compiled, Compiled] | None = None
        self._shared.bound([*exported.examples, *exported.weights()], needs_arrays=False)

    def holds(self) -> bool:
        return not self.exported.attributes.changed() and all(check() for check in self._contents)

    def on_tensors(self, given: Sequence[Any]) -> Any:
        segment = self.exported.segment
        # A tensor that is not contiguous reaches the program in another shape, so it is checked here.
        for x, node in zip(given, segment.inputs, strict=False):
            if isinstance(x, torch.Tensor) and not x.is_contiguous() and not segment.specs[node].takes(x.shape):
                raise ArgumentError(f"{node.name} has shape {tuple(x.shape)}; pass shape {segment.specs[node].shape}")
        values = [*given, *self.exported.weights()]
        return self.exported.structured(values, self._shared(values))

    def on_arrays(self, given: Sequence[Any], out: Any) -> Any:
        plain = [x.contiguous() if isinstance(x, torch.Tensor) else x for x in given]
        compiled, arrays = self._flat.bound([*plain, *self.exported.weights()])
        return compiled(*arrays, out=out)

    def frozen(self, is_exact: bool = False) -> Compiled:
        """A weight that cannot be watched is an input of the usual program, so then another is built."""
        exported = self.exported
        usual, _ = self._flat.bound([*exported.segment.specs.values(), *exported.weights()], needs_arrays=False)
        if len(usual.inputs) == len(exported.examples):
            return usual
        if is_exact or not self._plain or self._plain[0] is not usual:
            self._plain = usual, self._build(*exported.plain_program())
        return self._plain[1]


class CompiledModule(Compiled):
    """Its other methods are those of the program for contiguous arrays, with the module as it is at the time."""

    def __init__(self, exported: Exported, build: Build) -> None:
        self._build, self._lock, self._version = build, threading.Lock(), _Version(exported, build)

    def _current(self) -> _Version:
        with self._lock:
            if not self._version.holds():
                self._version = _Version(self._version.exported.again(), self._build)
            return self._version

    def __call__(self, /, *arrays: Any, out: Any = None, **named: Any) -> Any:
        """Given tensors, it returns what the module does. Given NumPy's arrays, it returns an array or a flat tuple."""
        version = self._current()
        given = version.exported.arrays(arrays, named)
        if out is None and any(isinstance(x, torch.Tensor) for x in given):
            return version.on_tensors(given)
        return version.on_arrays(given, out)

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        version = self._current()
        return version.frozen()._by_name(feed, lambda *given: version.on_arrays(given, None))

    def _members(self) -> Any:
        return self._current().frozen(is_exact=True)._members()

    def __reduce__(self) -> tuple[Any, ...]:
        return self._current().frozen(is_exact=True).__reduce__()

    def profile(self, *arrays: Any) -> Any:
        version = self._current()
        given = version.exported.arrays(arrays, {})
        return version.frozen().profile(*(x.detach().contiguous() if torch.is_tensor(x) else x for x in given))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_version" not in vars(self):
            raise AttributeError(name)
        return getattr(self._current().frozen(), name)
