"""Rewrites from IR to IR that settle how each nest runs on one machine."""
