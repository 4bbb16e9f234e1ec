"""The base classes of operators and templates that are defined outside the project."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tuner.api.fingerprint import fingerprint
from tuner.backends.ir.builder import Builder
from tuner.backends.ir.grammar import Expr
from tuner.backends.ir.sizes.user_code import tracing_user
from tuner.backends.runtime.device import Array, Device
from tuner.errors import ArgumentTypeError
from tuner.graph.operations.arguments import broadcast, require_numbers
from tuner.graph.operations.arithmetic import promoted
from tuner.graph.spec import Spec, is_python_number
from tuner.graph.tensor import Tensor
from tuner.ops.eager import as_operand, as_operand_or_number, dispatch
from tuner.ops.opening import Fixed
from tuner.templates.custom.schedule import Operand
from tuner.templates.operators.custom import CustomElementwise, CustomTemplate
from tuner.templates.scheduling.space import Pick


class _Definition:
    tolerance = 1e-5
    """The largest error allowed in a float, as a fraction of the largest magnitude in the result."""

    def reference(self, *arrays: Any) -> Array:
        """Computes the operator in NumPy. Every candidate is checked against this."""
        raise self._missing("reference")

    def _missing(self, method: str) -> ArgumentTypeError:
        return ArgumentTypeError(f"{type(self).__name__} has no method `{method}`; define it (see docs/templates.md)")

    def _fields(self) -> tuple[str, str, str, str, Any]:
        """The operator's fields. The instance's attributes are its parameters, copied so that later edits are safe."""
        kept = copy.deepcopy(self)
        parameters = " ".join(f"{name}={_parameter_text(value)}" for name, value in sorted(vars(kept).items()))
        code = fingerprint(type(self), skips_logs=True)
        return type(self).__name__, parameters, code, fingerprint(type(self)), kept


class Elementwise(_Definition):
    """An operator on each element, which fuses like the built-in ones. Call an instance on arrays or tensors.

    The operands broadcast and are promoted to one dtype, which is also the result's.
    """

    def compute(self, k: Builder, *values: Any) -> Expr:
        """Builds the result in IR, from a vector of each operand. float16 operands arrive as float32."""
        raise self._missing("compute")

    def __call__(self, *operands: Any) -> Any:
        as_given = as_operand if all(map(is_python_number, operands)) else as_operand_or_number
        return _call(_elementwise, operands, as_given, CustomElementwise(*self._fields()))


class Template(_Definition):
    """An operator with its own knobs and schedule. Call an instance on arrays or tensors."""

    takes_open_lengths = False
    """If set, shapes may hold size expressions, and one kernel must be right for all of their values.

    Otherwise `knobs` and `schedule` see integers, and each shape is compiled when it comes.
    """

    def result(self, *inputs: Any) -> Spec:
        """The shape and dtype of the result, from a `Spec` of each input. By default they are the first input's."""
        first: Spec = inputs[0]
        return first

    def knobs(self, pick: Pick, device: Device, output: Operand, *inputs: Any) -> Any:
        """Picks each knob in turn, and returns whatever `schedule` needs of them."""
        raise self._missing("knobs")

    def schedule(self, k: Builder, knobs: Any, output: Operand, *inputs: Any) -> None:
        """Builds the kernel."""
        raise self._missing("schedule")

    def __call__(self, *inputs: Any) -> Any:
        return _call(_template, inputs, as_operand, CustomTemplate(*self._fields()))


def _parameter_text(value: object) -> str:
    """A parameter as text that is the same in every process, and differs between values."""
    if isinstance(value, bool | int | float | str | np.generic):
        return repr(value)
    return f"#{fingerprint(value)[:12]}"


def _call(build: Callable[..., Tensor], inputs: Sequence[Any], as_given: Any, op: Any) -> Any:
    if not inputs:
        raise ArgumentTypeError(f"{op.name} was called with no input; pass one at least")
    operands = {f"input {n}": as_given(x, f"input {n}") for n, x in enumerate(inputs)}
    is_open = getattr(op.definition, "takes_open_lengths", True)
    return dispatch(op.name, build, operands, op, fixed=Fixed(() if is_open else tuple(operands)))


def _elementwise(*given: Any) -> Tensor:
    *operands, op = given
    tensors = promoted(operands)
    shape = broadcast(tensors[0].graph, **{f"input {number}": x.shape for number, x in enumerate(tensors)})
    result: Tensor = tensors[0].derived(op, tensors, shape, tensors[0].dtype)
    return result


def _template(*given: Any) -> Tensor:
    *inputs, op = given
    graph, specs = inputs[0].graph, [Spec(x.shape, require_numbers(x.dtype, "an input")) for x in inputs]
    with tracing_user(graph):
        spec = op.definition.result(*specs)
    if not isinstance(spec, Spec) or None in spec.shape:
        raise ArgumentTypeError(f"{op.name}.result returned {spec!r:.60}; return a tuner.Spec with every length")
    for length in spec.shape:
        graph.require(length, lambda: f"{op.name}.result gives shape {spec.shape}, with a negative length")
    op = dataclasses.replace(op, dtype=require_numbers(spec.dtype, "the result").name)
    result: Tensor = graph.add(op, inputs, spec.shape, spec.dtype)
    return result
