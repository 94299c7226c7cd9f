"""What `load_dataset` fills: a new state, or the user's `Replay`."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Protocol, runtime_checkable

import jax

from jaxreplay.buffer import Buffer
from jaxreplay.records import PyTree
from jaxreplay.validation.schema import Schema

_LARGE_BYTES = 2**18
"""An array of this size takes longer to copy than `device_put` takes to call."""


@runtime_checkable
class Replay(Protocol):
    """What is needed of `rp.Replay`, which is built on this package."""

    buffer: Buffer

    def __len__(self) -> int: ...
    def extend(self, records: PyTree, **options: Any) -> None: ...
    def sizes(self) -> Any: ...
    def clear(self) -> None: ...
    def flush(self) -> None: ...
    def _all_or_nothing(self) -> contextlib.AbstractContextManager[None]: ...


class NewState:
    """A state that is filled in place."""

    def __init__(self, buffer: Buffer, schema: Schema) -> None:
        self._buffer = dataclasses.replace(buffer, donate=True)
        self.state = self._buffer.init(schema.example())
        self._device = next(iter(jax.tree.leaves(self.state)[0].devices()))

    def extend(self, records: PyTree, **options: Any) -> None:
        """Adds steps whose arrays nothing writes to again."""
        jax.block_until_ready(self.state)  # Or chunks would pile up behind a slower device.
        if self._buffer.num_envs == 1:  # `extend` would copy NumPy arrays.
            with jax.default_device(self._device):
                records = jax.tree.map(
                    lambda x: jax.device_put(x) if x.nbytes > _LARGE_BYTES else x, records
                )
        self.state = self._buffer.extend(self.state, records, **options)

    def sizes(self) -> jax.Array:
        return self._buffer.sizes(self.state)


@contextlib.contextmanager
def filling(target: NewState | Replay) -> Iterator[Callable[..., None]]:
    """Yields the function that adds steps. A replay ends flushed, or else empty."""
    if isinstance(target, NewState):
        yield target.extend
        return

    def extend(records: PyTree, **options: Any) -> None:
        len(target)  # It waits for the last chunk, so that they do not pile up.
        target.extend(records, **options)

    with target._all_or_nothing():  # noqa: SLF001
        try:
            yield extend
            target.flush()
        except BaseException:
            target.clear()
            raise
