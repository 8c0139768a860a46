"""Compiled functions as bytes: for the next process, for torch's cache bundles, and to ship."""
