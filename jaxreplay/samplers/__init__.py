"""Samplers, which choose the steps that are drawn."""

from jaxreplay.samplers.base import AddedSteps, BatchProbabilities, Draw, Sampler, Slots
from jaxreplay.samplers.pool import Pool
from jaxreplay.samplers.prioritized import Prioritized
from jaxreplay.samplers.uniform import Uniform

__all__ = [
    "AddedSteps",
    "BatchProbabilities",
    "Draw",
    "Pool",
    "Prioritized",
    "Sampler",
    "Slots",
    "Uniform",
]
