"""What a tensor's operators and methods add to a graph. They work on any `Value`, and give one of its class."""
