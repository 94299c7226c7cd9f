"""The list of suites. Each is imported only when it runs, so a missing package stops no other."""

import functools
import importlib
import inspect
from typing import NamedTuple

from benchmarks.measuring import Job


class Suite(NamedTuple):
    function: str
    """Takes `small`, and returns a list of jobs or is itself one."""
    groups: str = ""
    cold: bool = False
    """It has a process of its own and no compilation cache, as when compile time counts."""

    def jobs(self, small: bool) -> list[Job]:
        """With `small`, the jobs have sizes that only show that they run."""
        module, _, name = self.function.rpartition(".")
        function = getattr(importlib.import_module(f"benchmarks.{module}"), name)
        if inspect.isgeneratorfunction(function):
            return [functools.partial(function, small)]
        return function(small)


GROUPS = {
    "timed": "the suites that the docs show and that need a quiet machine",
    "flashbax": "those of them that the README compares with flashbax",
    "untimed": "the suites that the docs show and that measure no time",
    "extra": "further suites, whose results only all.md shows",
}
SUITES = {
    "small-network": Suite("learning.updates.small_network", "timed flashbax"),
    "wide": Suite("wide.suite.jobs", "timed flashbax"),
    "r2d2": Suite("speed.r2d2.suite", "timed flashbax"),
    "start": Suite("speed.starting.suite", "timed flashbax", cold=True),
    "uniform": Suite("speed.cycles.uniform", "timed flashbax"),
    "prioritized": Suite("speed.cycles.prioritized", "timed flashbax"),
    "large": Suite("speed.cycles.large", "timed flashbax"),
    "replay": Suite("speed.replay.suite", "timed flashbax"),
    "collect": Suite("speed.collecting.cartpole", "timed flashbax"),
    "pixels": Suite("speed.collecting.pixels", "timed flashbax"),
    "host-peers": Suite("peers.host.suite", "timed"),
    "growth": Suite("speed.cycles.growth", "timed"),
    "td3": Suite("learning.updates.td3", "timed"),
    "dqn": Suite("learning.updates.dqn", "timed"),
    "fasttd3": Suite("learning.updates.fast_td3", "timed"),
    "round": Suite("learning.updates.dqn_round", "timed"),
    "hiding": Suite("speed.hiding.suite", "timed"),
    "windows": Suite("speed.windows.suite", "timed"),
    "archive": Suite("speed.archive.suite", "timed"),
    "compression": Suite("speed.compression.cycles", "timed"),
    "policy-jit": Suite("speed.collecting.policy_jit", "timed"),
    "rollout": Suite("speed.rollout.suite", "timed"),
    "compile": Suite("speed.cycles.compile_time", "timed", cold=True),
    "devices": Suite("speed.cycles.devices", "timed", cold=True),
    "inspection": Suite("speed.inspection.suite", "timed", cold=True),
    "folder": Suite("speed.folder.suite", "timed", cold=True),
    "saving": Suite("speed.saving.suite", "timed", cold=True),
    "saving-images": Suite("speed.saving.beside_numpy", "timed"),
    "datasets": Suite("speed.datasets.columns", "timed", cold=True),
    "dataset-frames": Suite("speed.datasets.frames", "timed", cold=True),
    "dataset-videos": Suite("speed.datasets.videos", "timed", cold=True),
    "robot-batches": Suite("speed.robots.batches", "timed", cold=True),
    "robot-scale": Suite("speed.robots.scale", "timed", cold=True),
    "sizes": Suite("speed.memory.sizes", "untimed"),
    "memory": Suite("speed.memory.peak", "untimed", cold=True),
    "compression-ratios": Suite("speed.compression.ratios", "untimed"),
    "compression-million": Suite("speed.compression.million", "untimed"),
    "agreement": Suite("peers.agreement.suite", "untimed"),
    "calls": Suite("speed.cycles.single_calls", "extra"),
    "published": Suite("speed.cycles.published", "extra"),
    "bandwidth": Suite("speed.cycles.bandwidth", "extra"),
    "compression-training": Suite("speed.compression.training", "extra"),
    "dataset-episodes": Suite("speed.datasets.short_episodes", "extra", cold=True),
    "dataset-long-videos": Suite("speed.datasets.long_videos", "extra", cold=True),
    "ray": Suite("speed.ray_workers.suite", cold=True),
    "kernels": Suite("accelerators.kernels.suite"),
    "host-buffer": Suite("accelerators.speed.host_buffer"),
    "torchrl": Suite("accelerators.speed.torchrl"),
}


def expand(names: list[str]) -> list[str]:
    """Replaces each group's name with those of its suites."""
    found = []
    for name in names:
        found += [key for key, suite in SUITES.items() if name in (key, *suite.groups.split())]
    return list(dict.fromkeys(found))
