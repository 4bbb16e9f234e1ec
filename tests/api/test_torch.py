"""PyTorch's modules under `torch.compile` and `tuner.compile`."""

import gc
import pickle
import sys
import warnings
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import tuner
from support import needs_torch, run_python
from tuner.api import compiler
from tuner.compiled.compiled import Compiled

torch = needs_torch()
nn = torch.nn
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", "tensor-tuner")
        yield


@pytest.fixture
def built(monkeypatch):
    """The programs that have been compiled."""
    programs = []
    monkeypatch.setattr(compiler, "Compiled", lambda *given: programs.append(Compiled(*given)) or programs[-1])
    return programs


def network():
    net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 1))
    net(torch.randn(4, 3, 9, 9))
    return net.eval()


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


X = torch.randn(2, 3, 9, 10)
BOTH_WAYS = pytest.mark.parametrize(
    "way", [lambda net: torch.compile(net, backend="tuner"), lambda net: tuner.compile(net, X)]
)


def test_the_backend_needs_no_import_and_starts_no_threads_of_its_own():
    code = """
        import os, torch
        x, threads = torch.ones(1000, 1000), lambda: len(os.listdir("/proc/self/task"))
        double = torch.compile(lambda x: x * 2, backend="tuner", options={"threads": 2})
        double(x[:2] + 1), double(x[:3] + 1)
        torch.set_num_threads(2)
        before = (x * 3).sum(), threads()
        print(int(double(x).sum()), threads() - before[1])
    """
    assert run_python(code) == "2000000 0"


@BOTH_WAYS
def test_a_changed_weight_is_seen_by_the_next_call(way, built):
    compiled = way(net := network())
    changes = [
        lambda: net[0].weight.mul_(2),
        lambda: net[3].weight.data[1, 2].fill_(5),
        lambda: net.load_state_dict(network().state_dict()),
        lambda: net.load_state_dict(network().state_dict(), assign=True),
        lambda: setattr(net[0].bias, "data", torch.ones(8)),
        lambda: (net.train()(X), net.eval()),
    ]
    for change in (lambda: None, *changes):
        change()
        for _ in range(2):
            assert_close(compiled(X), net(X))
    assert len(built) == 1 + len(changes)
    assert [len(each.inputs) for each in built] == [1] * len(built)


def test_a_weight_that_numpy_holds_or_that_keeps_changing_is_an_input(built):
    view, compiled = (net := network())[0].weight.detach().numpy(), tuner.compile(net, X)
    for turn in range(6):
        view[0] += 1
        net[3].bias.data += turn
        assert_close(compiled(X), net(X))
    assert [len(each.inputs) for each in built] == [2, 2, 3]
    assert_close(torch.from_numpy(pickle.loads(pickle.dumps(compiled))(X.numpy())), net(X))


def test_programs_that_share_a_weight_each_see_its_change():
    net = network()
    first, second = tuner.compile(net, X), tuner.compile(net, X)
    before = second(X)
    net[0].weight.data *= 2
    assert_close(first(X), second(X))
    assert not torch.allclose(second(X), before)


def test_modules_of_one_class_keep_their_own_weights_and_are_freed(built):
    nets = [network(), network()]
    for net in nets * 2:
        assert_close(torch.compile(net, backend="tuner")(X), net(X))
    assert len(built) == 2
    program = weakref.ref(built.pop())
    del net, nets[1]
    gc.collect()
    assert program() is None


@pytest.mark.parametrize("dynamic", [False, True])
def test_tensors_of_any_strides_go_in_and_out_without_a_copy(dynamic, monkeypatch):
    def function(x):
        return x.sin() * 2

    calls, call = [], Compiled.__call__
    monkeypatch.setattr(Compiled, "__call__", lambda self, *x: calls.append((x[0], call(self, *x))) or calls[-1][1])
    compiled = torch.compile(function, backend="tuner", dynamic=dynamic)
    for x in (X, X.contiguous(memory_format=torch.channels_last), X[:, 1:, ::2, 3:], X[:, :1].expand(X.shape)):
        assert_close(result := compiled(x), expected := function(x))
        assert result.stride() == expected.stride()
        assert [array.ctypes.data for array in calls[-1]] == [x.data_ptr(), result.data_ptr()]
        assert calls[-1][0].flags.c_contiguous


