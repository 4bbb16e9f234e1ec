"""The CPU backend: IR to LLVM IR to object code, run by a native thread pool."""
