"""Winograd's convolution, which computes a 3x3 layer with fewer multiplications."""
