"""Windows that slide over each channel apart: pooling, and depthwise convolution."""
