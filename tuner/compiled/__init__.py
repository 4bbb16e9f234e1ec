"""A compiled program: its kernels, its calls, and how it is explained, saved and exported to C."""
