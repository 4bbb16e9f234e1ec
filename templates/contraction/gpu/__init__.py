"""Contractions on work-groups."""
