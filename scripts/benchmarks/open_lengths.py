"""Times programs compiled once with open lengths: models beside ONNX Runtime, and kernels beside the fixed ones.

Each round compiles a model afresh, so its first calls are in every time. Compiling is timed apart, in the first
round. The code cache starts empty.
"""

import argparse
import multiprocessing
import os
import resource
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from benchmark import make_inputs
from decoders import DECODERS, Feed, Run, empty_cache, generate, on_onnxruntime
from networks import TEXT, minilm_path, text_recogniser_path
from timing import log, race, settle, table

import tuner
from tuner.backends.targets import backend_for, resolve
from tuner.compiled.explanation import format_seconds
from tuner.database.choosing import shipped
from tuner.frontends.text.calls import Call
from tuner.frontends.text.workload_file import read_workloads

_SUITES = ("workloads", "dense", "model_shapes")
_LINE_HEIGHT = 48
_FEEDS_PER_TURN = 5


@dataclass(frozen=True)
class Model:
    path: Path
    threads: int
    db: str
    inputs: Sequence[tuner.Spec] = ()
    dims: dict[str, Any] | None = None

    def compiled(self) -> tuner.Compiled:
        dims = {"dims": self.dims} if self.dims else {}
        return tuner.compile(self.path, *self.inputs, target="cpu", threads=self.threads, db=self.db, **dims)

    def contenders(self) -> list[Callable[[], Run]]:
        """How to prepare ours, then ONNX Runtime."""
        return [lambda: self.compiled().run, lambda: on_onnxruntime(self.path, self.threads)]


def _typical(**lengths: int | tuple[int, ...]) -> dict[str, Any]:
    return {name: tuner.Dim(name, typical=length) for name, length in lengths.items()}


def _minilm(options: argparse.Namespace) -> Model:
    return Model(minilm_path(), options.threads, options.db, dims=_typical(batch_size=8, sequence_length=128))


def _sentences(count: int, length: int, rng: np.random.Generator) -> Feed:
    """A batch padded to its longest sentence."""
    lengths = rng.integers(min(5, length), length + 1, (count, 1))
    lengths[0] = length
    mask = (np.arange(length) < lengths).astype("int64")
    tokens = rng.integers(1000, 30000, mask.shape) * mask
    return {"input_ids": tokens, "attention_mask": mask, "token_type_ids": np.zeros_like(tokens)}


def _text_line(width: int) -> np.ndarray:
    from PIL import Image, ImageDraw, ImageFont

    line = Image.new("RGB", (width, _LINE_HEIGHT), "ivory")
    ImageDraw.Draw(line).text((4, 4), TEXT[width % 100 :], "black", ImageFont.load_default(32))
    return np.ascontiguousarray(np.asarray(line).transpose(2, 0, 1)[None] / 127.5 - 1, "float32")


