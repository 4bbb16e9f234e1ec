"""Resize on work-groups."""
