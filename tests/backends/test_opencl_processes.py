"""OpenCL programs in a process that forks, exits, or has build options in its environment."""

import zipfile

import numpy as np
import pytest

import tuner
from support import run_python
from tuner.backends.opencl import programs
from tuner.backends.opencl.translate import PREAMBLE

FAST_MATH = "-cl-fast-relaxed-math"


@pytest.mark.slow
@pytest.mark.parametrize(
    "call", ["double(x)", "double(there)", "tuner.compile(lambda x: x * 3, x[: next(lengths)], target='opencl')"]
)
def test_daemon_threads_let_the_process_exit(opencl, call):
    code = f"""
        import atexit, itertools, threading
        called = threading.Event()

        @atexit.register
        def still_running():
            called.clear()
            print(called.wait(60))

        import numpy as np, pyopencl as cl, pyopencl.array, tuner
        x, lengths = np.ones(9999, "float32"), itertools.count(1)
        double = tuner.compile(lambda x: x * 2, x, target="opencl")
        there = cl.array.to_device(cl.CommandQueue(cl.create_some_context(interactive=False)), x)

        def work():
            while True:
                {call}
                called.set()

        for _ in range(3):
            threading.Thread(target=work, daemon=True).start()
        called.wait()
    """
    assert run_python(code) == "True"


@pytest.mark.slow
def test_a_fork_pool_hands_back_the_error(opencl, tmp_path):
    code = f"""
        import copy, multiprocessing, numpy as np, tuner
        x = np.ones(9, "float32")
        fixed = tuner.compile(lambda x: x * 2, x, target="opencl")
        fixed.save({str(tmp_path / "saved")!r})
        any_size = tuner.compile(lambda x: x * 2, tuner.Spec((None,), "float32"), target="opencl")
        with multiprocessing.get_context("fork").Pool(1) as pool:
            for program in (fixed, any_size, tuner.load({str(tmp_path / "saved")!r})):
                try:
                    pool.apply_async(program, (x,)).get(60)
                except tuner.TunerError as error:
                    print(error)
                print(pool.apply_async(copy.copy, (program,)).get(60)(x).sum())
    """
    error = "OpenCL does not survive fork; start worker processes with spawn or forkserver"
    assert run_python(code).splitlines() == [error, "18.0"] * 3


@pytest.mark.slow
@pytest.mark.parametrize(("before", "answer"), [("", "18.0"), ("cl.create_some_context(False)", "not survive fork")])
def test_a_pool_forked_before_the_first_program(opencl, before, answer):
    code = f"""
        import multiprocessing, numpy as np, pyopencl as cl
        from tuner import TunerError, compile
        {before}
        with multiprocessing.get_context("fork").Pool(1) as pool:
            x = np.ones(9, "float32")
            try:
                print(pool.apply_async(compile(lambda x: x * 2, x, target="opencl"), (x,)).get(60).sum())
            except TunerError as error:
                print(error)
    """
    assert answer in run_python(code)


@pytest.mark.slow
@pytest.mark.parametrize("variable", ["PYOPENCL_BUILD_OPTIONS", "POCL_EXTRA_BUILD_FLAGS"])
def test_build_options_change_no_answer_now_or_later(opencl, tmp_path, variable):
    code = f"""
        import os, numpy as np, tuner
        x, path = np.array([np.nan, 1, 1e-40, -0.0], "float32"), {str(tmp_path / "saved")!r}
        def program(x):
            return x != x, (x + 1e8) - 1e8, x * 3 + 0
        compiled = tuner.compile(program, x, target="opencl")
        if not os.path.exists(path):
            compiled.save(path)
        for each in (compiled, tuner.load(path)):
            print([a.tobytes() for a in each(x)] == [a.tobytes() for a in program(x)])
        print(os.environ[{variable!r}])
    """
    for options in (f"-DUNUSED {FAST_MATH} -cl-denorms-are-zero", ""):
        printed = run_python(code, TUNER_CACHE=tmp_path / "cache", **{variable: options})
        assert printed == f"True\nTrue\n{options}".strip()


def test_fast_math_from_an_unknown_source_is_refused(opencl, monkeypatch):
    monkeypatch.setattr(programs, "_OPTION_VARIABLES", ())
    monkeypatch.setenv("PYOPENCL_BUILD_OPTIONS", FAST_MATH)
    with pytest.raises(tuner.TunerError, match="set to build with fast math"):
        tuner.compile(lambda x: x * 1.375, tuner.Spec((13, 7), "float32"), target=opencl)


def test_a_saved_binary_of_unknown_options_is_built_again(opencl, tmp_path):
    """The file has the source of a negation, without the preamble, beside the binary of another function."""
    x, members = np.array([1, -2], "float32"), []
    for function in (tuner.ops.negative, tuner.ops.absolute):
        tuner.compile(function, x, target=opencl).save(tmp_path / "saved")
        with zipfile.ZipFile(tmp_path / "saved") as archive:
            members.append({name: archive.read(name) for name in archive.namelist()})
    with zipfile.ZipFile(tmp_path / "mixed", "w") as archive:
        for name, content in members[0].items():
            is_code = name.startswith("code")
            archive.writestr(name, members[1][name] if is_code else content.replace(PREAMBLE.encode(), b""))
    assert tuner.load(tmp_path / "mixed")(x).tolist() == [-1, 2]
