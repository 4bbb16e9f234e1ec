"""A jitted function is traced again when something that it reads has changed, and only then."""

import array
import collections
import dataclasses
import functools
import logging
import sys
import threading
import tracemalloc
import types

import numpy as np
import pytest
from PIL import Image

import tuner
from support import assert_same_bits
from tuner import ops
from tuner.api import jit

X = np.float64([1, 2])
BOX = "class Box:\n    def __init__(self): self.gain = 2\n"

# Each is a module that defines f, then a change to that module.
CHANGES = {
    "global": ("g = 2\nf = lambda x: x * g", "g = 3"),
    "sign of zero": ("g = 0.0\nf = lambda x: x * g", "g = -0.0"),
    "type": ("g = 1\nf = lambda x: x * (g is True)", "g = True"),
    "builtin": ("f = lambda x: abs(-x)", "abs = lambda x: x"),
    "closure": (
        "def make(g):\n    def change():\n        nonlocal g; g += 1\n    return lambda x: x * g, change\n"
        "f, change = make(2)",
        "change()",
    ),
    "element": ("g = np.ones(2)\nf = lambda x: x * g", "g[0] = 5"),
    "one element": ("g = np.ones(2)\nf = lambda x: x * g[-1]", "g[1] = 5"),
    "strided": ("b = np.ones((3, 4)); g = b[::2, ::-2].T\nf = lambda x: x * g", "b[2, 1] = 5"),
    "reduced": ("g = np.ones(2)\nf = lambda x: x * g.sum()", "g[0] = 5"),
    "read-only view": ("b = np.ones(1); g = np.broadcast_to(b, 2)\nf = lambda x: x * g", "b[0] = 5"),
    "read-only buffer": (
        "b = bytearray(2); g = np.frombuffer(memoryview(b).toreadonly(), 'u1')\nf = lambda x: x * g",
        "b[0] = 5",
    ),
    "masked": ("g = np.ma.array([1, 2], mask=False)\nf = lambda x: x * g.sum()", "g[0] = np.ma.masked"),
    "unfrozen": ("g = np.ones(2); g.setflags(write=False)\nf = lambda x: x * g", "g.setflags(write=True); g[0] = 5"),
    "buffer": ("g = array.array('d', [1, 2])\nf = lambda x: x * g", "g[0] = 5"),
    "image": ("g = Image.new('L', (2, 1))\nf = lambda x: ops.add(x, g)", "g.putpixel((0, 0), 5)"),
    "list": ("g = [1, 2]\nf = lambda x: x * g", "g[0] = 5"),
    "longer list": ("g = [1]\nf = lambda x: x * sum(g)", "g.append(5)"),
    "last item": ("g = [1]\nf = lambda x: x * g[-1]", "g.append(5)"),
    "dict": ("g = {'a': [np.ones(2)]}\nf = lambda x: x * g['a'][0]", "g['a'][0][1] = 5"),
    "new key": ("g = {}\nf = lambda x: x * g.get('a', 1)", "g['a'] = 5"),
    "computed key": ("g = {'a': 1}\nf = lambda x: x * sum([g[k] for k in 'a'])", "g['a'] = 5"),
    "set": ("g = set()\nf = lambda x: x * (1 in g)", "g.add(1)"),
    "chain map": ("g = collections.ChainMap({'a': 1})\nf = lambda x: x * g['a']", "g['a'] = 5"),
    "attribute": (BOX + "g = Box()\nf = lambda x: x * g.gain", "g.gain = 5"),
    "either": (BOX + "g, h = Box(), Box()\nf = lambda x: x * (g if x.ndim else h).gain", "g.gain = 5"),
    "new attribute": (BOX + "g = Box()\nf = lambda x: x * getattr(g, 'bias', 1)", "g.bias = 5"),
    "class attribute": ("class C: gain = 2\ng = C()\nf = lambda x: x * g.gain", "C.gain = 5"),
    "slots": (
        "@dataclasses.dataclass(slots=True)\nclass C: gain: int\ng = C(2)\nf = lambda x: x * dataclasses.astuple(g)[0]",
        "g.gain = 5",
    ),
    "named tuple": ("g = collections.namedtuple('T', 'w')(np.ones(2))\nf = lambda x: x * g.w", "g.w[0] = 5"),
    "passed on": ("g = types.SimpleNamespace(a=2)\nh = lambda s: s.a\nf = lambda x: x * h(g)", "g.a = 5"),
    "property": (BOX + "    p = property(lambda s: s.gain + 1)\ng = Box()\nf = lambda x: x * g.p", "g.gain = 5"),
    "getattr": (BOX + "    def __getattr__(s, n): return s.gain\ng = Box()\nf = lambda x: x * g.p", "g.gain = 5"),
    "method": (BOX + "    def m(s, x): return x * s.gain\ng = Box()\nf = lambda x: g.m(x)", "g.gain = 5"),
    "other method": (BOX + "    def m(s, x): return x\ng = Box()\nf = lambda x: g.m(x)", "Box.m = lambda s, x: -x"),
    "bound method": (BOX + "    def m(s, x): return x * s.gain\ng = Box()\nf = g.m", "g.gain = 5"),
    "class method": ("class C:\n    a = 2\n    m = classmethod(lambda c, x: x * c.a)\nf = lambda x: C.m(x)", "C.a = 5"),
    "super": (
        BOX + "    def m(s): return s.gain\nclass C(Box):\n    def m(s): return super().m()\n"
        "g = C()\nf = lambda x: x * g.m()",
        "g.gain = 5",
    ),
    "callable": (BOX + "    def __call__(s, x): return x * s.gain\nf = Box()", "f.gain = 5"),
    "constructor": ("g = 2\nclass C:\n    def __init__(s): s.a = g\nf = lambda x: x * C().a", "g = 5"),
    "helper": ("g = 2\nh = lambda n: h(n - 1) if n else g\nf = lambda x: x * h(2)", "g = 5"),
    "other helper": ("h = lambda x: x\nf = lambda x: h(x)", "h = lambda x: -x"),
    "other code": ("f = lambda x: x", "f.__code__ = (lambda x: -x).__code__"),
    "function attribute": ("f = lambda x: x * f.gain\nf.gain = 2", "f.gain = 5"),
    "jitted helper": ("g = 2\nh = tuner.jit(lambda x: x * g)\nf = lambda x: h(x)", "g = 5"),
    "dispatch": (
        "g = 2\nh = functools.singledispatch(abs)\nh.register(int, lambda n: g)\nf = lambda x: x * h(1)",
        "g = 5",
    ),
    "default": ("g = np.ones(2)\nf = lambda x, a=g: x * a", "g[0] = 5"),
    "keyword default": ("f = lambda x, *, a=2: x * a", "f.__kwdefaults__['a'] = 5"),
    "partial": ("g = np.ones(2)\nf = functools.partial(ops.multiply, y=g)", "g[0] = 5"),
    "inner partial": ("g = [2]\nh = functools.partial(lambda a, x: x * a[0], g)\nf = lambda x: h(x)", "g[0] = 5"),
    "module": ("settings.gain = 2\nf = lambda x: x * settings.gain", "settings.gain = 5"),
    "import": ("settings.gain = 2\ndef f(x):\n    from settings import gain\n    return x * gain", "settings.gain = 5"),
    "globals": ("g = 2\nf = lambda x: x * globals()['g']", "g = 5"),
}

