"""Calls of the host functions that skip AOTAutograd's wrappers, where those have nothing to do."""
