"""`Setup`: the settings of a buffer or a queue that its calls go by."""

import functools
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

from jaxreplay.backend.serial import is_best_serial
from jaxreplay.backend.tracing import is_eager
from jaxreplay.backend.versions import no_mesh
from jaxreplay.core.placement import MeshAxis, OnDevice
from jaxreplay.core.state import State, StateSettings, describe_room, pool_of, require_usable
from jaxreplay.samplers.base import Sampler
from jaxreplay.samplers.pool import Pool
from jaxreplay.validation.arguments import require_eager
from jaxreplay.validation.schema import Schema
from jaxreplay.views.base import View
from jaxreplay.views.episodes import Episodes

Rows = TypeVar("Rows")


@dataclass(frozen=True)
class Setup:
    """The static first argument of every call. Equal ones share their compilations."""

    view: View
    sampler: Sampler
    num_envs: int
    """Over all shards."""
    steps_per_env: int
    donate: bool
    skip_oldest: int = 0
    owner: str = "a Buffer"
    """What kind of object it belongs to, as an error names it. No other takes its states."""
    mesh_axis: MeshAxis | None = None
    home: OnDevice | None = None

    def __hash__(self) -> int:
        # Every eager call hashes it. Those that differ only in their parts still compare unequal.
        return hash((self.num_envs, self.steps_per_env, self.skip_oldest))

    @functools.cached_property
    def state_settings(self) -> StateSettings:
        return StateSettings.of(self.view, self.sampler, self.skip_oldest, self.owner)

    @property
    def is_queue(self) -> bool:
        return self.owner == "a Queue"

    @property
    def steps_to_draw(self) -> int:
        """How many steps an env must hold, so that the view can be drawn at one of them."""
        rule = self.view.starts
        span = 2 * self.view.max_length if isinstance(self.view, Episodes) else rule.length
        return span + rule.stride - 1 + self.skip_oldest

    def per_shard(self, where: str, name: str, number: int) -> int:
        """Returns each shard's part of `number`, or raises if it does not divide."""
        return number if self.mesh_axis is None else self.mesh_axis.divide(where, name, number)

    def pool(self, state: State, axis_name: Any = None) -> Pool:
        """What the buffer's own sampler sees."""
        return pool_of(state, self.view.starts, self.skip_oldest, axis_name)

    def check_state(self, where: str, state: State) -> Schema:
        """Raises unless `state` can be used here, and returns its schema. Each call does this."""
        require_usable(where, state)
        if (placement := self.mesh_axis or self.home) is not None:
            placement.require_placed(where, state)
        return state.store.layout.schema

    def check_state_on_host(self, where: str, state: State) -> Schema:
        """Does the checks of `check_state` and `require_own`, for a call that cannot be traced."""
        schema = self.check_state(where, state)
        self.require_own(where, state)
        require_eager(where)
        return schema

    def require_own(self, where: str, state: State) -> None:
        """Raises unless `state` was made with settings like these, JAX's 64-bit mode among them."""
        state.store.layout.schema.require_representable(where)
        held = state.store.num_envs, state.store.layout.capacity
        own = self.num_envs, self.steps_per_env
        if held != own and state.settings.owner == self.owner:
            problem = f"is for {describe_room(state, *held)}, not {describe_room(state, *own)}"
        elif difference := state.settings.mismatch_with(self.state_settings):
            problem = f"was made for {difference}"
        else:
            return
        raise ValueError(
            f"{where}: this state {problem}. Use it with the object whose init() made it."
        )

    def outside_any_mesh(self) -> AbstractContextManager[Any]:
        """Hides any mesh that is set, if the state lives on a device of its own."""
        return no_mesh() if self.home and is_eager() else nullcontext()

    def is_best_serial(self, steps: float, schema: Schema) -> bool:
        """Whether an eager call that reads or writes so many steps should run on one thread."""
        device = self.home and self.home.device
        return self.mesh_axis is None and is_best_serial(steps, schema.nbytes, device)

    def deliver(self, where: str, rows: Rows) -> Rows:
        """Sends a result that has a row per step to where the batches go."""
        return rows if self.home is None else self.home.deliver(where, rows)
