"""A model that has been read from a file, and how the inputs that it declares are bound."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tuner.backends.ir.sizes.symbols import Dim, Symbolic
from tuner.backends.ir.sizes.user_code import tracing_user
from tuner.backends.runtime.memory import is_on_device
from tuner.compiled.arguments import checked_argument
from tuner.errors import ArgumentError, ArgumentTypeError, ModelError, TunerError, not_one_of
from tuner.graph.spec import Spec, as_array, is_python_number, nested
from tuner.graph.tensor import Tensor, Tracer
from tuner.graph.tracing import tracing

MAX_MODEL_NODES = 100_000
"""Most of a model's nodes are constants and shape arithmetic, which leave no operation in the program."""

Build: TypeAlias = Callable[[Mapping[str, Tensor]], list[Tensor]]
"""Builds a model's graph: takes the inputs by name, and returns a tensor for each output."""


class Declared(NamedTuple):
    name: str
    shape: tuple[int | str | None, ...] | None  # a name stands for one length throughout the model; None for any
    dtype: np.dtype[Any]
    has_default: bool = False  # an initializer, which is a constant unless the input is given

    def open_shape(self) -> list[Any]:
        return [Dim(n) if isinstance(n, str) else n for n in self.shape or ()]

    def __str__(self) -> str:
        lengths = ["..."] if self.shape is None else ["?" if n is None else str(n) for n in self.shape]
        return f"{self.name!r} {self.dtype}:{'x'.join(lengths)}"


@dataclass(frozen=True)
class Model:
    source: str  # for messages
    declared: tuple[Declared, ...]
    build: Build
    outputs: tuple[str, ...]
    pins_lengths: bool = False  # see `Pins`

    @property
    def inputs(self) -> tuple[Declared, ...]:
        """The inputs that must be given."""
        return tuple(each for each in self.declared if not each.has_default)

    def overriding(self, names: Collection[str]) -> "Model":
        """The same model, in which these inputs must be given even if they have defaults."""
        declared = (each._replace(has_default=False) if each.name in names else each for each in self.declared)
        return replace(self, declared=tuple(declared))

    def taking(self, count: int) -> "Model":
        """The model for `count` positional inputs. Those beyond the required ones override the first defaults."""
        optional = [each.name for each in self.declared if each.has_default]
        return self.overriding(optional[: max(0, count - len(self.inputs))])

    def __call__(self, *tensors: Tensor) -> Any:
        names = tuple(each.name for each in self.inputs)
        with tracing_user(None):
            results = self.build({name: +x for name, x in zip(names, tensors, strict=True)})
        return results[0] if len(self.outputs) == 1 else tuple(results)

    def fitted(self, graph: Tracer, given: Sequence[Any]) -> list[Tensor]:
        """The inputs as tensors of a graph. Open lengths are checked against the declared ones at the call."""
        tensors, symbols = [], dict[str, Any]()
        for value, declared in zip(given, self.inputs, strict=True):
            if is_python_number(value) or (isinstance(value, list | tuple) and not nested(value, Tensor | Symbolic)):
                value = checked_argument(value, Spec(np.shape(value), declared.dtype), declared.name)
            x = graph.tensor(value, declared.name)
            x = x.astype(declared.dtype) if x.was_number and np.can_cast(x.dtype, declared.dtype, "same_kind") else x
            message = f"{x.spec} was given, but {self.source} takes {declared}"
            if x.dtype != declared.dtype:
                raise ArgumentTypeError(f"{message}; cast it")
            wanted = x.shape if declared.shape is None else declared.shape
            graph.require(-abs(len(wanted) - x.ndim), message.__str__)
            pairs = (
                (symbols.setdefault(n, m) if isinstance(n, str) else m if n is None else n, m)
                for n, m in zip(wanted, x.shape, strict=True)
            )
            tensors.append(
                Tensor(
                    graph,
                    x.with_shape(tuple(graph.common_length(pair, message.__str__) for pair in pairs)).number,
                    x.dtype,
                )
            )
        return tensors

    def bind(self, given: Sequence[Any]) -> list[Any]:
        """A spec or an array for each input, checked against what the model declares."""
        listed = ", ".join(map(str, self.inputs))
        if not given:
            if any(each.shape is None for each in self.inputs):
                raise ArgumentError(f"{self.source} leaves some ranks open; give an input for each of: {listed}")
            return [Spec(each.open_shape(), each.dtype) for each in self.inputs]
        if len(given) != len(self.inputs):
            raise ArgumentTypeError(
                f"{len(given)} inputs were given, but {self.source} takes {len(self.inputs)}: {listed}"
            )
        bound, symbols = [], dict[str, Any]()
        for value, declared in zip(given, self.inputs, strict=True):
            if isinstance(value, list | tuple) or is_python_number(value):
                value = checked_argument(value, Spec(np.shape(value), declared.dtype), declared.name)
            if not isinstance(value, Spec):
                value = Spec(value.shape, value.dtype) if is_on_device(value) else as_array(value, declared.name)
            spec = Spec(value.shape, value.dtype)
            if spec.dtype != declared.dtype:
                raise ArgumentTypeError(f"{spec} was given, but {self.source} takes {declared}; cast it")
            shape = spec.shape if declared.shape is None else declared.shape
            if len(shape) != len(spec.shape) or any(
                isinstance(n, int) and n != m for n, m in zip(shape, spec.shape, strict=True)
            ):
                raise ArgumentError(f"{spec} was given, but {self.source} takes {declared}")
            if None in spec.shape and declared.shape is not None:  # the model names these lengths
                pairs = zip(declared.open_shape(), spec.shape, strict=True)
                value = spec = Spec([symbols.get(str(own), own) if n is None else n for own, n in pairs], spec.dtype)
            for symbol, length in zip(shape, spec.shape, strict=True):
                if isinstance(symbol, str) and symbols.setdefault(symbol, length) != length:
                    raise ArgumentError(
                        f"{spec} was given for {declared}, but {symbol!r} is {symbols[symbol]} elsewhere"
                    )
            bound.append(value)
        return bound


