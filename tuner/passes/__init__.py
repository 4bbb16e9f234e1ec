"""Lowers a graph to the workloads that one device runs."""
