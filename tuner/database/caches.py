"""This process's `lru_cache`s of what was made from records. The writer clears them, so each is registered here."""

from typing import Any
from weakref import WeakSet

record_caches: WeakSet[Any] = WeakSet()
"""Cleared after any write."""
program_caches: WeakSet[Any] = WeakSet()
"""Of compiled programs. Cleared when a wrong answer is recorded."""
