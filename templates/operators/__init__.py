"""Operators and workloads: their meaning in NumPy, their tolerances, and the operators that fusion inlines."""
