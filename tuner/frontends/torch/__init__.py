"""PyTorch's graphs, in core ATen."""
