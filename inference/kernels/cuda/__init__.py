"""Triton kernels. Every tensor is contiguous, and no launch waits for the device."""
