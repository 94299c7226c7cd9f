"""What it takes to write a view or a sampler of your own."""

from jaxreplay.samplers.base import AddedSteps, BatchProbabilities, Draw, Pool, Sampler, Slots
from jaxreplay.storage.starts import Starts
from jaxreplay.storage.steps import Steps
from jaxreplay.views.base import View

__all__ = [
    "AddedSteps",
    "BatchProbabilities",
    "Draw",
    "Pool",
    "Sampler",
    "Slots",
    "Starts",
    "Steps",
    "View",
]
