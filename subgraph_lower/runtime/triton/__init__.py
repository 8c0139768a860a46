"""Compiles and launches Triton kernels, and holds the device functions that they call."""