def _timed(function: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def _error(name: str, answers: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> str:
    """The largest difference, as a share of the expected answer's range."""
    errors = []
    for answer, wanted in zip(answers, expected, strict=True):
        if answer.shape != wanted.shape:
            raise SystemExit(f"{name}: an answer has shape {answer.shape}, not {wanted.shape}")
        errors.append(np.abs(answer.astype("float64") - wanted).max() / np.ptp(wanted))
    if not (error := np.max(errors)) <= (1e-3 if expected[0].dtype.kind == "f" else 0):
        raise SystemExit(f"{name}: an answer is off by {error:.1e} of its range")
    return f"error {error:.0e}"


def _race_model(model: Model, pieces: Sequence[Callable[[Run], list[Any]]], rounds: int) -> tuple[list[str], list[Any]]:
    """The cells for both times, their ratio and the first compile; and what each contender's work returned.

    The contenders take turns at each piece of the work, so that both meet the same noise.
    """
    compiles, times = [], np.zeros((2, rounds))
    for number in range(rounds):
        settle()
        seconds, runs = zip(*map(_timed, model.contenders()), strict=True)
        compiles.append(seconds[0])
        answers = [[], []]
        for piece in pieces:
            for side, run in enumerate(runs):
                settle()
                seconds, answer = _timed(piece, run)
                times[side, number] += seconds
                answers[side] += answer
        del run, runs
    own, peer = np.median(times, 1)
    return [format_seconds(own), format_seconds(peer), f"{own / peer:.2f}", format_seconds(compiles[0])], answers


def _race_feeds(title: str, model: Model, feeds: list[Feed], rounds: int) -> list[str]:
    def piece(first: int, run: Run) -> list[np.ndarray]:
        return [y for feed in feeds[first : first + _FEEDS_PER_TURN] for y in run(feed).values()]

    cells, answers = _race_model(model, [partial(piece, n) for n in range(0, len(feeds), _FEEDS_PER_TURN)], rounds)
    return [title, *cells, _error(title, *answers)]


def time_minilm(options: argparse.Namespace) -> list[str]:
    rng = np.random.default_rng(0)
    feeds = [_sentences(rng.integers(1, 17), rng.integers(5, 257), rng) for _ in range(options.batches)]
    return _race_feeds(f"MiniLM, {len(feeds)} batches", _minilm(options), feeds, options.rounds)


def time_decoder(name: str, options: argparse.Namespace) -> list[str]:
    path, prompt = DECODERS[name].path(), DECODERS[name].prompt()
    past = len(prompt) + options.tokens // 2
    dims = _typical(batch=1, sequence=(1, len(prompt)), past=past, total=past + 1)
    work = partial(generate, prompt=prompt, cache=empty_cache(path), count=options.tokens)
    cells, (tokens, expected) = _race_model(Model(path, options.threads, options.db, dims=dims), [work], options.rounds)
    different = np.flatnonzero(np.not_equal(tokens, expected))
    verdict = f"**differs from token {different[0] + 1}**" if different.size else "same tokens"
    return [f"{name}, {len(prompt)} + {options.tokens} tokens", *cells, verdict]


def time_recogniser(options: argparse.Namespace) -> list[str]:
    widths = np.random.default_rng(0).choice(np.arange(64, 961), 40, replace=False).tolist()
    line = tuner.Spec((1, 3, _LINE_HEIGHT, tuner.Dim("width", typical=512)), "float32")
    model = Model(text_recogniser_path(), options.threads, options.db, [line])
    feeds = [{"x": _text_line(width)} for width in widths]
    return _race_feeds(f"PP-OCRv4 recogniser, {len(feeds)} widths", model, feeds, options.rounds)


def time_binding(options: argparse.Namespace) -> list[str]:
    """The first call at a size, less a repeated call. The sizes are tiny, so that the kernels hide little."""
    rng = np.random.default_rng(0)
    largest, *feeds = (_sentences(count, length, rng) for count in (3, 2, 1) for length in range(9, 1, -1))
    extras = [[], []]
    for _ in range(options.rounds):
        for side, prepare in enumerate(_minilm(options).contenders()):
            run = prepare()
            settle()
            run(largest)  # pays for what happens only once
            for feed in feeds:
                first, *repeated = (_timed(run, feed)[0] for _ in range(4))
                extras[side].append(first - statistics.median(repeated))
            del run
    return ["MiniLM, binding a new size", *(f"{statistics.median(each) * 1e3:.2f} ms" for each in extras), *"---"]


def _resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def _memory_growth(side: int, options: argparse.Namespace) -> str:
    run, rng = _minilm(options).contenders()[side](), np.random.default_rng(0)
    # The sizes with the fewest tokens, shuffled so that both halves need as much memory.
    sizes = sorted(((count, length) for count in range(1, 65) for length in range(1, 257)), key=np.prod)
    resident = []
    for count, length in rng.permutation(sizes[: options.sizes]):
        run(_sentences(count, length, rng))
        resident.append(_resident_mib())
    return f"{resident[-1] - resident[len(resident) // 2]:+.1f} MiB, to {resident[-1]:.0f}"


def measure_memory(options: argparse.Namespace) -> list[str]:
    """Each in a fresh process, where memory that other rows have freed cannot hide growth."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        cells = [pool.submit(_memory_growth, side, options).result() for side in (0, 1)]
    return [f"MiniLM, memory over the second half of {options.sizes} sizes", *cells, *"---"]


def measure_saved(options: argparse.Namespace) -> list[str]:
    model, rng = _minilm(options), np.random.default_rng(0)
    feeds = [_sentences(1, 5, rng), _sentences(3, 37, rng)]
    with tempfile.TemporaryDirectory() as folder:
        model.compiled().save(saved := Path(folder, "saved"))
        own, peer = (path.stat().st_size / 2**20 for path in (saved, model.path))
        runs = tuner.load(saved, options.threads).run, on_onnxruntime(model.path, options.threads)
        error = _error("saved", *([y for feed in feeds for y in run(feed).values()] for run in runs))
    return [
        "MiniLM, saved file against ONNX file",
        f"{own:.1f} MiB",
        f"{peer:.1f} MiB",
        f"{own / peer:.2f}",
        "-",
        error,
    ]


def _open_axes(call: Call, number: int) -> set[int]:
    """The axes of one input that a user would leave open."""
    shape = call.inputs[number].shape
    if call.op == "resize":
        resized = {axis % len(shape) for axis in call.arguments.get("axes", range(len(shape)))}
        has_batch = len(shape) - len(resized) > 1
        return resized | {0} if has_batch else resized
    if call.op == "conv" or call.op.endswith("pool"):
        return {0, *range(2, len(shape))} if number == 0 else set()
    if call.op == "matmul":
        return set(range(len(shape) - (1 if number == 0 else 2)))
    return {axis for axis, length in enumerate(shape) if length > 4}


def _open_specs(call: Call) -> Iterator[tuner.Spec]:
    """Axes are named from the last, so that those which broadcast against each other share a `Dim`."""
    for number, x in enumerate(call.inputs):
        shape = list(x.shape)
        for axis in _open_axes(call, number):
            shape[axis] = tuner.Dim(f"axis{len(shape) - axis}_{shape[axis]}", typical=shape[axis])
        yield tuner.Spec(shape, x.dtype)


def time_kernels(suite: str, options: argparse.Namespace) -> list[list[str]]:
    """With default configs: an empty database, and no shipped logs. Weights are arguments on both sides."""
    lines, ratios = [], []
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(shipped, "FOLDER", Path(folder)):
        settings = {"target": "cpu", "threads": options.threads, "db": f"{folder}/empty.db"}
        for call in read_workloads(Path(__file__).with_name(f"{suite}.toml")):
            log(f"  {call.name}")
            arrays = make_inputs(call)
            runs = {
                side: partial(tuner.compile(call, *specs, **settings), *arrays)
                for side, specs in (("open", _open_specs(call)), ("fixed", call.inputs))
            }
            error = _error(call.name, [runs["open"]()], [runs["fixed"]()])
            opened, fixed = race(runs, options.rounds).values()
            ratios.append(opened / fixed)
            lines.append([call.name, format_seconds(opened), format_seconds(fixed), f"{ratios[-1]:.2f}", error])
    return [*lines, ["**Geometric mean**", "", "", f"**{statistics.geometric_mean(ratios):.2f}**", ""]]


_ROWS: dict[str, Callable[[argparse.Namespace], list[str]]] = {
    "minilm": time_minilm,
    **{name: partial(time_decoder, name) for name in DECODERS},
    "recogniser": time_recogniser,
    "binding": time_binding,
    "memory": measure_memory,
    "saved": measure_saved,
}


def main() -> None:
    names = [*_ROWS, *_SUITES]
    usual = [name for name in names if not name.startswith("tiny-")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=usual, help="default: all but the tiny decoders")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batches", type=int, default=200, help="for minilm")
    parser.add_argument("--tokens", type=int, default=128, help="for each decoder to generate")
    parser.add_argument("--sizes", type=int, default=2000, help="for memory")
    parser.add_argument("--db", help="records for the models (default: none but the shipped ones)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TUNER_CACHE"] = f"{folder}/cache"
        where = resolve("cpu", options.threads)
        options.threads, options.db = where.threads, options.db or f"{folder}/tuning.db"
        print(f"{backend_for(where).device}\n")
        lines = []
        for name in filter(_ROWS.__contains__, options.only):
            log(name)
            lines.append(_ROWS[name](options))
            log(f"  {' | '.join(lines[-1])}")
        if lines:
            table(["Row", "Ours", "ONNX Runtime", "Ours / ONNX Runtime", "Compile", "Answers"], lines)
        for suite in filter(_SUITES.__contains__, options.only):
            log(suite)
            table([f"{suite}.toml", "Open", "Fixed", "Open / fixed", "Answers"], time_kernels(suite, options))


if __name__ == "__main__":
    main()
