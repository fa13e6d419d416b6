"""The `torch` back end, which runs on any device, supports autograd, and is the oracle for the native kernels."""
