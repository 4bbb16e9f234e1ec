"""What schedules share: padded tiles, the micro-kernel, and transposes in registers."""
