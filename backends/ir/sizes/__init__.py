"""Size expressions: lengths that are known only when a program is called."""
