"""Lowers flex attention, and attention that is written out, to `Attention` steps."""
