"""The public `associative_scan`: its combiner, its gradient and the ways to run it."""
