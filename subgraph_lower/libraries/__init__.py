"""A function as a library for C, which needs neither Python nor torch.

tracing    takes the function through the compiler, with all but its arguments frozen
guards     what tracing assumed of the dynamic sizes
closing    makes the program self-contained, or says what stands in the way
saving     writes the files that `codegen/library` spells
"""

from .saving import save_library
