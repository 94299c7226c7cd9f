"""Experience replay for reinforcement learning, as pure JAX functions."""

from jaxreplay import custom
from jaxreplay.buffer import Buffer
from jaxreplay.core.state import State
from jaxreplay.host import Actors, Collector, Delivery, Episode, Evaluation, evaluate
from jaxreplay.inspection.in_place import assert_in_place
from jaxreplay.inspection.summary import Summary
from jaxreplay.io import export_episodes, export_minari, load, load_dataset, save
from jaxreplay.jaxenvs import JaxEnv, Rollout
from jaxreplay.onpolicy import flatten, gae, minibatches, nstep_returns
from jaxreplay.policies.uniform import random_policy
from jaxreplay.queue import Queue
from jaxreplay.records import Batch, Index, NStepTransition, Trajectory, Transition
from jaxreplay.samplers import Prioritized, Uniform
from jaxreplay.storage.compression import ChangedTiles
from jaxreplay.storage.stacks import FrameStack
from jaxreplay.transforms.mixing import mix
from jaxreplay.transforms.relabelling import hindsight
from jaxreplay.views import Episodes, Items, NStep, Sequences

__all__ = [
    "Actors",
    "Batch",
    "Buffer",
    "ChangedTiles",
    "Collector",
    "Delivery",
    "Episode",
    "Episodes",
    "Evaluation",
    "FrameStack",
    "Index",
    "Items",
    "JaxEnv",
    "NStep",
    "NStepTransition",
    "Prioritized",
    "Queue",
    "Rollout",
    "Sequences",
    "State",
    "Summary",
    "Trajectory",
    "Transition",
    "Uniform",
    "assert_in_place",
    "custom",
    "evaluate",
    "export_episodes",
    "export_minari",
    "flatten",
    "gae",
    "hindsight",
    "load",
    "load_dataset",
    "minibatches",
    "mix",
    "nstep_returns",
    "random_policy",
    "save",
]
