"""Tells the standard library's modules from a user's that have the same names."""

import importlib.util
import sys
import sysconfig
from pathlib import Path


def is_standard(package: str) -> bool:
    if package not in sys.stdlib_module_names:
        return False
    spec = (
        getattr(sys.modules[package], "__spec__", None) if package in sys.modules else importlib.util.find_spec(package)
    )
    if spec is None or spec.origin is None:
        return False
    return not spec.has_location or Path(spec.origin).is_relative_to(sysconfig.get_path("stdlib"))
