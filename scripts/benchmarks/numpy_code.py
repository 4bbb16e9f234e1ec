"""Times twelve unchanged NumPy programs under `tuner.jit`, beside NumPy, Numba and JAX on the CPU.

Numba compiles the same functions, with `parallel=True` and without it, and counts at the faster that is right. JAX has
no assignment, so it traces them on a wrapper that turns each write into `.at[...].set`; its arrays stay on its device.
"""

import argparse
import contextlib
import operator
import statistics
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy_programs import ARGUMENTS
from timing import log, race, table

import tuner
from tuner.compiled.explanation import format_seconds


def _plain(value: Any) -> Any:
    return type(value)(map(_plain, value)) if isinstance(value, tuple | list) else getattr(value, "held", value)


def _wrapped(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *given, **named: Assignable(function(*_plain(given), **named))


class Assignable:
    """A JAX array that can be assigned to. Its slices are copies, which is enough for these programs."""

    def __init__(self, held: Any) -> None:
        self.held, self.shape = held, held.shape

    def __len__(self) -> int:
        return len(self.held)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.held = self.held.at[key].set(_plain(value))

    def __iadd__(self, other: Any) -> "Assignable":
        self.held = self.held + _plain(other)
        return self

    T = property(_wrapped(lambda x: x.T))


for _name in ("add", "sub", "mul", "truediv", "pow", "matmul", "getitem", "neg", "lt", "gt"):
    _function = getattr(operator, _name)
    setattr(Assignable, f"__{_name}__", _wrapped(_function))
    setattr(Assignable, f"__r{_name}__", _wrapped(lambda x, y, function=_function: function(y, x)))


class _JaxNumPy:
    def __getattr__(self, name: str) -> Any:
        import jax.numpy

        return _wrapped(getattr(jax.numpy, name)) if name not in ("pi", "float32", "int32") else getattr(np, name)


def on_jax(program: Any, arguments: Sequence[Any]) -> Callable[[], Any]:
    """Returns the results, then the new values of the arguments that were written."""
    import jax

    jax.config.update("jax_enable_x64", True)
    function = types.FunctionType(program.__code__, {"np": _JaxNumPy()})

    def traced(*given: Any) -> Any:
        wrapped = [x if isinstance(x, int) else Assignable(x) for x in given]
        results = _plain(function(*wrapped))
        return results, [new for new, old in zip(_plain(wrapped), given, strict=True) if new is not old]

    compiled = jax.jit(traced, static_argnums=[n for n, x in enumerate(arguments) if isinstance(x, int)])
    placed = [jax.device_put(x) if isinstance(x, np.ndarray) else x for x in arguments]
    return lambda: jax.block_until_ready(compiled(*placed))


def outcome(function: Callable[..., Any], arguments: Sequence[Any]) -> list[Any]:
    """The results, or the arguments that were written if there are none."""
    copies = [np.copy(x) if isinstance(x, np.ndarray) else x for x in arguments]
    if (results := function(*copies)) is None:
        return [new for new, old in zip(copies, arguments, strict=True) if not np.array_equal(new, old)]
    return list(results) if isinstance(results, tuple) else [results]


def require_near(found: Sequence[Any], expected: Sequence[Any]) -> None:
    """A count may differ at a few points, where another rounding crosses a threshold."""
    for own, wanted in zip(found, expected, strict=True):
        if np.mean(np.abs(own - wanted) > 1e-4 * np.ptp(wanted)) > 1e-4:
            raise ValueError("its results differ from NumPy's")


def contenders(program: Any, arguments: Sequence[Any]) -> dict[str, Callable[[], Any]]:
    import numba

    def on_copies(function: Callable[..., Any]) -> Callable[[], Any]:
        require_near(outcome(function, arguments), expected)
        copies = [np.copy(x) if isinstance(x, np.ndarray) else x for x in arguments]
        return lambda: function(*copies)

    expected = outcome(program, arguments)
    runs = {"Ours": on_copies(tuner.jit(program)), "NumPy": on_copies(program), "JAX": on_jax(program, arguments)}
    results, written = runs["JAX"]()
    require_near(written if results is None else results if isinstance(results, tuple) else [results], expected)
    for name, parallel in (("Numba", True), ("Numba, serial", False)):
        with (
            contextlib.suppress(numba.errors.NumbaError, AssertionError, ValueError),
            warnings.catch_warnings(action="ignore"),
        ):
            runs[name] = on_copies(numba.njit(program, parallel=parallel))
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[each.__name__ for each in ARGUMENTS])
    parser.add_argument("--rounds", type=int, default=5)
    options, lines, ratios = parser.parse_args(), [], []
    for program, arguments in ARGUMENTS.items():
        if options.only and program.__name__ not in options.only:
            continue
        log(program.__name__)
        times = race(contenders(program, arguments()), options.rounds)
        numba = min((times[name] for name in times if name.startswith("Numba")), default=None)
        ratios.append((times["NumPy"] / times["Ours"], min(times["JAX"], numba or np.inf) / times["Ours"]))
        cells = (format_seconds(t) if t else "refused" for t in (times["Ours"], times["NumPy"], numba, times["JAX"]))
        lines.append([program.__name__, *cells, *(f"{ratio:.2f}" for ratio in ratios[-1])])
    lines.append(
        ["Geometric mean", *[""] * 4, *(f"{statistics.geometric_mean(x):.2f}" for x in zip(*ratios, strict=True))]
    )
    table(["Program", "Ours", "NumPy", "Numba", "JAX", "Against NumPy", "Against the better peer"], lines)


if __name__ == "__main__":
    main()
