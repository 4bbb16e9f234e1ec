"""Reads programs from command lines and workload files."""
