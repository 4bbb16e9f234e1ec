"""Merging and pruning records."""
