"""Reads an image at positions that are data: grid sampling, warps and RoI align."""
