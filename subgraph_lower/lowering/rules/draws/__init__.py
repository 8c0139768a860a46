"""Random operators in the step of a loop. Each uses the generator's words as ATen does on a CPU.

There a tensor's elements draw one after another, in the order of its memory.
"""

from . import multinomial, normal, uniform

__all__ = ["multinomial", "normal", "uniform"]
