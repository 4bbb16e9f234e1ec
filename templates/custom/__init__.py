"""Templates that users define."""
