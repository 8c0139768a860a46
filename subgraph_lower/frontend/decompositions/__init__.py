"""The decompositions that AOTAutograd applies for us."""
