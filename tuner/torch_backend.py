"""The backend that `torch.compile(net, backend="tuner")` finds, through an entry point."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd

from tuner.api.compiler import compile
from tuner.api.torch.graph import GraphRunner, announce
from tuner.backends.targets import resolve
from tuner.compiled.compiled import Compiled
from tuner.errors import not_one_of
from tuner.frontends.torch.decomposition import decompositions, kept_whole
from tuner.frontends.torch.nodes import refusal

_OPTIONS = ("db", "threads", "seconds", "target")


def backend(module: torch.fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None) -> Any:
    """`options` are `db`, `threads` and `target`, as in `compile`, and `seconds` of tuning when a graph first runs."""
    settings = dict(options or {})
    if unknown := settings.keys() - set(_OPTIONS):
        raise not_one_of("the option", min(unknown), _OPTIONS)
    seconds, tensors = settings.pop("seconds", None), [x for x in examples if isinstance(x, torch.Tensor)]
    resolve(settings.get("target"), settings.get("threads"))
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        announce("gradients (use torch.no_grad() or torch.inference_mode())")
        return module.forward
    if elsewhere := [x for x in tensors if x.device.type != "cpu"]:
        announce(refusal(elsewhere[0]))
        return module.forward
    tuned = set[object]()

    def build(function: Callable[..., Any], specs: Sequence[Any]) -> Compiled:
        if seconds is not None and (key := (*vars(function)["input_names"], *specs)) not in tuned:
            from tuner.tuning import tune

            tune(function, *specs, seconds=seconds, **settings)
            tuned.add(key)  # other weights have the same records
        return compile(function, *specs, **settings)

    def lowered(graph: torch.fx.GraphModule, _: Sequence[Any]) -> GraphRunner:
        context: Any = torch._guards.TracingContext.get()
        return GraphRunner(graph, context.fw_metadata.static_input_indices, build)

    with kept_whole():
        return aot_autograd(fw_compiler=lowered, decompositions=decompositions())(module, examples)
