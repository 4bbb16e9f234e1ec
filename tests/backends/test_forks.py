"""A child is forked while another thread is at a chosen point of compiling, and must be able to compile."""

import textwrap

import pytest

from support import run_python

_START = """
import faulthandler, os, sys, threading, time
import numpy as np
import tuner

x = np.float32([-1, 2])
arrived = threading.Event()

def linger():
    if threading.current_thread() is not threading.main_thread() and not arrived.is_set():
        arrived.set()
        time.sleep(0.3)

def compiles():
    return tuner.compile(lambda x: abs(x) + 1, x)(x).tolist() == [2, 3]

def child_can(work):
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    faulthandler.dump_traceback_later(60, exit=True)
    os._exit(0 if work() else 1)

def fork_during(work, in_child=compiles):
    thread = threading.Thread(target=work)
    thread.start()
    assert arrived.wait(60)
    assert child_can(in_child)
    thread.join()
    assert compiles()
"""


def run(code):
    run_python(_START + textwrap.dedent(code))


@pytest.mark.slow
@pytest.mark.parametrize("module", ["tuner.compiled.kernel", "llvmlite.binding.targets"])
def test_during_the_first_import(module):
    run(f"""
        def watch(event, arguments):
            if event == "exec" and {module.replace(".", "/")!r} + ".py" in getattr(arguments[0], "co_filename", ""):
                linger()
        sys.addaudithook(watch)
        fork_during(compiles)
    """)


@pytest.mark.slow
def test_during_an_import_that_folding_a_constant_needs():
    run("""
        from tuner import ops
        def watch(event, arguments):
            if event == "import" and arguments[0].startswith("scipy.special."):
                linger()
        def erf():
            from tuner.templates.operators.ufuncs import DEFINITIONS
            return DEFINITIONS["erf"].reference(x)[1] > 0.99
        sys.addaudithook(watch)
        fork_during(erf, erf)
    """)


def test_during_a_cached_property():
    run("""
        from tuner.templates.scheduling.schedule import Schedule
        plan = Schedule.plan
        Schedule.plan = lambda *arguments: linger() or plan(*arguments)
        fork_during(compiles)
    """)


@pytest.mark.parametrize("work", ["lambda: tuner.compile(lambda x: -x, x)", "held.clear"])
def test_while_llvm_builds_or_unloads(work):
    run(f"""
        from llvmlite.binding import ffi
        from tuner.backends.cpu import host, jit
        assert compiles()
        held = [jit.link(jit.build_object("define void @f() {{ ret void }}", host.host_cpu()), ["f"], {{}})]
        ffi.register_lock_callback(linger, lambda: None)
        fork_during({work}, lambda: tuner.compile(lambda x: x * x, x)(x).tolist() == [1, 4])
    """)


def test_while_sqlite_reads(tmp_path):
    """Every query on a log takes the mutex of the one connection that holds it."""
    (tmp_path / "log.jsonl").write_text("\n")
    run(f"""
        from tuner.database.sql.connections import _loaded_log
        from pathlib import Path
        os.environ["TUNER_DB"] = log = {str(tmp_path / "log.jsonl")!r}
        _loaded_log(Path(log), os.stat(log).st_mtime_ns, 1).set_progress_handler(linger, 1)
        fork_during(compiles)
    """)


def test_a_programs_own_import_does_not_hold_up_a_fork(tmp_path):
    (tmp_path / "server.py").write_text("import __main__\n__main__.arrived.set()\n__main__.done.wait()")
    run(f"""
        sys.path.append({str(tmp_path)!r})
        tuner.forks._IMPORT_PATIENCE_SECONDS, done = 1e9, threading.Event()
        threading.Thread(target=__import__, args=["server"]).start()
        arrived.wait()
        print(child_can(compiles) or os._exit(1))
        done.set()
    """)
