import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest

import tuner
from families import FAMILIES
from support import QUICK_ON_BOTH, ROOT, assert_same_bits, noise, run_python, sampled
from tuner import ops
from tuner.backends.cpu import backend, library
from tuner.backends.cpu.host import host_cpu

WEIGHTS = noise((30, 44), seed=5)


def several(x, picks):
    large = ops.resize(x, (30, 44), mode="linear") * WEIGHTS
    return ops.take(ops.resize(large, (300, 400), mode="cubic"), picks, 0), ops.argwhere(large > 0.5), large


INPUTS = noise((12, 17)), np.array([299, 0, -7])


@pytest.fixture
def saved(tmp_path):
    tuner.compile(several, *INPUTS, threads=2).save(tmp_path / "é program")
    return tmp_path / "é program"


def edited(path, edit):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    edit(manifest := json.loads(members["program.json"]))
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (members | {"program.json": json.dumps(manifest)}).items():
            archive.writestr(name, content)
    return path


@pytest.mark.sweep(2, on_opencl=6)
@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_is_the_same_once_loaded(name, target, tmp_path):
    program, inputs = FAMILIES[name]
    compiled = sampled(program, *inputs, seed=1, target=target)
    compiled.save(tmp_path / "saved")
    loaded = tuner.load(tmp_path / "saved")
    results = (each if isinstance(each, tuple) else [each] for each in (loaded(*inputs), compiled(*inputs)))
    for actual, expected in zip(*results, strict=True):
        assert_same_bits(actual, expected)
    assert [(k.name, k.config, k.source) for k in loaded.kernels] == [
        (k.name, k.config, k.source) for k in compiled.kernels
    ]


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_any_thread_count(saved, threads):
    loaded = pickle.loads(pickle.dumps(tuner.load(saved, threads)))
    for actual, expected in zip(loaded(*INPUTS), tuner.compile(several, *INPUTS)(*INPUTS), strict=True):
        assert_same_bits(actual, expected)
    assert f"{threads} thread" in loaded.explain()


def test_a_loaded_program_checks_its_arguments(saved):
    loaded = tuner.load(saved)
    with pytest.raises(IndexError, match="300"):
        loaded(INPUTS[0], np.array([300, 0, 0]))
    with pytest.raises(ValueError, match=r"x has shape \(3, 3\)"):
        loaded(noise((3, 3)), INPUTS[1])


def test_saving_again_gives_the_same_file(saved, tmp_path):
    tuner.compile(several, *INPUTS, threads=2).save(tmp_path / "again")
    tuner.load(saved).save(tmp_path / "copy")
    assert saved.read_bytes() == (tmp_path / "again").read_bytes() == (tmp_path / "copy").read_bytes()


def test_loading_compiles_nothing_and_needs_no_search_library(saved, tmp_path):
    code = f"""
        import sys, llvmlite.binding, numpy as np
        sys.modules.update(dict.fromkeys(["optuna", "xgboost", "sqlalchemy", "alembic", "scipy", "pyopencl"]))
        del llvmlite.binding.parse_assembly
        sys.addaudithook(lambda event, _: event in ("sqlite3.connect", "pickle.find_class") and sys.exit(event))
        import tuner
        print(tuner.load({str(saved)!r})(np.zeros((12, 17), "float32"), np.arange(3))[0].shape)
    """
    assert run_python(code, TUNER_CACHE=tmp_path / "empty") == "(3, 400)"


def test_compile_and_load_with_no_home_and_nothing_writable(target, tmp_path):
    """Root may write anywhere, so Python is told to refuse instead."""
    tuner.compile(several, *INPUTS, target=target).save(tmp_path / "saved")
    code = f"""
        import errno, os, pwd, sys, warnings
        warnings.simplefilter("error")
        sys.dont_write_bytecode = True
        for name in [name for name in os.environ if name.startswith(("HOME", "XDG_", "TUNER_"))]:
            del os.environ[name]
        pwd.getpwuid = {{}}.__getitem__

        def refuse(event, arguments):
            writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR) and arguments[0] != os.devnull
            writes = writes or (event == "sqlite3.connect" and arguments[0] != ":memory:")
            if writes or event in ("os.mkdir", "os.rename"):
                raise OSError(errno.EROFS, "Read-only file system")

        sys.addaudithook(refuse)
        import numpy as np, tuner
        x = np.ones((12, 17), "float32")
        print(tuner.compile(lambda x: x + 2, x, target={target!r})(x).sum())
        print(tuner.load({str(tmp_path / "saved")!r})(x, np.arange(3))[0].shape)
    """
    assert run_python(code, POCL_CACHE_DIR=tmp_path).splitlines() == ["612.0", "(3, 400)"]


