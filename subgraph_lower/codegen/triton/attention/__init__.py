"""Attention in Triton: the emitter of a step, and the tile code that its kernels call."""
