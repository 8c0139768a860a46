"""Planning for the Triton target."""

from .plan import plan_for_gpu
