"""Stepping envs on the host, and handing their steps to the device."""

from jaxreplay.host.actors import Actors, Delivery
from jaxreplay.host.collector import Collector
from jaxreplay.host.episodes import Episode
from jaxreplay.host.evaluation import Evaluation, evaluate

__all__ = ["Actors", "Collector", "Delivery", "Episode", "Evaluation", "evaluate"]
