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
    atoms, shapes = list[dict[str, Any]](), dict[int, Any]()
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
            offsets, count = f"{first['outputs'][0]['name']}.{number}", [[1, len(atoms)]]
            name = f"count{len(atoms) + 1}" if atoms else "count"
            atoms.append({"type": "dim", "name": name, "min": 0, "max": None, "typical": []})
            plan["temporaries"].append(first["outputs"][0] | {"name": offsets})
            # Format 1 does not store the mask's size, and running a saved program never needs the greatest count.
            plan["steps"].append({"type": "count", "dim": count, "slot": offsets, "most": 0})
            _append(plan, sequel, names, number)
            shapes[stage["writes"][0]] = shape = [count if n == -1 else n for n in outputs[0]["shape"]]
            outputs = [outputs[0] | {"shape": shape}]
        for slot, value in zip(outputs, stage["writes"], strict=True):
            plan["outputs" if value in results else "temporaries"].append(slot | {"name": f"value{value}"})
            writes += [value] * (value in results)
    for tensor in old["results"]:
        tensor["shape"] = shapes.get(tensor["value"], tensor["shape"])
    new = old | {
        "version": manifest.VERSION,
        "plan": plan,
        "reads": reads,
        "writes": writes,
        "atoms": atoms,
        "checks": [],
    }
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
