"""PyTorch's graphs, in core ATen. Importing this imports PyTorch."""
