"""Plans, and what every backend needs to link and run them."""
