"""From a rollout to a learner's inputs: advantages, returns and shuffled epochs."""

from jaxreplay.onpolicy.batching import flatten, minibatches
from jaxreplay.onpolicy.returns import gae, nstep_returns

__all__ = ["flatten", "gae", "minibatches", "nstep_returns"]
