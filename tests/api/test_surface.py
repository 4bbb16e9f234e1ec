"""Programs are written against these names, signatures and flags. A line may be added or extended, but never lost."""

import inspect
from pathlib import Path

import typer

import tuner
from tuner import extend, onnx_backend, ops
from tuner.cli.commands import app


def signature(name, value):
    if not callable(value) or (inspect.isclass(value) and issubclass(value, Exception)):
        return name
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(value).parameters.values()]
    return f"{name}{inspect.Signature(parameters)}"


def surface():
    for module in (tuner, ops, extend):
        for name in module.__all__:
            yield signature(f"{module.__name__}.{name}", None if name == "Compiled" else getattr(module, name))
    for name in ("prepare", "run_model", "supports_device"):
        yield signature(f"tuner.onnx_backend.{name}", getattr(onnx_backend, name))
    for name in ("__call__", *(name for name in vars(tuner.Compiled) if not name.startswith("_"))):
        yield signature(f"Compiled.{name}", getattr(tuner.Compiled, name))
    for name, command in typer.main.get_command(app).commands.items():
        yield " ".join(["tune", name, *("|".join(parameter.opts) for parameter in command.params)])


def test_the_public_surface_is_as_recorded():
    assert list(surface()) == Path(__file__).with_name("surface.txt").read_text().splitlines()
