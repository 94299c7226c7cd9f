"""`Keeper`: what a `Replay` needs of the object that holds its state, in memory or in a folder."""

import abc
import contextlib
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxreplay.buffer import Buffer
from jaxreplay.core.state import State
from jaxreplay.records import Batch, PyTree


class Keeper(abc.ABC):
    """Holds a state through any error. The caller lets one thread in at a time.

    Attributes:
        buffer: The settings whose eager calls read the state.
        is_lost: The user's own function has donated the state, and then failed.
        unknown_class: A class in the stored records that a file cannot rebuild. If there is one,
            the state comes only with `init`.
    """

    buffer: Buffer
    is_lost = False
    unknown_class: str | None = None

    @property
    @abc.abstractmethod
    def state(self) -> State | None:
        """The state with every step that was added, or None before `init`."""

    @abc.abstractmethod
    def init(self, example: PyTree) -> State: ...

    @abc.abstractmethod
    def change(self, name: str, *args: Any, **options: Any) -> None:
        """Makes the buffer's call of this name, and keeps the state that it returns."""

    @abc.abstractmethod
    def run(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        """Does `Replay.run`."""

    @abc.abstractmethod
    def close(self) -> None: ...

    def stage(self, where: str, record: PyTree, env: int | None, options: dict[str, Any]) -> bool:
        """Does `add` or `extend` by a copy on the host, if it can, and says whether it did."""
        return False

    def send_and_sample(
        self, key: np.ndarray, shape: tuple[int, ...], options: dict[str, Any]
    ) -> Batch | None:
        """Adds the steps that were staged, and samples in the same dispatch, if it can."""
        return None

    def flush(self) -> None:
        """Makes the newest state the one that a restart finds."""
        return None

    def flushes_paused(self) -> contextlib.AbstractContextManager[None]:
        """A block of which a restart finds all or nothing."""
        return contextlib.nullcontext()

    def require_room_to_read_all(self, state: State, options: dict[str, Any]) -> None:
        """Raises if the result of `read_all` is out of proportion to the memory that it uses."""
        return None

    def has_open(self, folder: str | os.PathLike[str]) -> bool:
        return False

    def require_opens_with(self, buffer: Buffer) -> None:
        """Raises what a new replay of `buffer` would, once it had opened the folder."""
        return None

    def close_when_collected(self, owner: object) -> None:
        """Flushes and closes it when `owner` is garbage collected."""
        return None
