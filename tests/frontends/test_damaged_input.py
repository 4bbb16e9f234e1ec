"""Whatever is done to a file or an argument, the result is success or a TunerError that names the file."""

import inspect
import os
import random
import re
import time
from contextlib import suppress

import numpy as np
import onnx.parser
import pytest
from tensorboard.compat.proto import graph_pb2

import tuner
from support import ROOT, lowered, made_up_run, noise, schedule_of, shared
from tuner import Spec, ops
from tuner.database.log import write_log
from tuner.frontends.text.workload_file import read_workloads
from tuner.templates.registry import schedule_for

EFFORT = int(os.environ.get("TUNER_TEST_EFFORT", 1))
WORDS = [
    b"0",
    b"-1",
    b"1e999",
    b"nan",
    b"true",
    b"null",
    b'""',
    b"[]",
    b"{}",
    b"[[1]]",
    b"9" * 25,
    b'"\\u0000"',
    b"2.5",
]
NETWORK = """<ir_version: 9, opset_import: ["" : 18]> g (float[1, 2, 8, 8] x) => (float[] y, int64[] z)
<float[2, 2, 1, 2] w = {1, 2, 3, 4, 5, 6, 7, 8}, float[4] scales = {1, 1, 2, 2}, int64[2] shape = {2, -1}> {
    a = Conv <pads = [0, 1, 0, 1], strides = [1, 2], group = 1> (x, w)
    b = MaxPool <kernel_shape = [2, 2], ceil_mode = 1> (a)
    c = Resize <mode = "linear"> (b, , scales)
    d = Reshape(c, shape)
    e = Transpose <perm = [1, 0]> (d)
    f = MatMul(d, e)
    y = Softmax <axis = 1> (f)
    z = ArgMax <axis = 0> (f)
}"""


def mutants(content, count):
    rng, tokens = random.Random(0), list(re.finditer(rb'"[^"\n]*"|[\w.-]+', content))
    for _ in range(count * EFFORT):
        place, token, other = rng.randrange(len(content)), rng.choice(tokens), rng.choice(tokens)
        yield rng.choice(
            [
                content[:place],
                content[:place] + content[place + rng.randint(1, 9) :],
                content[:place] + rng.randbytes(1) + content[place + 1 :],
                content[:place] + bytes([content[place] ^ 1 << rng.randrange(8)]) + content[place + 1 :],
                content[: token.start()] + rng.choice(WORDS) + content[token.end() :],
                content[: token.start()] + other[0] + content[token.end() :],
            ]
        )


def check_mutants(path, count, use):
    use(path)
    unnamed, refused = [], 0
    for content in mutants(path.read_bytes(), count):
        path.write_bytes(content)
        try:
            use(path)
        except tuner.TunerError as error:
            refused += 1
            unnamed += [str(error)] * (path.name not in str(error))
    assert (unnamed, refused > count // 4) == ([], True)


def planned(program, *inputs):
    traced = lowered(program, inputs)
    for workload in filter(None, (each for step in traced.steps for _, each in traced.tunable(step))):
        schedule_for(
            workload, tuner.backends.targets.backend_for(tuner.backends.targets.resolve("cpu", 2)).device
        ).plan()


def test_workload_files(tmp_path):
    rows = [
        (ROOT / "scripts" / "benchmarks" / name).read_text().split("[[workload]]")
        for name in ("workloads.toml", "dense.toml")
    ]
    (tmp_path / "rows.toml").write_text("[[workload]]".join(["", rows[0][2], rows[0][10], rows[1][5]]))
    check_mutants(tmp_path / "rows.toml", 400, read_workloads)


@pytest.mark.slow
def test_logs(tmp_path, tune):
    write_log(tmp_path / "log.jsonl", made_up_run(schedule_of(ops.abs, Spec((5000,), "float32")), 1, winner={}))

    def use(path):
        database = f"{time.monotonic_ns()}.db"
        for words in (["import", path, "--db", database], ["list", "--db", path], ["show", "--db", path]):
            status, _, error = tune(*words)
            if status and words[0] == "import":
                raise tuner.TunerError(error)
        with suppress(tuner.TunerError):
            tuner.compile(ops.abs, Spec((5000,), "float32"), db=path, strict=True)

    check_mutants(tmp_path / "log.jsonl", 100, use)


def test_onnx_models(tmp_path):
    onnx.save(onnx.parser.parse_model(NETWORK), tmp_path / "model.onnx")
    check_mutants(tmp_path / "model.onnx", 400, planned)


def test_tensorflow_graphs(tmp_path):
    for source in sorted(shared("cases/tf_graphs").glob("*.pb")):
        arrays, nodes = np.load(source.with_suffix(".npz")), graph_pb2.GraphDef.FromString(source.read_bytes()).node
        inputs = [arrays[key] for node in nodes if (key := f"in:{node.name}") in arrays]
        (tmp_path / source.name).write_bytes(source.read_bytes())
        check_mutants(tmp_path / source.name, 40, lambda path, inputs=inputs: lowered(path, inputs))


ODD = [
    None,
    True,
    -1,
    0,
    1,
    2,
    3,
    2**70,
    -(2**63),
    0.5,
    np.nan,
    np.inf,
    "",
    "edge",
    b"1",
    (),
    (1, 2),
    (0, -1),
    [[1, 2]],
]
ODD += [[1, [2]], {}, object(), 1j, "int8", noise((3, 2)), noise((2,), "int8"), noise((0,)), noise((1, 2, 3, 3))]


@pytest.mark.parametrize("name", ops.__all__)
def test_operator_arguments(name):
    function, rng = getattr(ops, name), random.Random(name)
    first, *others = inspect.signature(function).parameters.values()
    others = [p for p in others if p.kind != p.VAR_POSITIONAL]
    for _ in range(40 * EFFORT):
        given = {p.name: rng.choice(ODD) for p in others if p.default is p.empty or rng.random() < 1.5 / len(others)}
        given |= (
            {rng.choice(["direction", "layout", "activations", "activation_alpha", "clip"]): given.pop("attributes")}
            if "attributes" in given
            else {}
        )
        x = rng.choice([noise((1, 2, 3, 3)), noise((3, 2), "int8"), noise((), "bool"), noise((0, 2))])
        odd = rng.choice(ODD) if rng.random() < 0.2 and first.name not in ("x", "condition", "arrays") else None

        def program(x, given=given, odd=odd):
            return x, function([x, x] if first.name == "arrays" else x if odd is None else odd, **given)

        with suppress(tuner.TunerError), np.errstate(all="ignore"):
            assert lowered(lambda x, program=program: program(x) and x, [x]).results
