"""Converts the manifest of a saved program of format 1.

That format has a list of stages, each a plan over the program's values. An argwhere is a stage of two plans: the
first leaves offsets, of which the last is the count, and its `sequel` writes the result, whose shape holds -1.
"""

from typing import Any

import msgspec

from tuner.compiled import manifest


def upgraded(text: bytes) -> manifest.Manifest:
    old = msgspec.json.decode(text)
    stages, constants = old.pop("stages"), old.pop("constants")
    plan: dict[str, Any] = {"inputs": [], "outputs": [], "temporaries": [], "constants": {}, "steps": []}
    reads, writes = list[int](), list[int]()
    results = {tensor["value"] for tensor in old["results"]}
    for number, stage in enumerate(stages):
        first, sequel = stage["plan"], stage["plan"]["sequel"]
        outputs = (sequel or first)["outputs"]
        names = {slot["name"]: f"value{n}" for slot, n in zip(first["inputs"], stage["reads"], strict=True)}
        names |= {slot["name"]: f"value{n}" for slot, n in zip(outputs, stage["writes"], strict=True)}
        for slot, value in zip(first["inputs"], stage["reads"], strict=True):
            if str(value) in constants:
                plan["constants"][f"value{value}"] = constants[str(value)]
            elif value < len(old["arguments"]) and value not in reads:
                reads.append(value)
                plan["inputs"].append(slot | {"name": f"value{value}"})
        _append(plan, first, names, number)
        if sequel:
            offsets, count = f"{first['outputs'][0]['name']}.{number}", f"count.{number}"
            plan["temporaries"].append(first["outputs"][0] | {"name": offsets})
            plan["steps"].append({"type": "count", "name": count, "slot": offsets})
            _append(plan, sequel, names, number)
            # Format 1 does not store the mask's size, and running a saved program never needs the maximum length.
            shape = outputs[0]["shape"]
            counted = {"shape": [max(n, 0) for n in shape], "counted": [shape.index(-1), count]}
            outputs = [outputs[0] | counted]
        for slot, value in zip(outputs, stage["writes"], strict=True):
            plan["outputs" if value in results else "temporaries"].append(slot | {"name": f"value{value}"})
            writes += [value] * (value in results)
    for tensor in old["results"]:
        tensor["shape"] = [None if n == -1 else n for n in tensor["shape"]]
    new = old | {"version": manifest.VERSION, "plan": plan, "reads": reads, "writes": writes}
    return msgspec.convert(new, manifest.Manifest, str_keys=True)


def _append(plan: dict[str, Any], part: dict[str, Any], values: dict[str, str], number: int) -> None:
    """Adds a stage's launches, temporaries and constants to the plan."""

    def renamed(name: str) -> str:
        return name if name == "fault" else values.get(name, f"{name}.{number}")

    temporaries = [slot | {"name": renamed(slot["name"])} for slot in part["temporaries"]]
    plan["temporaries"] += [slot for slot in temporaries if slot not in plan["temporaries"]]
    plan["constants"] |= {renamed(name): member for name, member in part["constants"].items()}
    plan["steps"] += [
        each | {"type": "launch", "slots": list(map(renamed, each["slots"]))} for each in part["launches"]
    ]
