"""Tunes a program as a whole: its profile, its lowering, and its play-off."""
