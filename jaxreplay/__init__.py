"""Experience replay for reinforcement learning, as pure JAX functions."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxreplay import custom
from jaxreplay.buffer import Buffer
from jaxreplay.core.state import State
from jaxreplay.inspection.describe import Summary
from jaxreplay.normalizer import Normalizer
from jaxreplay.queue import Queue
from jaxreplay.records import Batch, Index, NStepTransition, Trajectory, Transition
from jaxreplay.samplers.prioritized import Prioritized
from jaxreplay.samplers.recency import Recency
from jaxreplay.samplers.uniform import Uniform
from jaxreplay.storage.compression import ChangedTiles
from jaxreplay.storage.stacks import FrameStack
from jaxreplay.views.base import Items
from jaxreplay.views.nstep import NStep
from jaxreplay.views.sequences import Episodes, Sequences
from jaxreplay.views.window import Window

_LAZY = {
    "Archive": "archive.archive",
    "Actors": "host.actors",
    "Delivery": "host.actors",
    "Collector": "host.collector",
    "Episode": "host.steppers",
    "Evaluation": "host.evaluation",
    "evaluate": "host.evaluation",
    "assert_in_place": "inspection.in_place",
    "load": "io.checkpoints.loading",
    "save": "io.checkpoints.saving",
    "export_episodes": "io.datasets.exporting",
    "export_minari": "io.datasets.exporting",
    "load_dataset": "io.datasets.importing",
    "LeRobot": "io.datasets.lerobot",
    "RayCollector": "host.ray_collector",
    "JaxEnv": "jaxenvs",
    "Rollout": "jaxenvs",
    "flatten": "onpolicy.batching",
    "minibatches": "onpolicy.batching",
    "gae": "onpolicy.returns",
    "nstep_returns": "onpolicy.returns",
    "random_policy": "policies.uniform",
    "Replay": "replay.replay",
    "mix": "transforms.mixing",
    "hindsight": "transforms.relabelling",
}
"""The module of each name that is imported on first use, since a `Buffer` does not need it."""

if TYPE_CHECKING:
    from jaxreplay.archive.archive import Archive
    from jaxreplay.host.actors import Actors, Delivery
    from jaxreplay.host.collector import Collector
    from jaxreplay.host.evaluation import Evaluation, evaluate
    from jaxreplay.host.ray_collector import RayCollector
    from jaxreplay.host.steppers import Episode
    from jaxreplay.inspection.in_place import assert_in_place
    from jaxreplay.io.checkpoints.loading import load
    from jaxreplay.io.checkpoints.saving import save
    from jaxreplay.io.datasets.exporting import export_episodes, export_minari
    from jaxreplay.io.datasets.importing import load_dataset
    from jaxreplay.io.datasets.lerobot import LeRobot
    from jaxreplay.jaxenvs import JaxEnv, Rollout
    from jaxreplay.onpolicy.batching import flatten, minibatches
    from jaxreplay.onpolicy.returns import gae, nstep_returns
    from jaxreplay.policies.uniform import random_policy
    from jaxreplay.replay.replay import Replay
    from jaxreplay.transforms.mixing import mix
    from jaxreplay.transforms.relabelling import hindsight
else:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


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
    "LeRobot",
    "NStep",
    "NStepTransition",
    "Normalizer",
    "Prioritized",
    "Queue",
    "RayCollector",
    "Recency",
    "Replay",
    "Rollout",
    "Sequences",
    "State",
    "Summary",
    "Trajectory",
    "Transition",
    "Uniform",
    "Window",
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
