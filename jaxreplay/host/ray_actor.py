"""The learner's end of a Ray worker: it calls the worker, and replaces one that dies."""

from __future__ import annotations

import copy
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax

from jaxreplay.backend.devices import allowing_transfers
from jaxreplay.host import ray_cluster
from jaxreplay.host.local_actor import CLOSE_TIMEOUT, Actor, Envs, Rollout, TakeSlot, Versioned
from jaxreplay.host.params_copies import ParamsCopies
from jaxreplay.host.ray_messages import SharedParams, StepPacker
from jaxreplay.host.ray_worker import (
    JAX_SETTINGS,
    POLL_SECONDS,
    PackedRollout,
    ParamsHandle,
    Status,
    Worker,
)
from jaxreplay.host.steppers import Cancelled, Episode
from jaxreplay.records import Transition

_SLOW_START_SECONDS = 30.0
_START_TIMEOUT = 300.0
"""Seconds for Ray to find room for a worker, set up its environment and start its process."""


class WorkerParams(NamedTuple):
    """Shared parameters, and one worker's seed for their NNX random streams."""

    shared: SharedParams
    seed: int | None


class _Call(NamedTuple):
    """A call in progress. `send` repeats it on the current worker."""

    send: Callable[[], Any]
    worker: Any
    result: Any


class _WorkerDied(Exception):
    """The worker's process or node is gone, or its result was lost with it."""


