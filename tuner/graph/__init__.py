"""Traces a function into a graph, and cuts the graph into workloads."""