# Each is a module that defines f, then a change that f cannot see.
NO_CHANGES = {
    "equal number": ("g = 2.5\nf = lambda x: x * g", "g = float('2.5')"),
    "NaN": ("g = np.full(2, np.nan)\nf = lambda x: x * g", "g[0] = np.nan"),
    "other attribute": (BOX + "g = Box()\nf = lambda x: x * g.gain", "g.frame = 5"),
    "other item": ("g = {'a': 2, 'b': np.ones(2)}\nf = lambda x: x * g['a']", "g['b'][0] = 5"),
    "other row": ("g = np.ones((2, 2))\nf = lambda x: x * g[0] * g.shape[0]", "g[1] = 5"),
    "unread by a method": (BOX + "    def m(s, x): return x * s.gain\ng = Box()\nf = g.m", "g.frame = 5"),
    "counter": ("n = 0\ndef f(x):\n    global n; n += 1\n    return x", "n = 0"),
    "counters": (BOX + "g, d = Box(), [0]\ndef f(x):\n    g.gain += 1; d[0] += 1\n    return x", "f(1)"),
    "log": ("log = []\nf = lambda x: log.append(x) or x", "log.clear()"),
    "logger": ("log = logging.getLogger('test')\nf = lambda x: log.debug('f') or x", "log.info('other')"),
    "log in an object": (
        "class C:\n    def __call__(s, x):\n        s.n += 1; s.log.append(x); s.last = x\n        return x\n"
        "g = C(); g.n, g.log, g.last = 0, [], None\nf = lambda x: g(x)",
        "pass",
    ),
}


