"""Rewrites of FX graphs. `stages` lists them in order."""
