"""A module or an exported program, as one segment."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.utils import _pytree as pytree

from tuner.backends.ir.sizes.lengths import estimate
from tuner.backends.ir.sizes.symbols import Dim
from tuner.errors import ArgumentError, ArgumentTypeError, ModelError, TunerError
from tuner.frontends.torch.aliases import shared_views, take
from tuner.frontends.torch.attributes import Attributes, left_unchanged
from tuner.frontends.torch.decomposition import decompositions, kept_whole
from tuner.frontends.torch.layouts import PLAIN, Layout
from tuner.frontends.torch.nodes import DTYPES, refusal
from tuner.frontends.torch.parameters import Parameters
from tuner.frontends.torch.segment import Segment
from tuner.frontends.torch.sizes import expression, length_of
from tuner.frontends.torch.weights import watched
from tuner.graph.dims import Dims, with_dims
from tuner.graph.spec import Spec, as_array

_TORCH_DTYPES = {dtype: each for each, dtype in DTYPES.items()}


def is_array(value: object) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray | Spec)


class Exported:
    def __init__(self, source: Any, given: Sequence[Any], dims: Dims = None) -> None:
        """`given` are the module's arguments, where specs may stand for tensors. An exported program needs none."""
        leaves, module = pytree.tree_leaves(list(given)), source if isinstance(source, torch.nn.Module) else None
        specs = with_dims(
            [_spec_of(x) for x in leaves if is_array(x)], [""] * sum(map(is_array, leaves)), dims if given else None
        )
        program = _decomposed(_loaded(source) if module is None else _export(module, given, specs))
        self.attributes, self.again = Attributes(module), partial(Exported, source, given, dims)
        placeholders = [node for node in program.graph.nodes if node.op == "placeholder"]
        kinds = dict(zip(placeholders, program.graph_signature.input_specs, strict=True))
        arguments = [node for node in placeholders if kinds[node].kind == InputKind.USER_INPUT]
        arrays = [node for node in arguments if torch.is_tensor(node.meta["val"])]
        self._parameters = Parameters(program, module)
        self._settings = [None if node in arrays else [node.meta["val"]] for node in arguments]
        if not given:
            found = dict[str, Dim]()
            values = [node.meta["val"] for node in arrays]
            specs = [Spec([length_of(n, found) for n in x.shape], _spec_of(x, ()).dtype) for x in values]
            specs = with_dims(specs, [node.name for node in arrays], dims)
        self.examples = self.arrays(given, {}) if given else specs
        for node, spec in zip(arrays, specs, strict=True):
            _require_fit(node, spec)
        weights = [node for node in placeholders if node not in arguments]
        self._lookups = [_lookup(program, str(kinds[node].target)) for node in weights]
        *nodes, output = (node for node in program.graph.nodes if node.op != "placeholder")
        outputs = [each for each in output.args[0] if isinstance(each, Node)]
        self.segment = self.for_tensors = Segment(
            nodes, [*arrays, *weights], outputs, dict(zip(arrays, specs, strict=True)), _guards(program)
        )
        self._views = shared_views(output, with_inputs=True)
        self._results, self._structure = list(output.args[0]), program.call_spec.out_spec
        read = dict.fromkeys(each for user in (*self._views, output) for each in user.all_input_nodes)
        self._passed = {node: n for n, node in enumerate(self.segment.inputs) if node in read}
        if self._views:  # then the program for tensors stops at their bases
            computed = set(nodes)
            self.for_tensors = replace(self.segment, outputs=[each for each in read if each in computed] or outputs)

    def arrays(self, given: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        """The arrays among a call's arguments. Any other argument must have the value that it was exported with."""
        if not named and len(given) == self._settings.count(None) and all(map(is_array, given)):
            return list(given)
        leaves = self._parameters.leaves(given, named)
        for position, (value, setting) in enumerate(zip(leaves, self._settings, strict=True)):
            if is_array(value) != (setting is None) or (setting and value != setting[0]):
                wanted = repr(setting[0]) if setting else "a tensor"
                raise ArgumentError(f"input {position} is {value!r:.40}; pass {wanted}, or compile for that value")
        return list(filter(is_array, leaves))

    def weights(self) -> list[torch.Tensor]:
        return [lookup() for lookup in self._lookups]

    def structured(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> Any:
        """What the module returns, in its tuples, dicts and classes, from the inputs and outputs of `for_tensors`."""
        values = dict(zip(self.for_tensors.outputs, outputs, strict=True))
        values |= {node: torch.as_tensor(inputs[position]) for node, position in self._passed.items()}
        take(self._views, values)
        leaves = [values[each] if isinstance(each, Node) else each for each in self._results]
        return pytree.tree_unflatten(leaves, self._structure)

    def programs(self) -> list[tuple[Callable[..., Any], list[Any]]]:
        """With their inputs: what `compile` runs for the examples and, if that differs, what `torch.compile` does."""
        values, is_open = [*self.examples, *self.weights()], self.segment.is_open
        are_constant = [False] * len(self.examples) + watched(self.weights())
        given = [n for n, is_constant in enumerate(are_constant) if not is_constant]
        layouts = {n: Layout.of(values[n], is_open) for n in given}
        programs = []
        ways = (self.segment, False), (self.for_tensors, any(self.for_tensors.output_orders))
        for segment, keeps_strides in dict.fromkeys(ways):
            function, inputs = segment.program(values, layouts, keeps_strides)
            if not (is_open or any(isinstance(x, Spec) for x in self.examples)):
                inputs = [array for n in given for array in layouts[n].arrays(values[n], False)]
            programs.append((function, inputs))
        return programs

    def plain_program(self) -> tuple[Callable[..., Any], list[Spec]]:
        """For contiguous arrays, with the weights as they are now."""
        return self.segment.program(
            [*self.examples, *self.weights()], dict.fromkeys(range(len(self.examples)), PLAIN), False
        )


def _spec_of(x: Any, shape: Any = None) -> Spec:
    if what := refusal(x):
        raise ArgumentTypeError(f"{what} is not supported; use torch.compile, which leaves it to PyTorch")
    return Spec(tuple(x.shape) if shape is None else shape, DTYPES[x.dtype] if torch.is_tensor(x) else x.dtype)


def _export(module: torch.nn.Module, given: Sequence[Any], specs: Sequence[Spec]) -> ExportedProgram:
    if not given:
        raise ArgumentTypeError("a module has no shapes of its own; give an example or a Spec for each of its inputs")
    remaining = iter(specs)
    shapes: Any = torch.export.ShapesCollection()

    def example(x: Any) -> Any:
        if not is_array(x):
            return x
        spec = next(remaining)
        if not isinstance(x, Spec):
            return x if isinstance(x, torch.Tensor) else torch.tensor(as_array(x, "an input").copy())
        # PyTorch would take a length below 2 for a constant.
        zeros = torch.zeros(
            [n if isinstance(n, int) else max(2, estimate(n)) for n in spec.shape], dtype=_TORCH_DTYPES[spec.dtype]
        )
        shapes[zeros] = {axis: torch.export.Dim.DYNAMIC for axis, n in enumerate(spec.shape) if not isinstance(n, int)}
        return zeros

    examples = tuple(pytree.tree_map(example, list(given)))
    try:
        with torch.no_grad(), kept_whole(is_export=True), left_unchanged(module), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The tensor attributes? .* assigned during export")
            return torch.export.export(module, examples, dynamic_shapes=shapes if len(shapes) else None)
    except TunerError:
        raise
    except Exception as error:  # the user's code may raise anything
        cause = str(error).strip().partition("\n\n")[0]
        raise ModelError(
            f"torch.export cannot export the module ({type(error).__name__}: {cause}); try torch.compile"
        ) from error


def _loaded(source: Any) -> ExportedProgram:
    if not isinstance(source, str | os.PathLike):
        return source
    try:
        with Path(source).open("rb") as file:
            program = torch.export.load(file)
        for weight in (*program.state_dict.values(), *program.constants.values()):
            weight.data = weight.data.clone()  # into memory that can be watched
        return program
    except OSError as error:
        raise ModelError(f"cannot read {source}: {error.strerror}") from None
    except Exception as error:  # a damaged archive may raise anything
        raise ModelError(f"cannot read {source}: it is damaged, or is not from torch.export.save ({error})") from None


def _decomposed(program: ExportedProgram) -> ExportedProgram:
    # The warnings are about PyTorch's own calls.
    with warnings.catch_warnings(action="ignore", category=FutureWarning), kept_whole(is_export=True):
        program = program.run_decompositions(dict(decompositions(is_export=True)))
    if written := [each for each in program.graph_signature.output_specs if each.kind != OutputKind.USER_OUTPUT]:
        advice = "" if written[0].kind == OutputKind.USER_INPUT_MUTATION else "call .eval() on it first, or "
        raise ModelError(f"the module writes to {written[0].target}; {advice}use torch.compile")
    return program


def _require_fit(node: Node, spec: Spec) -> None:
    example = node.meta["val"]
    lengths = list(map(expression, example.shape))
    fits = len(lengths) == len(spec.shape) and all(
        n == m for n, m in zip(lengths, spec.shape, strict=True) if isinstance(n, int)
    )
    if not fits or DTYPES.get(example.dtype) != spec.dtype:
        raise ArgumentError(f"{spec} was given for {node.name}, which was exported as {example.dtype} {tuple(lengths)}")


def _lookup(program: ExportedProgram, name: str) -> Callable[[], Any]:
    """Finds a weight by its name each time, since it may be replaced."""
    return partial((program.constants if name in program.constants else program.state_dict).get, name)


def _guards(program: ExportedProgram) -> list[Any]:
    """What exporting assumed of the lengths. That they are not 0 or 1 is a habit of PyTorch's, not a need."""
    guards = []
    for symbol, bounds in program.range_constraints.items():
        guards += [sympy.Ge(symbol, bounds.lower)] if bounds.lower > 2 else []
        guards += [sympy.Le(symbol, bounds.upper)] if bounds.upper.is_Integer else []
    values = (node.meta.get("val") for node in program.graph.nodes if node.op == "placeholder")
    sizes: Any = [n for x in values if torch.is_tensor(x) for n in x.shape if isinstance(n, torch.SymInt)]
    assumed = [guard.expr for guard in sizes[0].node.shape_env.guards] if sizes else []
    return guards + [each for each in assumed if not (each.is_Relational and _is_habit(each))]


def _is_habit(guard: Any) -> bool:
    return (
        not isinstance(guard, sympy.Eq)
        and any(side in (0, 1, 2) for side in guard.args)
        and not guard.has(sympy.Function)
    )
