"""What makes a `Tensor` act as a NumPy array: one base class of it for each part of that interface."""
