"""`jit`: compiles a function when it is called."""

import functools
import inspect
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tuner.api.captures import Captures
from tuner.api.compiler import compile
from tuner.api.flat_call import FlatCall
from tuner.api.structures import is_input, is_result, mapped, signature, targets
from tuner.api.varying import Family, agree
from tuner.backends.ir.sizes.symbols import dims_of
from tuner.backends.runtime.memory import is_on_device
from tuner.backends.runtime.plan import Shape
from tuner.compiled.argument_writes import overlap_error
from tuner.compiled.compiled import Compiled
from tuner.database.caches import program_caches
from tuner.errors import ArgumentError, ArgumentTypeError, not_one_of
from tuner.frontends.model import ModelFunction
from tuner.frontends.programs import Source, is_model, is_torch, read_model
from tuner.graph.spec import Spec, as_any_array, image_mode
from tuner.graph.tensor import Tensor
from tuner.graph.tracing import tracing
from tuner.ops.image_modes import is_plain

JIT_CACHE_SIZE = 64
_MANY_COMPILATIONS = 9


class _Entry(NamedTuple):
    compiled: Compiled
    captures: Captures
    layout: Any  # the structure of the results
    firsts: Sequence[int]  # see `FlatCall`
    others: object  # the arguments that are not inputs, kept alive so that their ids are not reused


def jit(function: Source = None, **options: Any) -> Any:
    """Compiles a function, or a model, for each new signature, and keeps the latest 64.

    Arrays, floats and NumPy scalars are inputs, and their shapes and dtypes are in the signature. So are the values
    of integers, bools, strings and None. The function is traced again when a value that it captures has changed.
    If it keeps recompiling, the axes that have varied are opened. Use it bare, or with the options of `compile`.

    Called on traced tensors, it joins the program that is being traced. A model takes its inputs in order or by name.
    The result's `.compile(*inputs)` gives the `Compiled` for those inputs.

    >>> import numpy as np, tuner
    >>> @tuner.jit(threads=1)
    ... def enlarge(x, times):
    ...     return tuner.ops.resize(x, scales=[times])
    >>> enlarge(np.array([1, 2]), times=2)
    array([1, 1, 2, 2])
    """
    unknown = options.keys() - (compile.__kwdefaults__ or {}).keys()
    if unknown:
        raise not_one_of("the option", min(unknown), compile.__kwdefaults__ or {})
    if function is None:
        return functools.partial(jit, **options)
    if is_torch(function):
        raise ArgumentTypeError('jit does not take a module of PyTorch\'s; use torch.compile(module, backend="tuner")')
    if is_model(function):
        function = ModelFunction(read_model(function, options.pop("outputs", None)))
    if not callable(function) or options.get("outputs") is not None:
        raise ArgumentTypeError(f"jit takes a function, or a model with or without outputs=, not {function!r:.60}")
    has_pins = isinstance(function, ModelFunction)

    compilations, warnings_due = itertools.count(1), itertools.count()
    has_own_out = "out" in inspect.signature(function).parameters

    @functools.lru_cache(JIT_CACHE_SIZE)
    def slot_for(*key: Any) -> list[_Entry | None]:
        return [None]

    @functools.lru_cache(JIT_CACHE_SIZE)
    def family_for(*key: Any) -> Family[_Entry]:
        return Family()

    program_caches.add(slot_for)
    program_caches.add(family_for)

    @functools.wraps(function, updated=["__dict__"] if inspect.isfunction(function) else [])
    def call(*arguments: Any, **named: Any) -> Any:
        out = None if has_own_out else named.pop("out", None)
        inputs: list[Any] = []
        key: list[Any] = [signature(each, inputs) for each in arguments]
        if named:
            key += ("by name", signature(named, inputs))
        if tracing.get() and _holds_tensor((inputs, out)):
            return _inlined(function, arguments, named, out)
        for position, value in enumerate(inputs):
            if type(value) is np.ndarray:
                key.append((value.shape, value.dtype))
            elif type(value) is float:
                key.append(float)
                inputs[position] = np.array(value)
            elif isinstance(value, np.matrix):
                raise ArgumentTypeError(
                    f"input {position} is an np.matrix, whose * is not a tensor's; pass np.asarray(it)"
                )
            else:
                inputs[position] = array = as_any_array(value, f"input {position}")
                key.append((array.shape, array.dtype, isinstance(value, np.generic), image_mode(value)))

        slot = slot_for(*key)
        entry = slot[0]
        changed = entry.captures.changed() if entry else None
        if has_pins and entry and not entry.compiled._has_values(inputs):
            changed = "an input that is pinned"
        if entry is None or changed is not None:
            kinds = (each if each is float else (len(each[0]), *each[1:]) for each in key[len(key) - len(inputs) :])
            family, shapes = family_for(*key[: len(key) - len(inputs)], *kinds), [each.shape for each in inputs]
            family.note(shapes)
            entry = family.opened
            is_stale = entry is not None and entry.captures.changed() is not None
            if (
                entry is None
                or is_stale
                or not (entry.compiled._accepts(shapes) and entry.compiled._has_values(inputs))
            ):
                build = functools.partial(_compile, function, arguments, named, options)
                entry = build(())
                if next(compilations) >= _MANY_COMPILATIONS:
                    if changed is None and family.is_due(is_stale):
                        family.open(functools.partial(_opened, build, inputs, _results(entry, inputs)))
                    if (changed is not None or not family.opened) and next(warnings_due) == 0:
                        warnings.warn(_advice(function, changed, family.refusal), stacklevel=2)
            slot[0] = entry
        if (program := entry.compiled._program).writes:
            for position, _ in program.writes.places:
                if path := entry.captures.overlapping(inputs[position]):
                    raise overlap_error(program.names[position], f"the captured array {path}")
        if type(entry.layout) is np.ndarray:
            return entry.compiled(*inputs, out=out)
        if out is None:
            results: Iterator[Any] = map(entry.compiled(*inputs).__getitem__, entry.firsts)
        else:
            results = iter(entry.compiled(*inputs, out=tuple(targets(out, entry.layout))))
        return mapped(entry.layout, is_result, lambda *_: next(results))

    def compiled_for(*arguments: Any, **named: Any) -> Compiled:
        if has_pins and not named:
            return compile(function.model, *arguments, **options)
        return _compile(function, arguments, named, options, ()).compiled

    vars(call)["compile"] = compiled_for
    return call