class RayActor(Actor):
    """Steps a `Collector` in a Ray actor.

    Ray's own restarts would repeat the first seed, so a new actor is built instead, and resumes
    from the state of the last. Whatever the last one had not delivered is dropped.
    """

    def __init__(
        self, make_collector: bytes, seed: int, max_restarts: int, options: Mapping[str, Any]
    ):
        self._ray = ray = ray_cluster.import_ray()
        self._make_collector, self._first_seed, self._options = make_collector, seed, options
        self._max_restarts, self._restarts = max_restarts, 0
        self._jax_settings = {name: getattr(jax.config, name) for name in JAX_SETTINGS}
        ray_cluster.connect()
        self._session = ray_cluster.session()
        self._class = ray.remote(Worker).options(**ray_cluster.spread(options))
        ray_cluster.check_some_node_fits(options)
        self.num_steps = self.num_episodes = 0
        self.episodes: list[Episode] = []
        self._status: Status | None = None
        self._cancelled = self._closed = self._rollout_lost = False
        self._start_worker()

    # Starting and restarting.

    def _start_worker(self) -> None:
        """Returns at once, so that many workers start side by side."""
        state = None if self._status is None else self._status.state
        seed = self._first_seed if state is None else state["seed"]
        self._worker = self._class.remote(self._jax_settings)
        self._running = self._worker.ping.remote()
        self._built = self._worker.build.remote(self._make_collector, seed, state)
        self._is_ready, self._packer = False, StepPacker()
        self._newest_rollout: Any = None

    def _wait_until_ready(self) -> Status:
        self._check_open()
        while not self._is_ready:
            try:
                self._wait_for_process()
                if not self._wait(self._built, _SLOW_START_SECONDS):
                    _warn(f"make_collector has not returned after {_SLOW_START_SECONDS:g} s.")
                self._status, self._is_ready = self._fetch(self._built), True
            except _WorkerDied as death:
                self._restart(death)
            except Exception:
                self._kill()
                raise
        assert self._status is not None
        return self._status

    def _wait_for_process(self) -> None:
        if self._wait(self._running, _SLOW_START_SECONDS):
            return
        demand = ray_cluster.describe_demand(self._options)
        _warn(f"Ray has not started a worker after {_SLOW_START_SECONDS:g} s. {demand}")
        if not self._wait(self._running, _START_TIMEOUT - _SLOW_START_SECONDS):
            raise RuntimeError(
                f"RayCollector: Ray did not start a worker within {_START_TIMEOUT:g} s. {demand} "
                "Use fewer workers, ask for less, or add a node."
            )

    def _restart(self, death: _WorkerDied) -> None:
        self._check_open()
        name = f"the worker that began with seed {self._first_seed}"
        if self._restarts == self._max_restarts:
            self._kill()
            raise RuntimeError(
                f"RayCollector: {name} died, and has used up max_restarts={self._max_restarts}. "
                f"Ray says: {death}"
            ) from death.__cause__
        self._ray.kill(self._worker)  # It may only be out of reach.
        self._restarts += 1
        self._start_worker()
        _warn(f"{name} died. Restart {self._restarts} of {self._max_restarts}. Ray says: {death}")

    # Calls that outlive a worker.

    def _begin(self, send: Callable[[], Any]) -> _Call:
        self._wait_until_ready()
        return _Call(send, self._worker, send())

    def _finish(self, call: _Call) -> Any:
        while True:
            if call.worker is not self._worker:
                call = self._begin(call.send)
            try:
                return self._fetch(call.result)
            except _WorkerDied as death:
                self._restart(death)

    def _wait(self, result: Any, seconds: float = float("inf")) -> bool:
        """Waits until the worker has a result, but not for its transfer. False means too late."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self._check_open()
            ready, _ = self._ray.wait([result], timeout=POLL_SECONDS, fetch_local=False)
            if ready:
                return True
        return False

    def _fetch(self, result: Any) -> Any:
        errors = self._ray.exceptions
        self._wait(result)
        try:
            return self._ray.get(result)
        except (errors.RayTaskError, errors.TaskCancelledError):
            self._check_open()  # Unless this raises, it is the user's exception, of any class.
            raise
        except (errors.RayActorError, errors.ObjectLostError, errors.OutOfMemoryError) as error:
            raise _WorkerDied(error) from error

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError("RayCollector: this collector is closed. Build a new one.")
        if self._cancelled:
            raise Cancelled
        if not self._is_connected():
            raise RuntimeError("RayCollector: Ray was shut down. Close the collectors before that.")

    def _is_connected(self) -> bool:
        """Otherwise any call would start a new cluster, or go to one that lacks this worker."""
        return ray_cluster.session() == self._session

    # The collector's methods.

    def envs(self) -> Envs:
        return (self._status or self._wait_until_ready()).envs

    def get_state(self) -> dict[str, Any]:
        """Returns the collector's state, as of the steps that have arrived."""
        state = (self._status or self._wait_until_ready()).state
        return state | {"num_steps": self.num_steps, "num_episodes": self.num_episodes}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Resumes the collector."""
        status: Status = self._finish(self._begin(lambda: self._worker.set_state.remote(state)))
        self._status, self.episodes = status, []
        self.num_steps, self.num_episodes = status.state["num_steps"], status.state["num_episodes"]

    def own_params(self, copies: ParamsCopies, seed: int) -> WorkerParams:
        return WorkerParams(copies.for_workers, seed)

    def _handle(self, params: WorkerParams) -> ParamsHandle:
        # The last worker may have used this seed.
        return ParamsHandle(params.shared.reference(), None if self._restarts else params.seed)

    def example(self, params: WorkerParams) -> Transition:
        call = self._begin(lambda: self._worker.example.remote(self._handle(params)))
        example: Transition = copy.deepcopy(self._finish(call))
        return example

    def claim_envs(self) -> None:
        """Does nothing, since no other collector can reach the worker's envs."""

    def collect(self, params: WorkerParams, num_steps: int) -> Rollout:
        """Collects one rollout. If this is interrupted, the next begins new episodes."""
        after_loss, self._rollout_lost = self._rollout_lost, True
        rollout = self._receive(self._begin_rollout(params, num_steps, after_loss))
        self._rollout_lost = False
        return rollout

    def rollouts(self, take_slot: TakeSlot, num_steps: int) -> Iterator[tuple[Rollout, int]]:
        def begin(slot: Versioned | None) -> tuple[_Call, int] | None:
            if slot is None:
                return None
            after_loss, self._rollout_lost = self._rollout_lost, False
            return self._begin_rollout(slot.params, num_steps, after_loss), slot.version

        following = None
        while current := following or begin(take_slot(True)):
            call, version = current
            if call.worker is not self._worker:
                call = self._begin(call.send)
            # The next rollout starts before this one is fetched, and no earlier, so that it gets
            # the newest parameters.
            self._wait(call.result)
            following = begin(take_slot(False))
            yield self._receive(call), version

    def _begin_rollout(self, params: WorkerParams, num_steps: int, after_loss: bool) -> _Call:
        def send() -> Any:
            handle = self._handle(params)
            self._newest_rollout = self._worker.collect.remote(handle, num_steps, after_loss)
            return self._newest_rollout

        return self._begin(send)

    def _receive(self, call: _Call) -> Rollout:
        packed: PackedRollout = self._finish(call)
        self._check_open()  # A cancelled rollout is None.
        steps = self._packer.unpack(packed.steps)
        if not packed.on_host:
            with allowing_transfers():
                steps = jax.device_put(steps)
        # An array in an episode that the user keeps would pin the whole rollout in Ray's store.
        self.episodes = copy.deepcopy(packed.episodes)
        self.num_steps += packed.num_steps
        self.num_episodes += len(self.episodes)
        return Rollout(steps, self.episodes, packed.num_steps)

    # Stopping.

    def cancel(self) -> None:
        self._cancelled = True  # The worker itself stops in `close`.

    def may_hang(self) -> bool:
        return False  # Every wait for the worker notices `cancel`, and Ray ends a failed transfer.

    def abort(self) -> None:
        self._kill()

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True  # First, so that a thread of `Actors` reports it.
        try:
            if self._is_connected() and self._has_collector():
                self._close_envs()
        finally:
            self._kill()

    def _has_collector(self) -> bool:
        try:
            return self._ray.get(self._built, timeout=0) is not None
        except self._ray.exceptions.RayError:  # It is still starting, or has failed to.
            return False

    def _close_envs(self) -> None:
        errors, closed = self._ray.exceptions, self._worker.close.remote()
        # Cancelling a call that Ray has yet to send can make the worker wait for it, and not close.
        is_done, _ = self._ray.wait([closed], timeout=POLL_SECONDS)
        if not is_done and self._newest_rollout is not None:
            self._ray.cancel(self._newest_rollout)
        try:
            self._ray.get(closed, timeout=CLOSE_TIMEOUT)
        except errors.RayTaskError:
            raise
        except errors.GetTimeoutError:
            _warn(f"a worker did not close its envs within {CLOSE_TIMEOUT:g} s, so it is killed.")
        except errors.RayError:
            pass  # It is dead already.

    def _kill(self) -> None:
        self._closed = True
        if self._is_connected():
            self._ray.kill(self._worker)


def _warn(message: str) -> None:
    warnings.warn(f"RayCollector: {message}", RuntimeWarning, stacklevel=2)
