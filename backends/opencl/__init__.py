"""The OpenCL backend: IR to OpenCL C 1.2, built and run through pyopencl."""
