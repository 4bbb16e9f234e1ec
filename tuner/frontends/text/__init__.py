"""Programs as command lines and workload files name them."""
