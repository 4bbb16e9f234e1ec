"""Updates by index."""