def test_code_for_another_cpu_is_refused(saved, tmp_path):
    other = "cpu:x86-64-v3" if host_cpu().is_arm else "cpu:arm64"
    foreign = tuner.compile(several, *INPUTS, target=other)
    foreign.save(tmp_path / "foreign")
    with pytest.raises(tuner.TunerError, match="can be saved for another machine"):
        foreign(*INPUTS)
    with pytest.raises(tuner.TunerError, match=f"foreign: the code is for {other[4:]}"):
        tuner.load(tmp_path / "foreign")
    with pytest.raises(tuner.TunerError, match="without avx1024"):
        tuner.load(edited(saved, lambda manifest: manifest["machine"]["features"].append("avx1024")))


def test_another_driver_builds_from_the_source(opencl, tmp_path):
    compiled = tuner.compile(several, *INPUTS, target=opencl)
    compiled.save(tmp_path / "saved")
    loaded = tuner.load(edited(tmp_path / "saved", lambda manifest: manifest["machine"].update(driver="0")))
    assert_same_bits(loaded(*INPUTS)[0], compiled(*INPUTS)[0])


@pytest.mark.parametrize("db", ["{}/secret.db", "{}/secret.jsonl", "secret://someone@/secret"])
def test_a_file_does_not_tell_where_the_database_is(db, tmp_path):
    (tmp_path / "secret.db").write_text("no database")
    with pytest.warns(UserWarning, match="secret"):
        compiled = tuner.compile(several, *INPUTS, db=db.format(tmp_path))
    assert "secret" in compiled.explain()
    compiled.save(saved := tmp_path / "saved")
    with zipfile.ZipFile(saved) as archive:
        content = b"".join(map(archive.read, archive.namelist()))
    assert [text for text in ("secret", str(tmp_path), str(ROOT)) if text.encode() in content] == []

    edited(saved, lambda manifest: manifest["kernels"][0].update(notes=compiled.kernels[0].notes))
    tuner.load(saved).save(saved)
    assert "secret" not in tuner.load(saved).explain()


def test_equal_kernels_are_translated_and_loaded_once(tmp_path, monkeypatch):
    def chain(x):
        for _ in range(50):
            x = x @ np.eye(8, dtype="float32")
        return x

    x, translated, loaded = noise((8, 8)), [], []
    compiled = tuner.compile(chain, x)
    translate, load = backend.translate, library.Library
    monkeypatch.setattr(backend, "translate", lambda kernel, cpu: translated.append(kernel) or translate(kernel, cpu))
    monkeypatch.setattr(library, "Library", lambda *given: loaded.append(given) or load(*given))
    compiled.save(tmp_path / "saved")
    assert_same_bits(tuner.load(tmp_path / "saved")(x), x)
    assert (len(compiled.kernels), len(translated), loaded) == (50, len(compiled.kernels[0].plan.kernels), [])


def test_a_newer_format_is_refused(saved):
    with pytest.raises(tuner.TunerError, match=r"format version 99.*upgrade"):
        tuner.load(edited(saved, lambda manifest: manifest.update(version=99)))


def test_damage_is_named_or_harmless(saved):
    whole, expected, rng, refused = saved.read_bytes(), tuner.load(saved)(*INPUTS), np.random.default_rng(0), 0
    for place in [*rng.integers(len(whole), size=60), *range(len(whole) - 300, len(whole), 3)]:
        for damaged in (whole[:place], whole[:place] + bytes([whole[place] ^ 0x55]) + whole[place + 1 :]):
            saved.write_bytes(damaged)
            try:
                assert_same_bits(tuner.load(saved)(*INPUTS)[0], expected[0])
            except tuner.TunerError as error:
                refused += str(saved) in str(error)
    assert refused > 200


def test_what_cannot_be_saved_leaves_the_old_file(saved):
    before = saved.read_bytes()
    with pytest.raises(ValueError, match="cannot write"):
        tuner.load(saved).save(saved / "below")
    assert (saved.read_bytes(), list(saved.parent.iterdir())) == (before, [saved])


@QUICK_ON_BOTH
def test_a_file_of_release_0_1_0_still_loads(target, tmp_path):
    """They hold `several`, for OpenCL and for the lowest CPU of each kind."""
    kind = "opencl" if target == "opencl" else "arm64" if host_cpu().is_arm else "x86-64-v2"
    loaded = tuner.load(Path(__file__).with_name("formats") / f"1-{kind}")
    assert [kernel.name for kernel in loaded.kernels] == ["resize+multiply", "resize", "take", "greater+argwhere"]
    loaded.save(tmp_path / "again")
    for program in (loaded, tuner.load(tmp_path / "again")):
        for actual, expected in zip(program(*INPUTS), several(*INPUTS), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-5, strict=True)
