"""The kernel IR, and its translators for CPUs and OpenCL devices. Nothing here knows an operator."""
