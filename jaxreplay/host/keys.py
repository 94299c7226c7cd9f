"""A collector's randomness: the policy's keys, and the seeds that follow one another."""

import jax
import numpy as np

_KEYS_PER_DRAW = 256
_SEEDS = 2**30
"""ALE takes seeds of 31 bits, and env `i` adds `i`."""
_SEED_STRIDE = 663_608_943
"""`_SEEDS` over the golden ratio, which keeps any `k` seeds in a row about `_SEEDS / 3k` apart."""


def following_seed(seed: int | None) -> int:
    """A seed far from `seed` and from those before it, so that no env gets one twice."""
    if seed is None:
        return int(np.random.default_rng().integers(_SEEDS))
    return (seed + _SEED_STRIDE) % _SEEDS


class KeyStream:
    """The bits of one key per step. Drawn on the host, they spare each step a split."""

    def __init__(self, seed: int | None, stream: int):
        self._shape = jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0))).shape
        # The spawn key keeps these bits apart from those of an env that has the same seed.
        self._rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream,)))
        self._ahead: list[np.ndarray] = []

    def peek(self) -> np.ndarray:
        """The bits that `take` returns next."""
        if not self._ahead:
            size = (_KEYS_PER_DRAW, *self._shape)
            self._ahead = list(self._rng.integers(2**32, size=size, dtype=np.uint32)[::-1])
        return self._ahead[-1]

    def take(self) -> np.ndarray:
        """The next key's bits."""
        if not self._ahead:
            self.peek()
        return self._ahead.pop()
