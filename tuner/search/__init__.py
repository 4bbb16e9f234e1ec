"""Chooses which config to measure next. It sees a space and measurements, nothing else."""