@pytest.fixture
def module(monkeypatch):
    monkeypatch.setitem(sys.modules, "settings", settings := types.ModuleType("settings"))
    modules = array, collections, dataclasses, functools, logging, settings, tuner, types
    return {"__name__": __name__, "np": np, "ops": ops, "Image": Image} | {each.__name__: each for each in modules}


@pytest.fixture
def compilations(monkeypatch):
    made = []
    monkeypatch.setattr(jit, "compile", functools.wraps(tuner.compile)(lambda *a: made.append(1) or tuner.compile(*a)))
    jit.compile.__kwdefaults__ = {}
    return made


@pytest.mark.parametrize("case", CHANGES)
def test_a_change_is_seen(case, module, compilations):
    source, change = CHANGES[case]
    exec(source, module)
    jitted = tuner.jit(module["f"])
    before = jitted(X)
    assert_same_bits(jitted(X), before)
    assert len(compilations) == 1
    exec(change, module)
    assert_same_bits(jitted(X), module["f"](X))
    assert jitted(X).tobytes() != before.tobytes()


@pytest.mark.parametrize("case", NO_CHANGES)
def test_what_is_not_read_may_change(case, module, compilations):
    source, change = NO_CHANGES[case]
    exec(source, module)
    jitted = tuner.jit(module["f"])
    jitted(X)
    exec(change, module)
    jitted(X)
    assert len(compilations) == 1


def test_old_and_new_shapes_agree():
    gain = np.ones(1)
    jitted = tuner.jit(lambda x: x * gain)
    jitted(X)
    gain[0] = 5
    assert (jitted(X[:1]).tolist(), jitted(X).tolist()) == ([5], [5, 10])


def test_a_function_that_changes_what_it_reads_is_traced_for_each_call():
    state, rng, same = types.SimpleNamespace(step=0), np.random.default_rng(0), np.random.default_rng(0)

    def advance(state):
        state.step += 1
        return state.step

    stepped, noisy = tuner.jit(lambda x: x * advance(state)), tuner.jit(lambda x: x + rng.random())
    for step in range(1, 9):
        assert_same_bits(stepped(X), X * step)
        assert_same_bits(noisy(X), X + same.random())
    with pytest.warns(UserWarning, match=r"it reads state\.step, which has changed"):
        stepped(X)


@pytest.mark.parametrize("mmap_mode", [None, "r"])
def test_a_read_only_array_is_not_copied(mmap_mode, tmp_path):
    np.save(tmp_path / "table.npy", np.ones(1 << 20))
    table = np.load(tmp_path / "table.npy", mmap_mode) if mmap_mode else np.ones(1 << 20)
    table.flags.writeable = False
    view = table[::2]
    jitted = tuner.jit(lambda x: x * view.max())
    tuner.jit(lambda x: x * 1.0)(X)
    tracemalloc.start()
    jitted(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < view.nbytes / 2


def test_an_assertion_does_not_capture_the_test_runner(compilations, monkeypatch):
    @tuner.jit
    def checked(x, bits):
        assert bits == 3
        return x * bits

    checked(X, 3)
    monkeypatch.setenv("ANYTHING", "changes the runner's own state")
    checked(X, 3)
    assert len(compilations) == 1


def test_a_users_module_with_the_name_of_a_standard_one(tmp_path, monkeypatch):
    (tmp_path / "tabnanny.py").write_text("gain = 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "tabnanny", None)  # so that it is removed again
    del sys.modules["tabnanny"]
    import tabnanny

    scaled, x = tuner.jit(lambda x: x * tabnanny.gain), np.ones(3, "float32")
    assert scaled(x)[0] == 1
    tabnanny.gain = 5
    assert scaled(x)[0] == 5


BY_MODULE = 1


def test_rows_events_and_indirect_routes(monkeypatch):
    row, event, table, x = np.ones(2, [("gain", "f4")])[0], threading.Event(), {"gain": 1.0}, np.ones(3, "float32")
    wrapped = np.frompyfunc(lambda n: n * table["gain"], 1, 1)
    for function, change in [
        (lambda x: x * row["gain"], lambda: row.__setitem__("gain", 5)),
        (lambda x: x * (5 if event.is_set() else 1), event.set),
        (lambda x: x * wrapped(1), lambda: table.update(gain=5.0)),
        (lambda x: x * sys.modules[__name__].BY_MODULE, lambda: monkeypatch.setitem(globals(), "BY_MODULE", 5)),
    ]:
        jitted = tuner.jit(function)
        assert jitted(x)[0] == 1
        change()
        assert jitted(x)[0] == 5
