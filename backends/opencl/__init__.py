"""The OpenCL backend: IR to OpenCL C 1.2, built and run through pyopencl."""

import os

from tuner.backends.runtime.code_cache import can_write_user_cache

# pyopencl reads this when it is imported, and otherwise fails where it cannot keep a cache of its own.
if not can_write_user_cache():
    os.environ.setdefault("PYOPENCL_NO_CACHE", "1")
