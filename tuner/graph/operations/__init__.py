"""The nodes that a tensor's operators and methods add to a graph. Each takes any `Value`, and returns its class."""
