"""A `Replay`'s random keys."""

from typing import Any

import jax
import numpy as np

from jaxreplay.buffer import Buffer
from jaxreplay.core.base import setup_of
from jaxreplay.io.checkpoints.process_group import ProcessGroup


class KeyCounter:
    """Gives the keys of consecutive 64-bit seeds, which takes no split and no dispatch.

    The first is scrambled, so that runs with nearby seeds share no keys.
    """

    def __init__(self, seed: int | None) -> None:
        self._seed = int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0])
        (words,) = jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0))).shape
        self._repeats = words // 2

    def agree_across(self, buffer: Buffer) -> None:
        """Takes the first process's keys, since a buffer's processes sample together."""
        processes = ProcessGroup(setup_of("Replay", buffer).mesh_axis)
        shared = processes.share_leaders_token(self._seed.to_bytes(8, "little"))
        self._seed = int.from_bytes(shared, "little")

    def take(self) -> Any:
        """The next key, as raw words."""
        seed, self._seed = self._seed, (self._seed + 1) % 2**64
        return np.frombuffer(seed.to_bytes(8, "little") * self._repeats, np.uint32)

    def saved(self) -> dict[str, int]:
        """The entries that a checkpoint or a folder stores."""
        return {"next_seed": self._seed}

    def restore(self, entries: dict[str, Any]) -> None:
        """Goes on from `saved`. A checkpoint of `rp.save` has no such entry."""
        self._seed = entries.get("next_seed", self._seed)