class ModelFunction:
    """A model as `jit` calls it: with its inputs in order or by name, while a graph is traced."""

    def __init__(self, model: Model) -> None:
        self.model, self.__name__ = model, model.source

    def __call__(self, /, *given: Any, **named: Any) -> Any:
        graph, model = tracing.get(), self.model.taking(len(given)).overriding(named)
        assert graph
        later = [each.name for each in model.inputs[len(given) :]]
        if len(given) > len(model.inputs) or sorted(later) != sorted(named):
            counted, listed = (
                " and ".join([f"{len(given)} inputs", *map(repr, named)]),
                ", ".join(map(str, model.inputs)),
            )
            raise ArgumentTypeError(f"{counted} were given, but {model.source} takes {len(model.inputs)}: {listed}")
        with tracing_user(None):
            return model(*model.fitted(graph, [*given, *(named[name] for name in later)]))


def chosen_outputs(wanted: Any, outputs: Sequence[str], others: Collection[str] = ()) -> list[str]:
    """Checks the option `outputs`. It may name the program's own `outputs`, and `others`."""
    if not isinstance(wanted, list | tuple) or not all(isinstance(name, str) for name in wanted):
        raise ArgumentTypeError(f"outputs is {wanted!r:.60}; pass a list of names, such as {list(outputs[:1])}")
    if not wanted or len(set(wanted)) < len(wanted):
        raise ArgumentError(f"outputs is {wanted!r:.60}; name at least one, and each once")
    for name in wanted:
        if name not in outputs and name not in others:
            raise not_one_of("the output", name, outputs)
    return list(wanted)


def refuse_huge(source: str, nodes: int) -> None:
    if nodes > MAX_MODEL_NODES:
        raise ModelError(f"{source} has {nodes:,} nodes, and the limit is {MAX_MODEL_NODES:,}")


def refuse_unsupported(source: str, operators: Iterable[str]) -> None:
    """Raises one error that lists all unsupported operators, if any. `operators` has an entry for each such node."""
    if counts := Counter(operators):
        listed = ", ".join(f"{name!r} ({count} node{'s' * (count > 1)})" for name, count in sorted(counts.items()))
        raise ModelError(f"{source} has operators that are not supported: {listed}")


@contextmanager
def blaming(source: str, part: str) -> Iterator[None]:
    """Turns an error into a ModelError that names this part of the model. A malformed part may raise anything."""
    try:
        yield
    except (TunerError, ArithmeticError, AttributeError, LookupError, MemoryError, TypeError, ValueError) as error:
        cause = error if isinstance(error, TunerError) else f"it is malformed ({type(error).__name__}: {error})"
        raise ModelError(f"{source}, {part}: {cause}") from error
