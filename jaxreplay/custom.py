"""What it takes to write a view or a sampler of your own."""

from jaxreplay.samplers import Draw, Sampler
from jaxreplay.storage.starts import Pool, Starts
from jaxreplay.storage.steps import Steps
from jaxreplay.views import View

__all__ = ["Draw", "Pool", "Sampler", "Starts", "Steps", "View"]
