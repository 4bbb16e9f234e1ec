"""What a resize computes: its options, coordinates, taps and number formats."""
