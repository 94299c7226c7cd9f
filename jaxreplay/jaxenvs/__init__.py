"""Envs written in JAX, stepped inside the same program as the buffer and the learner."""

from jaxreplay.jaxenvs.env import JaxEnv
from jaxreplay.jaxenvs.rollout import Rollout
from jaxreplay.jaxenvs.state import EpisodeEnds, RolloutState

__all__ = ["EpisodeEnds", "JaxEnv", "Rollout", "RolloutState"]
