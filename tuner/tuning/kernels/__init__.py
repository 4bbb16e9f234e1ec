"""Tunes kernels one at a time, and shares the budget between them."""
