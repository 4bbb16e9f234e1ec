"""Notices when a module is no longer the one that was exported: a layer, a hook or a plain attribute has changed."""

from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import chain
from logging import Logger
from operator import attrgetter, is_
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from tuner.errors import ModelError

_MEMBERS = ("_modules", "_parameters", "_buffers")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_UNREAD = vars(torch.nn.Module()).keys() - {*_MEMBERS, *_HOOKS, "training"}
"""What every module has, and inference does not read."""
_DEEPEST = 2
"""Objects other than modules, such as a config, are followed this far: one may lead to the whole application."""
_KIND = attrgetter("shape", "dtype")
_ABSENT = object()


class _Holder(NamedTuple):
    path: str  # it ends in a dot if the items are attributes
    live: Any  # a dict, a list, a deque or a set
    before: dict[Any, Any]
    ignored: Collection[str]


class Attributes:
    """A snapshot of what a module holds. Of a tensor it has the identity, shape and dtype, but not the values."""

    def __init__(self, module: torch.nn.Module | None) -> None:
        self.arrays = list[np.ndarray]()
        self._holders, self._views, self._tensors = list[_Holder](), list[Collection[Any]](), dict[str, torch.Tensor]()
        self._visit(module, "self", 0, set())
        self._kinds = list(map(_KIND, self._tensors.values()))
        self._note_items()

    def _visit(self, value: Any, path: str, depth: int, seen: set[int]) -> None:
        if id(value) in seen or isinstance(value, type | FunctionType | ModuleType | Logger):
            return
        seen.add(id(value))
        if isinstance(value, torch.Tensor):
            if not (torch.nn.parameter.is_lazy(value) or value.is_nested):
                self._tensors[path] = value
        elif isinstance(value, np.ndarray):
            self.arrays.append(value)
        elif isinstance(value, tuple):
            for position, item in enumerate(value):
                self._visit(item, f"{path}[{position}]", depth, seen)
        elif isinstance(value, torch.nn.Module):
            own: Any = vars(value)
            for name in _MEMBERS:
                self._hold(own[name], f"{path}.", 0, seen)
            self._views += [own[name].keys() for name in _HOOKS]
            self._holders += [_Holder(f"{path}.{name}", own[name], dict(own[name]), ()) for name in _HOOKS]
            self._hold(own, f"{path}.", 0, seen, {*_UNREAD, *_MEMBERS, *_HOOKS, *_derived(value)})
        elif isinstance(value, dict | list | deque | set):
            self._views += [value] * isinstance(value, dict)
            self._hold(value, path, depth, seen)
        elif depth < _DEEPEST and isinstance(own := getattr(value, "__dict__", None), dict):
            self._hold(own, f"{path}.", depth + 1, seen)

    def _hold(self, live: Any, path: str, depth: int, seen: set[int], ignored: Collection[str] = ()) -> None:
        self._holders.append(holder := _Holder(path, live, _items(live), ignored))
        self._views.append(live.values() if isinstance(live, dict) else live)
        for key, item in holder.before.items():
            if key not in ignored and not isinstance(item, int | float | str | None):
                self._visit(item, _named(path, key), depth, seen)

    def _note_items(self) -> None:
        self._lengths, self._filled = list(map(len, self._views)), list(filter(len, self._views))
        self._flat = list(chain.from_iterable(self._filled))

    def changed(self) -> str | None:
        """The name of something that has changed."""
        if (kinds := list(map(_KIND, self._tensors.values()))) != self._kinds:
            return next(path for path, a, b in zip(self._tensors, kinds, self._kinds, strict=True) if a != b)
        if list(map(len, self._views)) == self._lengths and all(map(is_, chain(*self._filled), self._flat)):
            return None
        for path, live, before, ignored in self._holders:
            now = _items(live)
            for key in before | now:
                if key not in ignored and not _is_same(now.get(key, _ABSENT), before.get(key, _ABSENT)):
                    return _named(path, key)
            if not ignored and list(now) != list(before):
                return _named(path, next(iter(now)))
        self._note_items()
        return None

    def restore(self) -> None:
        for _, live, before, _ in self._holders:
            if len(now := _items(live)) != len(before) or any(now.get(key) is not x for key, x in before.items()):
                live.clear()
                if isinstance(live, dict):
                    live.update(before)
                else:
                    (live.update if isinstance(live, set) else live.extend)(before.values())


def _named(path: str, key: object) -> str:
    return f"{path}{key}" if path.endswith(".") else f"{path}[{key!r}]"


def _items(live: Any) -> dict[Any, Any]:
    return dict(live.items() if isinstance(live, dict) else enumerate(live))


def _is_same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(_is_same, a, b))
    return isinstance(a, int | float | str | torch.device) and repr(a) == repr(b)


def _derived(module: torch.nn.Module) -> list[str]:
    """What PyTorch works out again from the parameters before each call: for an RNN, `weight_norm` or pruning."""
    hooks = [hook for hook in module._forward_pre_hooks.values() if type(hook).__module__.startswith("torch.nn.")]
    names = [getattr(hook, "name", None) or getattr(hook, "_tensor_name", "") for hook in hooks]
    return names + ["_flat_weights", "_flat_weight_refs"] * isinstance(module, torch.nn.RNNBase)


@contextmanager
def left_unchanged(module: torch.nn.Module) -> Iterator[None]:
    """For exporting, which drops what `forward` assigns, and leaves the module with copies of its lists and dicts."""
    original, entered, assigned = Attributes(module), list[Attributes](), list[str | None]()
    try:
        with (
            module.register_forward_pre_hook(lambda *_: entered.append(Attributes(module)), prepend=True),
            module.register_forward_hook(lambda *_: assigned.append(entered.pop().changed())),
        ):
            yield
    finally:
        original.restore()
    if name := next(filter(None, assigned), None):
        raise ModelError(
            f"the module changes {name} when it runs, which a compiled one would not; use torch.compile, "
            "or call the module once first if that only fills a cache"
        )
