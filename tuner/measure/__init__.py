"""Builds, checks and times candidates in a process that can be killed."""
