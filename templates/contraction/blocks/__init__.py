"""Products of floats with weights that are quantised in blocks, and widened in registers."""
