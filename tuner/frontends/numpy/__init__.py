"""NumPy's calls on traced tensors."""
