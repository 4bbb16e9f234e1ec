"""Operators, each defined once, and the families of schedules that turn them into Plans."""
