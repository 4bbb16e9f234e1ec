"""What every schedule is made of: algorithms, spaces of knobs, loops and grids."""
