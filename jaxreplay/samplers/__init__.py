"""Samplers, which choose the steps that are drawn."""

from jaxreplay.samplers.base import Draw, Sampler
from jaxreplay.samplers.prioritized import Prioritized
from jaxreplay.samplers.uniform import Uniform

__all__ = ["Draw", "Prioritized", "Sampler", "Uniform"]
