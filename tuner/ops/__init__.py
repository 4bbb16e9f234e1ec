"""The operators. On arrays they run at once; on traced tensors they add a node to the graph."""

from tuner.ops.resizing import resize
from tuner.ops.selecting import argwhere, nonzero, select, where
from tuner.ops.transforming import cast, transpose

__all__ = ["argwhere", "cast", "nonzero", "resize", "select", "transpose", "where"]
