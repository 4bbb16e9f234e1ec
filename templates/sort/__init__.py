"""Operators that depend on the order of values: sorting, top-k, searching and non-maximum suppression."""
