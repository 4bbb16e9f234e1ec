"""One traced graph is lowered for any device, with any choices."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from families import GPU
from support import noise
from tuner import ops
from tuner.backends.targets import backend_for, resolve
from tuner.compiled.compiled import Compiled
from tuner.compiled.kernel import Kernel
from tuner.compiled.linking import with_packed_weights
from tuner.database.choosing.lookup import Choice
from tuner.frontends.programs import trace_inputs
from tuner.passes.lowering import lower, lower_with
from tuner.templates.scheduling.space import Space

W, X = noise((16, 16, 3, 3)) / 12, noise((1, 16, 9, 10))


def block(x):
    y = ops.conv(ops.relu(ops.conv(x, W, pads=1)), W, pads=1)
    z = x * 2
    return x, z, z / abs(z).sum(-1, keepdims=True), y


def test_tracing_keeps_the_weights_as_they_were_written():
    graph = trace_inputs(block, [X])
    assert [array.shape for array in graph.nodes.constants.values() if array.ndim] == [W.shape]


def test_lowering_leaves_the_graph_as_it_was():
    graph, device = trace_inputs(lambda x: (x, x + 1), [X]), backend_for(resolve(None, 1)).device
    nodes = list(graph.nodes)
    assert lower_with(graph, device).steps == lower_with(graph, device).steps
    assert list(graph.nodes) == nodes


def test_the_device_decides_what_is_fused():
    graph = trace_inputs(lambda x: x - x.max(1, keepdims=True), [noise((4, 100_000))])
    assert [len(lower_with(graph, replace(GPU, threads=n)).steps) for n in (4, 64)] == [1, 2]


@pytest.mark.parametrize("knob", ["channels_last", "row_totals", "several_results"])
def test_each_choice_changes_the_kernels_and_not_the_answer(knob):
    target = resolve(None, 2)
    space = Space(partial(lower, trace_inputs(block, [X]), backend_for(target).device))
    program = space.read(space.default | {knob: False})
    assert [step.workload for step in program.steps] != [step.workload for step in space.default_knobs.steps]
    kernels = [Kernel(step.workload, target, Choice("default")) for step in program.steps]
    for actual, expected in zip(
        Compiled(with_packed_weights(program, kernels), kernels, target)(X), block(X), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-5)
