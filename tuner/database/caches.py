"""A registry of the `lru_cache`s whose entries depend on records, so that a write to the database can clear them."""

from typing import Any
from weakref import WeakSet

record_caches: WeakSet[Any] = WeakSet()
"""Caches that are cleared after any write."""
program_caches: WeakSet[Any] = WeakSet()
"""Caches of compiled programs, which are cleared when a wrong answer is recorded."""
