"""Resize on a CPU: separable passes over a ring of rows."""
