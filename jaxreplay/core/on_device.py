"""`OnDevice`: the device that a buffer's state lives on, and where its batches go."""

import dataclasses
from typing import Any

import jax
from jax.sharding import NamedSharding, Sharding

from jaxreplay.backend.memory import default_device
from jaxreplay.backend.tracing import is_eager
from jaxreplay.core.state import State
from jaxreplay.records import PyTree

_RIGHT_LOOP = """\
    batches = buffer.sample(state, key, (K, B))
    learner, errors = jitted_learn(learner, batches)
    state = buffer.update_priorities(state, batches.index, errors)"""


@dataclasses.dataclass(frozen=True)
class OnDevice:
    """Where `Buffer.on` keeps a state."""

    device: Any
    batches_to: Any = None

    def __post_init__(self) -> None:
        if not isinstance(self.device, jax.Device):
            raise TypeError(
                f"on: device is {self.device!r}, but must be one JAX device, such as "
                'jax.devices("cpu")[0].'
            )
        if not isinstance(self.batches_to, jax.Device | Sharding | None):
            raise TypeError(
                f"on: batches_to is {self.batches_to!r}, but must be a JAX device or a sharding, "
                "such as jax.devices()[0]."
            )

    def require_runs_here(self, where: str) -> None:
        """Raises under a trace, unless nothing says that the program is for another device."""
        if is_eager() or (default_device() == self.device == (self.batches_to or self.device)):
            return
        raise TypeError(
            f"{where}: this buffer lives on {self.device}, so it cannot be called inside a jit, "
            "scan or vmap that runs elsewhere. Call it from Python, and pass its batches to your "
            f"jitted function:\n{_RIGHT_LOOP}\nFor a function that runs on {self.device}, use the "
            "buffer as it was before on(), which takes the same state."
        )

    def require_placed(self, where: str, state: State) -> None:
        """Raises unless a call with this state would run on the device."""
        self.require_runs_here(where)
        cursors = state.store.cursors
        if not is_eager() or isinstance(cursors, jax.ShapeDtypeStruct):
            return
        # JAX would move a state that is not committed to the default device.
        if not (getattr(cursors, "committed", False) and cursors.devices() == {self.device}):
            raise ValueError(
                f"{where}: this state is not committed to {self.device}, where the buffer lives. "
                "Use its init(), or state = jax.device_put(state, device), which copies nothing "
                "that is there already."
            )

    def deliver(self, where: str, rows: PyTree) -> PyTree:
        """Starts to move a call's result to `batches_to`."""
        if self.batches_to is None or not is_eager():
            return rows
        if isinstance(self.batches_to, NamedSharding):
            for shape in {x.shape for x in jax.tree.leaves(rows)}:
                self._require_divides(where, shape)
        return jax.device_put(rows, self.batches_to)

    def _require_divides(self, where: str, shape: tuple[int, ...]) -> None:
        try:
            self.batches_to.check_compatible_aval(shape)
            self.batches_to.shard_shape(shape)
        except ValueError as error:
            raise ValueError(
                f"{where}: the result has a leaf of shape {shape}, which batches_to="
                f"{self.batches_to} cannot split. Its axes are those of batch_size or of the "
                "index: (K, B) goes with PartitionSpec(None, axis), and a B that divides among "
                "the devices."
            ) from error
