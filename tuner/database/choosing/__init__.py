"""Chooses a kernel's config from the records."""
