"""Translates the workloads that the first release keyed differently, so that their records stay in use.

It packed weights while tracing. A contraction's field `packed` held its columns, and its weights had the packed
shape. A depthwise convolution was a `Pool` with weights of shape (kernel axes, channels).
"""

import json
from functools import lru_cache
from typing import Any

TEMPLATES = ("contraction.cpu", "contraction.gpu", "pooling.cpu", "pooling.gpu")
"""The templates that such workloads were recorded under."""


@lru_cache(maxsize=4096)
def current_nodes(text: str) -> str:
    """The JSON of a workload's nodes, as it is written today. Damaged text is returned as it is."""
    if '"packed"' not in text and '"Pool"' not in text:
        return text
    try:
        nodes = json.loads(text)
        for node in nodes:
            _translate(node, nodes)
    except (AttributeError, LookupError, TypeError, ValueError, ZeroDivisionError):
        return text
    return json.dumps(nodes)


def _translate(node: dict[str, Any], nodes: list[dict[str, Any]]) -> None:
    fields = node["fields"]
    if node["op"] not in ("Matmul", "Conv", "Pool") or len(node["operands"]) != 2:
        return
    x, weights = (nodes[number] for number in node["operands"])
    if node["op"] == "Pool":
        if weights["op"] != "Input":
            return
        del fields["kind"]
        node["op"], fields["groups"], is_constant = "Conv", x["shape"][1], True
    else:
        is_constant = bool(fields.pop("packed", 0))
    fields["accumulator"] = node["dtype"]
    if is_constant:
        weights["fields"]["constant"] = True
        if node["op"] == "Matmul":
            weights["shape"] = [x["shape"][-1], node["shape"][-1]]
        else:
            weights["shape"] = [node["shape"][1], x["shape"][1] // fields["groups"], *fields["kernel"]]
