"""Experience replay for reinforcement learning, as pure JAX functions."""

from jaxreplay.records import Batch, Index, NStepTransition, Trajectory, Transition

__all__ = ["Batch", "Index", "NStepTransition", "Trajectory", "Transition"]