def test_symbolic_sizes_compile_once(built):
    compiled = torch.compile(lambda x, n: x.flatten(1)[:, :n].sum(1) / x.shape[0], backend="tuner", dynamic=True)
    for batch, n in ((4, 20), (7, 33), (11, 8)):
        x = torch.randn(batch, 5, 9)
        assert_close(compiled(x, n), x.flatten(1)[:, :n].sum(1) / batch)
    assert len(built) == 1


def test_a_write_to_an_input_and_a_view_of_it_reach_the_caller():
    x = torch.ones(3, 4)
    view = torch.compile(lambda x: x.mul_(2)[1], backend="tuner")(x)
    view += 1
    assert x[:, 0].tolist() == [2, 3, 2]


def _lacking(x):
    y = torch.lgamma(x.abs() + 1) * 2
    return torch.lgamma(y.exp()).cummax(1)[0] + 1


@pytest.mark.parametrize(
    ("function", "x", "named"),
    [
        (_lacking, X, ["aten.lgamma", "aten.cummax"]),
        (lambda x: nn.functional.max_pool2d(x * 2, 2, return_indices=True)[1] + 1, X, ["result 1 of aten.max_pool2d"]),
        (lambda x: (x * 2).bfloat16().sin().cos().float() + 1, X, ["torch.bfloat16"]),
        (lambda x: x * 2, X.to("meta"), ["a meta tensor"]),
        (lambda x: x * 2, X.clone().requires_grad_(), ["gradients"]),
    ],
)
def test_what_we_lack_runs_in_pytorch_with_one_warning(function, x, named):
    compiled = torch.compile(function, backend="tuner")
    with warnings.catch_warnings(record=True) as caught, torch.enable_grad():
        warnings.simplefilter("always")
        for _ in range(2):
            assert_close(result := compiled(x), function(x))
    ours = [str(each.message) for each in caught if "tensor-tuner" in str(each.message)]
    assert len(ours) == len(named)
    assert all(name in message for name, message in zip(named, ours, strict=True))
    assert result.requires_grad == x.requires_grad


class Branching(nn.Module):
    def forward(self, x, scale):
        return {"y": x * scale if x.shape[0] % 2 == 0 else -x, "total": x.sum(), "nothing": None}


