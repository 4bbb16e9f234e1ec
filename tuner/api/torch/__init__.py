"""Runs PyTorch's graphs on its tensors. Importing this imports PyTorch."""
