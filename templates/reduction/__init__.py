"""Sums, extremes and normalisations along axes."""
