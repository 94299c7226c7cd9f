"""Experience replay for reinforcement learning, as pure JAX functions."""

from jaxreplay import custom
from jaxreplay.archive.archive import Archive
from jaxreplay.buffer import Buffer
from jaxreplay.core.state import State
from jaxreplay.host.actors import Actors, Delivery
from jaxreplay.host.collector import Collector
from jaxreplay.host.evaluation import Evaluation, evaluate
from jaxreplay.host.steppers import Episode
from jaxreplay.inspection.describe import Summary
from jaxreplay.inspection.in_place import assert_in_place
from jaxreplay.io.checkpoints.loading import load
from jaxreplay.io.checkpoints.saving import save
from jaxreplay.io.datasets.exporting import export_episodes, export_minari
from jaxreplay.io.datasets.importing import load_dataset
from jaxreplay.jaxenvs import JaxEnv, Rollout
from jaxreplay.onpolicy.batching import flatten, minibatches
from jaxreplay.onpolicy.returns import gae, nstep_returns
from jaxreplay.policies.uniform import random_policy
from jaxreplay.queue import Queue
from jaxreplay.records import Batch, Index, NStepTransition, Trajectory, Transition
from jaxreplay.replay.replay import Replay
from jaxreplay.samplers.prioritized import Prioritized
from jaxreplay.samplers.uniform import Uniform
from jaxreplay.storage.compression import ChangedTiles
from jaxreplay.storage.stacks import FrameStack
from jaxreplay.transforms.mixing import mix
from jaxreplay.transforms.relabelling import hindsight
from jaxreplay.views.base import Items
from jaxreplay.views.nstep import NStep
from jaxreplay.views.sequences import Episodes, Sequences

__all__ = [
    "Actors",
    "Archive",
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
    "Replay",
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
