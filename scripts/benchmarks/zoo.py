"""Compiles each model of the zoo with its named dimensions open, and compares it with ONNX Runtime on the CPU."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
from decoders import Feed, Run, on_onnxruntime
from peers import openvino_settings
from timing import log, race, table
from zoo_models import MODELS, WITH_TINY_VERSIONS, Model

import tuner
from tuner.backends.targets import Target, backend_for, resolve
from tuner.compiled.explanation import format_seconds


def error_of(found: Feed, expected: Feed, unordered_axis: int | None) -> float:
    """The largest difference, as a share of its result's range. Integers, shapes and dtypes must be equal."""
    errors = []
    for name, wanted in expected.items():
        own = found[name]
        if (own.shape, own.dtype) != (wanted.shape, wanted.dtype):
            errors.append(np.inf)
        elif wanted.dtype.kind != "f":
            errors.append(0 if np.array_equal(own, wanted) else np.inf)
        else:
            if unordered_axis is not None:
                own, wanted = np.sort(own, unordered_axis), np.sort(wanted, unordered_axis)
            errors.append(np.abs(own - wanted).max() / (np.ptp(wanted) or np.abs(wanted).max()))
    return float(np.max(errors))


def on_openvino(model: Model, expected: Feed, threads: int) -> dict[str, Run]:
    """In float32, and specialised on the timed shapes. It is left out if it refuses the model, or disagrees."""
    import openvino

    core, feed = openvino.Core(), model.feeds[0]
    try:
        network = core.read_model(model.path)
        network.reshape({name: x.shape for name, x in feed.items()})
        request = core.compile_model(network, "CPU", openvino_settings(threads)).create_infer_request()
        run = partial(request.infer, share_inputs=True, share_outputs=True)
        if error_of(run(feed), expected, model.unordered_axis) <= model.tolerance:
            return {"OpenVINO": run}
        log("  OpenVINO computes something else")
    except Exception as error:
        log(f"  OpenVINO: {' '.join(str(error).split())[:120]}")
    return {}


def compared(model: Model, where: Target, rounds: int, is_fixed: bool) -> list[str]:
    start = time.perf_counter()
    feeds, fixed = (model.feeds[:1], model.feeds[0].values()) if is_fixed else (model.feeds, ())
    compiled = tuner.compile(model.path, *fixed, target=where.name, threads=where.threads)
    compiled.run(model.feeds[0])
    seconds, peer = time.perf_counter() - start, on_onnxruntime(model.path, where.threads)
    error = np.max([error_of(compiled.run(feed), peer(feed), model.unordered_axis) for feed in feeds])
    cells = [
        "yes" if error <= model.tolerance else "no",
        f"{error:.0e}",
        f"{seconds:.1f} s",
        str(len(compiled.kernels)),
    ]
    if rounds:
        runs = {"own": compiled.run, "ONNX Runtime": peer, **on_openvino(model, peer(model.feeds[0]), where.threads)}
        own, *others = race({name: partial(run, model.feeds[0]) for name, run in runs.items()}, rounds).values()
        cells += [*map(format_seconds, (own, *others, None)[:3]), f"{min(others) / own:.2f}"]
    return cells


def print_table(models: Mapping[str, Callable[[], Model]], where: Target, rounds: int, is_fixed: bool) -> bool:
    """Returns whether every model agrees."""
    head, lines = ["Model", "Agrees", "Error", "Compile", "Kernels"], []
    head += ["Default", "ONNX Runtime", "OpenVINO", "Default against the faster"] * bool(rounds)
    for name, model in models.items():
        try:
            lines.append([name, *compared(model(), where, rounds, is_fixed)])
        except tuner.TunerError as error:
            log(f"{name}: {error}")
            lines.append([name, "refused", *["-"] * (len(head) - 2)])
        log("  ".join(lines[-1]))
    print(f"{backend_for(where).device}\n")
    ratios = [float(line[-1]) for line in lines if rounds and line[1] == "yes"]
    mean = (
        [["**Geometric mean**", *[""] * (len(head) - 2), f"**{statistics.geometric_mean(ratios):.2f}**"]]
        if ratios
        else []
    )
    table(head, lines + mean)
    return all(line[1] == "yes" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MODELS, metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--tiny", action="store_true", help="small versions of some, which need no download")
    parser.add_argument("--rounds", type=int, default=5, help="of timing; 0 only compares the results")
    parser.add_argument("--fixed", action="store_true", help="compile for the shapes of the first inputs")
    parser.add_argument("--target")
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    models = {name: partial(each, True) for name, each in WITH_TINY_VERSIONS.items()} if options.tiny else MODELS
    if missing := set(options.only or ()) - set(models):
        parser.error(f"there is no tiny version of {', '.join(sorted(missing))}")
    chosen = {name: models[name] for name in options.only or models}
    sys.exit(not print_table(chosen, resolve(options.target, options.threads), options.rounds, options.fixed))


if __name__ == "__main__":
    main()
