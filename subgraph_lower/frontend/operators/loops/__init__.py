"""Loops over a step function: the public `scan`, its operators, their gradient and rewrites."""
