"""`tune report`: the records as one HTML file."""
