"""Windows that slide over each channel separately: pooling, and depthwise convolution."""
