"""The object that holds a `Collector` in a Ray actor's process."""

from __future__ import annotations

import os
import pickle
from collections.abc import Mapping
from concurrent import futures
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay.host.collector import Collector, stepper_of
from jaxreplay.host.local_actor import Envs, LocalActor, Rollout
from jaxreplay.host.params_copies import ParamsCopies, reseed_generators
from jaxreplay.host.ray_cluster import import_ray
from jaxreplay.host.ray_messages import PackedSteps, StepPacker
from jaxreplay.host.steppers import Cancelled, Episode
from jaxreplay.records import PyTree, Transition
from jaxreplay.validation.settings import describe

POLL_SECONDS = 0.1
"""How often a wait checks whether it has been cancelled."""

JAX_SETTINGS = "jax_enable_x64", "jax_default_prng_impl", "jax_threefry_partitionable"
"""These decide the dtypes and the random numbers, so a worker takes the learner's."""


class Status(NamedTuple):
    """A collector's envs, and what its `get_state` returns."""

    envs: Envs
    state: dict[str, Any]


class ParamsHandle(NamedTuple):
    """Where a worker finds its parameters.

    Attributes:
        reference: To `PickledParams` in Ray's object store. Each is fetched once.
        seed: For their NNX random streams. With None, the worker derives one from its own seed.
    """

    reference: Any
    seed: int | None


class PackedRollout(NamedTuple):
    """A `Rollout` on its way. `on_host` says that the collector was asked for NumPy arrays."""

    steps: PackedSteps
    episodes: list[Episode]
    num_steps: int
    on_host: bool


class Worker:
    """Builds and steps one collector, for a `RayActor`."""

    def __init__(self, jax_settings: Mapping[str, Any]):
        self._context = import_ray().get_runtime_context()
        if not any(self._context.get_accelerator_ids().values()):
            os.environ["JAX_PLATFORMS"] = "cpu"  # For processes that the envs start.
            jax.config.update("jax_platforms", "cpu")
        for name, value in jax_settings.items():
            jax.config.update(name, value)
        self._thread = futures.ThreadPoolExecutor(1)
        self._packer = StepPacker()
        self._handle: ParamsHandle | None = None
        self._params: PyTree = None
        self._num_versions = 0
        self._has_failed = False
        self._actor: LocalActor

    def ping(self) -> None:
        """Returns as soon as this process is running."""

    def build(self, make_collector: bytes, seed: int, state: Mapping[str, Any] | None) -> Status:
        """Builds the collector. After a restart, it resumes from `state`."""
        collector = pickle.loads(make_collector)(seed)
        if not isinstance(collector, Collector):
            raise TypeError(
                f"RayCollector: make_collector returned {describe(collector)}, but must return a "
                "Collector, as in `lambda seed: rp.Collector(make_envs(), policy, seed=seed)`."
            )
        self._actor = LocalActor(collector)
        return self._status() if state is None else self.set_state(state)

    def set_state(self, state: Mapping[str, Any]) -> Status:
        """Resumes the collector."""
        self._actor.collector.set_state(state)
        return self._status()

    def _status(self) -> Status:
        return Status(self._actor.envs(), self._actor.collector.get_state())

    def example(self, params: ParamsHandle) -> Transition:
        """Returns zeros like one step of one env."""
        return self._actor.example(self._load(params))

    def collect(
        self, params: ParamsHandle, num_steps: int, after_loss: bool
    ) -> PackedRollout | None:
        """Collects one rollout. `after_loss` says that the learner did not get the last one.

        It returns None if the learner no longer wants it. Ray would log an exception as unhandled.
        """
        if after_loss:
            stepper_of(self._actor.collector).abandon()
            self._packer = StepPacker()
        elif self._has_failed:  # The learner asked for this one before it saw the exception.
            return None
        self._has_failed = True
        try:
            rollout = self._collect_unless_cancelled(self._load(params), num_steps)
        except Cancelled:
            return None
        steps, episodes, num_valid = rollout
        if steps.valid.ndim != 2:
            raise ValueError(
                "RayCollector: the collector's device is a list, but a worker's devices are not "
                "the learner's. Leave device out, and place the steps that arrive."
            )
        self._has_failed = False
        on_host = isinstance(steps.valid, np.ndarray)
        return PackedRollout(self._packer.pack(jax.device_get(steps)), episodes, num_valid, on_host)

    def _collect_unless_cancelled(self, params: PyTree, num_steps: int) -> Rollout:
        """Steps on a thread, as `Actors` does, since only this one can see `ray.cancel`."""
        rollout = self._thread.submit(self._actor.collect, params, num_steps)
        while not futures.wait([rollout], POLL_SECONDS).done:
            if self._context.is_canceled():
                self._actor.cancel()
        return rollout.result()

    def _load(self, handle: ParamsHandle) -> PyTree:
        if handle != self._handle:
            self._num_versions += 1
            # Two numbers in the spawn key keep these apart from the policy's keys.
            entropy = self._actor.envs().seed
            sequence = np.random.SeedSequence(entropy, spawn_key=(0, self._num_versions))
            seeds = np.random.default_rng(sequence)
            params = import_ray().get(handle.reference).load()
            reseed_generators(params, seeds)
            seed = int(seeds.integers(2**31)) if handle.seed is None else handle.seed
            self._params, self._handle = self._actor.own_params(ParamsCopies(params), seed), handle
        return self._params

    def close(self) -> None:
        """Closes the envs."""
        self._actor.close()
