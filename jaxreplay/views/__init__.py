"""What is read at a drawn step."""

from jaxreplay.views.base import View
from jaxreplay.views.episodes import Episodes
from jaxreplay.views.items import Items
from jaxreplay.views.nstep import NStep
from jaxreplay.views.sequences import Sequences

__all__ = ["Episodes", "Items", "NStep", "Sequences", "View"]
