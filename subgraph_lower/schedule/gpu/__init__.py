"""Scheduling for GPUs: grids of programs, each over a tile."""

from .launches import arrange
from .plan import schedule
from .slices import sliced
