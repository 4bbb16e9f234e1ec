"""Separable resampling: one pass of weighted taps for each resized axis."""