def test_compile_keeps_a_modules_structure_and_refuses_what_was_not_exported(tmp_path):
    compiled, x = tuner.compile(Branching(), tuner.Spec((tuner.Dim("n", typical=4),), "float32"), 3), torch.ones(6)
    assert_close(compiled(x, 3), Branching()(x, 3))
    assert [type(each) for each in compiled(x.numpy(), 3)] == [np.ndarray] * 2
    assert compiled.run({"x": x})["output 1"] == 6
    compiled.save(tmp_path / "saved")
    for call, message in (
        (lambda: compiled(x, 4), "pass 3"),
        (lambda: tuner.load(tmp_path / "saved")(x[:5]), "exported for"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


class Settable(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.scale, self.t, self.table = nn.ReLU(), 2.0, torch.ones(10), np.ones(10, np.float32)
        self.config = SimpleNamespace(shifts=[1])
        self.register_buffer("b", torch.ones(10), persistent=False)

    def forward(self, x):
        y = self.layer(x) * self.scale + self.t + torch.tensor(self.table) + self.b * len(self.b)
        return y + sum(self.config.shifts) + self.training


def test_a_changed_layer_or_attribute_is_seen_by_the_next_call(built):
    compiled = tuner.compile(net := Settable(), X)
    changes = [
        lambda: setattr(net, "layer", nn.Tanh()),
        lambda: setattr(net, "scale", 3.0),
        lambda: (net.t.add_(1), net.b.add_(1)),
        lambda: setattr(net.b, "data", torch.ones(1)),
        lambda: net.table.fill(4),
        lambda: net.config.shifts.append(5),
        lambda: net.layer.register_forward_hook(lambda _, given, y: -y),
        net.eval,
    ]
    for change in (*changes, lambda: setattr(net, "scale", float("3"))):
        change()
        assert_close(compiled(X), net(X))
    assert len(built) == 1 + len(changes)


class Assigning(nn.Module):
    def __init__(self, name, value):
        super().__init__()
        self.name, self.value, self.t, self.calls, self.options = name, value, torch.ones(1), 0, {}

    def forward(self, x):
        setattr(self, self.name, self.value(self))
        return x * self.t + self.calls


def test_compiling_leaves_the_module_as_it_was():
    before = dict(vars(net := Assigning("added", lambda net: net.options.update(a=net.t * 2))))
    with pytest.raises(tuner.TunerError, match="changes self"):
        tuner.compile(net, X)
    assert list(map(id, vars(net).values())) == list(map(id, before.values()))
    assert not net.options


class Sharing(nn.Module):
    def forward(self, x):
        y = x.transpose(0, 1) * 2
        return y, y, y.transpose(0, 1).view(-1)[x.shape[0] :], x, x.chunk(2, 1)[1]


def test_results_share_memory_where_the_modules_do():
    compiled = tuner.compile(Sharing(), tuner.Spec(("n", 4), "float32"))
    found, expected = (way(torch.arange(12.0).view(3, 4)) for way in (compiled, Sharing()))
    assert_close(tuple(map(torch.from_numpy, compiled(found[3].numpy()))), expected)
    for result in (*found, *expected):
        result += 1
    assert_close(found, expected)


class Keywords(nn.Module):
    def forward(self, x, bias=None, pair=None):
        return x + pair["a"] - pair["b"]


def test_arguments_are_matched_by_name():
    pair = {"a": X * 2, "b": X * 5}
    exported = torch.export.export(Keywords(), (X,), {"pair": pair})
    for compiled in (tuner.compile(Keywords(), X, None, pair), tuner.compile(exported)):
        assert_close(compiled(pair=dict(reversed(pair.items())), x=X), X * -2)
        with pytest.raises(TypeError, match=r"y was given, but the module was compiled for \(x, "):
            compiled(X, pair=pair, y=X)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: tuner.compile(nn.AdaptiveMaxPool2d(2, return_indices=True), X),
            "aten.adaptive_max_pool2d.* is not supported",
        ),
        (lambda: tuner.compile(network().train(), X), "call .eval"),
        (lambda: tuner.compile(Assigning("t", lambda net: net.t + 1), X), "changes self.t when"),
        (lambda: tuner.compile(Assigning("calls", lambda net: net.calls + 1), X), "changes self.calls when"),
        (lambda: tuner.compile(nn.Dropout(), X), "call .eval"),
        (lambda: tuner.compile(network()), "give an example"),
        (lambda: tuner.compile(network(), X[:, :2]), "torch.export cannot export"),
        (lambda: tuner.compile(network(), X)(X.transpose(2, 3)), "pass shape"),
        (lambda: tuner.compile("absent.pt2"), "cannot read absent.pt2"),
        (lambda: tuner.jit(network()), "use torch.compile"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises(tuner.TunerError, match=message):
        make()


def test_records_of_a_module_are_found_under_torch_compile(db, built):
    tuner.tune(net := network(), X, db=db, trials=4, threads=1)
    assert_close(torch.compile(net, backend="tuner", options={"db": db, "threads": 1})(X), net(X))
    assert [kernel.seconds is not None for kernel in built[-1].kernels] == [True, True]


def test_a_fused_layer_has_the_kernels_of_the_exported_one(built):
    tuner.compile(net := nn.TransformerEncoderLayer(10, 2, 16, batch_first=True).eval(), X[0])
    torch.compile(net, backend="tuner")(X[0])
    exported, fused = ([kernel.workload for kernel in each.kernels] for each in built)
    assert fused == exported


def test_the_option_seconds_tunes(db, built):
    torch.compile(lambda x: x * 2, backend="tuner", options={"db": db, "seconds": 3})(X)
    assert built[-1].kernels[0].seconds
    with pytest.raises(Exception, match="the option 'second' is unknown"):
        torch.compile(lambda x: x * 3, backend="tuner", options={"second": 1})(X)


def test_an_exported_program_is_tuned_from_its_file_and_keeps_its_open_lengths(tune, db, tmp_path, target):
    net = network()
    torch.export.save(
        torch.export.export(net, (X,), dynamic_shapes=[{0: torch.export.Dim("batch")}]), tmp_path / "net.pt2"
    )
    status, _, errors = tune("run", "net.pt2", "--trials", 2, "--target", target)
    assert status == 0, errors
    compiled = tuner.compile(tmp_path / "net.pt2", db=db, strict=True, target=target)
    for x in (X[:1], torch.cat([X, X, X])):
        assert_close(compiled(x), net(x))


def test_outputs_that_share_memory_still_do_after_a_break():
    def function(x):
        y = (x * 2).transpose(0, 1)
        row, (_, half) = y[0], y.chunk(2, 1)
        torch._dynamo.graph_break()
        row.add_(1)
        half.mul_(3)
        return y, row.sum(), (x + 1)[1].as_strided((3, 3), (1, 2), 5)

    with pytest.warns(UserWarning, match="as_strided"):
        assert_close(torch.compile(function, backend="tuner")(X), function(X))


@pytest.mark.parametrize("error", [RuntimeError, ValueError])
def test_an_assertion_on_values_is_not_dropped(error):
    net, good = nn.Module(), torch.tensor([1])
    net.forward = lambda x: nn.functional.one_hot(x, 3)
    compiled = torch.compile(net, backend="tuner") if error is RuntimeError else tuner.compile(net, good)
    for bad, message in ((3, "smaller than num_classes"), (-1, "non-negative")):
        assert compiled(good).tolist() == [[0, 1, 0]]
        with pytest.raises(error, match=message):
            compiled(torch.tensor([bad]))


def test_an_integer_argument_may_turn_negative():
    compiled = torch.compile(lambda x, k: x * k, backend="tuner")
    for k in (2, 3, -1, -2, 5):
        assert_close(compiled(X, k), X * k)


@BOTH_WAYS
def test_a_weight_that_moves_within_its_storage_is_seen(way):
    net, pair = nn.Linear(10, 10), torch.randn(2, 10, 10)
    net.weight.data = pair[0]
    compiled = way(net)
    for weight in (pair[0], pair[1], pair[1].t()):
        net.weight.data = weight
        assert_close(compiled(X), net(X))


def test_a_weight_is_read_in_any_layout_and_keeps_its_mark():
    net = nn.Linear(10, 4)
    net.weight.data, net.bias.data = torch.randn(12, 9)[2:, 1::2].t(), torch._neg_view(torch.randn(4))
    found = tuner.compile(net, X)(X)
    assert torch._C._is_cow_tensor(net.weight)
    assert_close(found, net(X))


def test_a_watched_weight_can_be_resized():
    compiled = tuner.compile(net := Settable(), X)
    net.b.resize_(9, 10).fill_(3)
    assert_close(compiled(X), net(X))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's mappings")
@BOTH_WAYS
def test_weights_that_a_loader_mapped_are_constants_but_numpys_are_not(way, built, tmp_path):
    torch.save((net := nn.Linear(10, 10)).state_dict(), tmp_path / "net.pt")
    net.load_state_dict(torch.load(tmp_path / "net.pt", mmap=True), assign=True)
    np.save(tmp_path / "bias.npy", np.ones(10, np.float32))
    net.bias.data = torch.from_numpy(bias := np.load(tmp_path / "bias.npy", mmap_mode="c"))
    compiled = way(net)
    for change in (lambda: None, lambda: bias.fill(2), lambda: net.weight.data.mul_(2)):
        change()
        assert_close(compiled(X), net(X))
    assert net.bias[0] == 2
    assert [len(each.inputs) for each in built] == [2, 2]
