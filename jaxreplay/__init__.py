"""Experience replay for reinforcement learning, as pure JAX functions."""

from jaxreplay import custom
from jaxreplay.buffer import Buffer
from jaxreplay.host import Actors, Collector, Delivery, Episode, Evaluation, evaluate
from jaxreplay.inplace import assert_in_place
from jaxreplay.io import export_episodes, export_minari, load, load_dataset, save
from jaxreplay.mixing import mix
from jaxreplay.onpolicy import flatten, gae, minibatches, nstep_returns
from jaxreplay.queue import Queue
from jaxreplay.records import Batch, Index, NStepTransition, Trajectory, Transition
from jaxreplay.relabel import hindsight
from jaxreplay.samplers import Prioritized, Uniform
from jaxreplay.state import State
from jaxreplay.storage.stacks import FrameStack
from jaxreplay.summary import Summary
from jaxreplay.views import Episodes, Items, NStep, Sequences

__all__ = [
    "Actors",
    "Batch",
    "Buffer",
    "Collector",
    "Delivery",
    "Episode",
    "Episodes",
    "Evaluation",
    "FrameStack",
    "Index",
    "Items",
    "NStep",
    "NStepTransition",
    "Prioritized",
    "Queue",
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
    "save",
]
