"""Patterns of nodes that are replaced by others before fusion. Each file holds one rule."""
