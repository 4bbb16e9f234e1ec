"""What `tune build` names its files and functions, and what it refuses to write over."""

import json
import shutil
import stat
import subprocess
from pathlib import Path

import numpy as np
import onnx.parser

import tuner
from support import made_up_run, schedule_of, unavailable, write
from tuner import ops
from tuner.compiled.c_export import write_library

ROW = '[[workload]]\nname = {}\nop = "abs"\ninputs = ["int8:5"]\n'
ABS = ("build", "abs", "int8:5")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}


def assert_refused(tune, folder, *words, reason="would be lost"):
    before = contents(folder)
    status, _, error = tune(*words)
    assert (status, reason in " ".join(error.split())) == (2, True), error
    assert contents(folder) == before


def compile_c(folder, source, *objects):
    if not shutil.which("cc"):
        unavailable("cc is not installed")
    (folder / "main.c").write_text(source)
    words = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "main.c", *objects, "-lm", "-pthread"]
    subprocess.run(["cc", *words], cwd=folder, check=True)


def test_the_database_is_not_written_over(tune, tmp_path, db):
    write(db, made_up_run(schedule_of(abs, np.zeros(5, "int8"))))
    (tmp_path / "soft").symlink_to(db)
    (tmp_path / "hard").hardlink_to(db)
    (tmp_path / "tuner_abs.h").symlink_to(db)
    for words in (
        ["--save", db.name],
        ["--save", "soft"],
        ["--save", "hard"],
        ["--db", f"sqlite:///{db}", "--save", db],
        ["--db", "new.db", "--save", "./new.db"],
        ["--db", "new.db", "-o", "new.db"],
        ["-o", "."],
    ):
        assert_refused(tune, tmp_path, *ABS, *words)


def test_no_input_is_written_over(tune, tmp_path):
    np.save(tmp_path / "x.npy", np.ones(3, "float32"))
    (tmp_path / "neighbour_of_mine.py").write_text("import numpy\nweights = numpy.load('x.npy')")
    (tmp_path / "mine.py").write_text("from neighbour_of_mine import weights\nf = lambda x: x * weights")
    for file in ("x.npy", "mine.py"):
        assert_refused(tune, tmp_path, "build", "mine.py:f", "float32:3", "--save", file)
    assert_refused(tune, tmp_path, "build", "abs", "x.npy", "--save", "x.npy")

    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["" : 18]> g (float[3] x) => (float[3] y) {y = Add(x, w)}'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(3, "float32"), "w"))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    for file in ("m.onnx", "m.data"):
        assert_refused(tune, tmp_path, "build", "m.onnx", "--save", file)

    (tmp_path / "rows.toml").write_text(ROW.format('"row"'))
    (tmp_path / "tuner_rows.o").symlink_to("rows.toml")
    assert_refused(tune, tmp_path, "build", "rows.toml", "-o", ".")
    assert_refused(tune, tmp_path, *ABS, "-o", "out", "--save", "out/tuner_abs.o", reason="one file")


def test_outputs_keep_their_links_and_modes(tune, tmp_path):
    for name in ("saved", "tuner_abs.o", "tuner_abs.h"):
        (tmp_path / f"real {name}").touch(0o600)
        (tmp_path / name).symlink_to(f"real {name}")
    for _ in range(2):
        assert tune(*ABS, "-o", ".", "--save", "saved")[0] == 0
    found = [path.stat() for path in tmp_path.glob("real *")]
    assert [(stat.S_IMODE(each.st_mode), each.st_size > 0) for each in found] == [(0o600, True)] * 3


def test_a_header_that_cannot_be_written_leaves_the_old_object(tune, tmp_path):
    (tmp_path / "tuner_abs.o").write_text("old")
    (tmp_path / "tuner_abs.h").symlink_to("/dev/full")
    assert_refused(tune, tmp_path, *ABS, "-o", ".", reason="cannot write tuner_abs.h")


def test_workload_files_get_their_own_objects_which_link_together(tune, tmp_path):
    names, files = ["模型", "图像", "aé", "aè", "a", "x" * 70 + "1", "x" * 70 + "2"], []
    for number, name in enumerate(names):
        (tmp_path / f"{name}.toml").write_text(ROW.format(json.dumps(chr(0x4E00 + number))))
        files += json.loads(tune("build", f"{name}.toml", "-o", ".", "--json")[1])["files"]
    assert len(set(files)) == 2 * len(names)
    includes = "".join(f'#include "{file}"\n' for file in files[1::2] * 2)
    calls = " + ".join(f"tuner_u{0x4E00 + number:x}(x, y, 1)" for number in range(len(names)))
    compile_c(tmp_path, f"{includes}int8_t x[5], y[5];\nint main(void) {{ return {calls}; }}\n", *files[::2])


def test_names_that_differ_in_punctuation_do_not_replace_each_other(tune, tmp_path):
    for name in ("a-b", "a_b"):
        (tmp_path / f"{name}.toml").write_text(ROW.format('"row"'))
    assert tune("build", "a-b.toml", "-o", ".")[0] == 0
    assert_refused(tune, tmp_path, "build", "a_b.toml", "-o", ".", reason="was built from 'a-b'")


def test_names_stay_text_in_a_header(tmp_path):
    texts = ["a*/b", "/*", "*/*/", "??/", "???/\n", "line\n#error", "\\", "\u202e", "\0", "int", "w included", "OK"]
    x = np.zeros(2, [(text, "int8") for text in texts])
    compiled = tuner.compile(lambda threads, out: (ops.resize(threads, (2,)), ops.resize(out, (1,))), x, x)
    write_library(tmp_path, "w", [(text, compiled) for text in texts])
    source = (
        '#include "tuner_w.h"\nchar x[24], y[24], z[24];\nint main(void) { return tuner_w_included(x, x, y, z, 1); }\n'
    )
    compile_c(tmp_path, source, "tuner_w.o")
    assert Path(tmp_path, "tuner_w.h").read_text("ascii").count("\nint tuner_") == len(texts)
