"""Envs written in JAX, stepped inside the same program as the buffer and the learner."""

from jaxreplay.jaxenvs.env import JaxEnv
from jaxreplay.jaxenvs.loop import EpisodeEnds, RolloutState
from jaxreplay.jaxenvs.rollout import Rollout

__all__ = ["EpisodeEnds", "JaxEnv", "Rollout", "RolloutState"]
