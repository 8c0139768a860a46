"""Complex numbers as pairs of real tensors, which kernels can compute in."""
