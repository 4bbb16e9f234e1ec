"""Readers that turn files and command lines into calls of `ops`."""