def _compile(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    named: Mapping[str, Any],
    options: Mapping[str, Any],
    shapes: Sequence[Shape],
) -> _Entry:
    """`shapes` are the inputs' shapes with open lengths, or empty to compile for the inputs as they are."""
    flat = FlatCall(function, arguments, named)
    others = mapped((arguments, named), is_input, lambda *_: None)
    captures = Captures(function, *others)
    inputs = list(flat.inputs)
    for position, shape in enumerate(shapes):
        if dims_of(shape):
            if not is_plain(mode := image_mode(inputs[position])):
                raise ArgumentTypeError(f"a Pillow image of mode {mode} has fixed lengths")
            inputs[position] = Spec(shape, as_any_array(inputs[position], "an input").dtype)
    compiled = compile(flat, *inputs, **options)
    captures.ignore_side_effects()
    return _Entry(compiled, captures, flat.layout, flat.firsts, others)


def _results(entry: _Entry, inputs: Sequence[Any]) -> tuple[Any, list[Any]]:
    """The structure of a call's result, and its arrays on the host."""
    returned = entry.compiled._pure(*inputs)
    arrays = returned if isinstance(returned, tuple) else [returned]
    return mapped(entry.layout, is_result, lambda *_: _Entry), [x.get() if is_on_device(x) else x for x in arrays]


def _opened(
    build: Callable[[Sequence[Shape]], _Entry],
    inputs: Sequence[Any],
    expected: tuple[Any, list[Any]],
    shapes: Sequence[Shape],
) -> _Entry:
    """A function may tell an open length from an integer, so its results are compared with those for fixed lengths."""
    structure, arrays = _results(entry := build(shapes), inputs)
    if structure != expected[0] or not all(map(agree, arrays, expected[1])):
        raise ArgumentError("its results then differ")
    return entry


def _advice(function: object, changed: str | None, refusal: str) -> str:
    start = f"{getattr(function, '__name__', 'a jitted function')} keeps recompiling"
    if changed is not None:
        return f"{start}: it reads {changed}, which has changed. Pass a value that changes as an argument"
    if refusal:
        return f"{start}: its inputs' lengths vary, and it cannot be compiled with those lengths open ({refusal})"
    return (
        f"{start}: it has been compiled {_MANY_COMPILATIONS} times. An integer's value is part of the signature, "
        "so pass one that varies as a float or a NumPy scalar, such as np.int32(n)"
    )


def _holds_tensor(value: object) -> bool:
    found: list[object] = []
    mapped(value, lambda x: isinstance(x, Tensor), lambda x, _: found.append(x))
    return bool(found)


def _inlined(function: Callable[..., Any], arguments: Sequence[Any], named: Mapping[str, Any], out: Any) -> Any:
    """Inlines a call that is made inside another traced function into that function's program."""
    if not isinstance(function, ModelFunction):  # a model gives a list the dtype that it declares
        arguments, named = mapped(
            (arguments, named), is_input, lambda x, _: np.asarray(x) if isinstance(x, list) else x
        )
    returned = function(*arguments, **named)
    if out is None:
        return returned
    results: list[Any] = []
    mapped(returned, is_result, lambda x, _: results.append(x.copy()))  # before any of them is overwritten
    written = list(map(_write, targets(out, returned), results))
    if len(set(map(id, written))) < len(written):
        raise ArgumentError("two arrays of out overlap; give each result its own")
    remaining = iter(written)
    return mapped(returned, is_result, lambda *_: next(remaining))


def _write(target: object, result: Any) -> Tensor:
    if not isinstance(target, Tensor):
        raise ArgumentTypeError(
            "inside a traced function, out must be a traced tensor; use the result instead, or pass out= to the "
            "outermost call"
        )
    value = target.graph.tensor(result, "the result")
    if value.spec != target.spec:
        raise ArgumentError(f"out is {target.spec}; pass {value.spec}, or leave it out")
    return target.overwrite(value)
