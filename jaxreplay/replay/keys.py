"""A replay's random keys."""

from typing import Any

import jax
import numpy as np


class Keys:
    """Gives the keys of consecutive 64-bit seeds, which takes no split and no dispatch.

    Attributes:
        seed: That of the next key. The first is scrambled, so that runs with nearby seeds differ.
    """

    def __init__(self, seed: int | None) -> None:
        self.seed = int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0])
        (words,) = jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0))).shape
        self._repeats = words // 2

    def take(self) -> Any:
        """The next key, as raw words."""
        seed, self.seed = self.seed, (self.seed + 1) % 2**64
        return np.frombuffer(seed.to_bytes(8, "little") * self._repeats, np.uint32)
