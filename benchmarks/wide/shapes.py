"""Random sizes for a benchmark, and a stream of steps that has them."""

import math
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

import jaxreplay as rp

STATE_BYTES = 2**27
_MOST_STEPS = 2**20
_MOST_MOVED_BYTES = 2**24
"""By one add or one batch. Sizes that exceed it are drawn again."""
_IMAGE_CHANCE = 0.25
TURNS = 8
"""The stream repeats after this many turns of a loop."""


@dataclass(frozen=True)
class Shape:
    envs: int
    leaves: tuple[tuple[int, ...], ...]
    """Two in three are in `obs`, and the others in `extras`. Those with three axes are uint8."""
    batch: int
    """Rows in a batch."""
    length: int
    """Steps in a row of a batch."""
    added: int
    """Steps that each env adds in a turn."""

    @property
    def step_bytes(self) -> int:
        return 32 + sum(math.prod(x) * (1 if len(x) == 3 else 4) for x in self.leaves)

    @property
    def steps_per_env(self) -> int:
        return min(STATE_BYTES // self.step_bytes, _MOST_STEPS) // self.envs

    @property
    def capacity(self) -> int:
        return self.steps_per_env * self.envs

    def sized(self, small: bool) -> "Shape":
        """With `small`, returns sizes that only show that a benchmark runs."""
        leaves, length = (*self.leaves[:1], (2**14,), ()), min(self.length, 4)
        return replace(self, envs=2, leaves=leaves, batch=4, length=length) if small else self

    def __str__(self) -> str:
        leaves = f"{len(self.leaves)} leaves of {self.step_bytes:,} bytes"
        return f"{self.envs:,} envs x {self.added}, {leaves}, batch {self.batch} x {self.length}"


def draw_shape(rng: np.random.Generator, long_rows: bool, long_adds: bool, images: bool) -> Shape:
    """Each size is uniform on a logarithmic scale. With `images`, the first leaf is always one."""

    def size(low: int, high: int) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    has_image = images or rng.random() < _IMAGE_CHANCE
    while True:
        leaves = [() if rng.random() < 0.3 else (size(2, 512),) for _ in range(size(1, 40))]
        if has_image:
            leaves[0] = (4, *[size(16, 96)] * 2) if images else (*[size(16, 96)] * 2, 3)
        shape = Shape(
            envs=size(1, 4096),
            leaves=tuple(leaves),
            batch=size(8, 128) if long_rows else size(32, 1024),
            length=size(8, 128) if long_rows else 1,
            added=size(8, 256) if long_adds else 1,
        )
        moved = max(shape.envs * shape.added, shape.batch * shape.length) * shape.step_bytes
        has_room = shape.steps_per_env >= 2 * max(TURNS * shape.added, 2 * shape.length)
        if moved <= _MOST_MOVED_BYTES and has_room:
            return shape


def stream(shape: Shape, goals: bool = False, stacked: bool = False) -> rp.Transition:
    """`[TURNS * added, envs]` NumPy steps, whose first continues from the last.

    Every second env ends an episode in that time. With `stacked`, the first leaf is a frame stack.
    """
    rng, lead = np.random.default_rng(0), (TURNS * shape.added, shape.envs)

    def noise(item: tuple[int, ...]) -> np.ndarray:
        if len(item) == 3:
            return rng.integers(0, 256, (*lead, *item), np.uint8)
        return rng.random((*lead, *item), np.float32)

    named = {f"leaf{k:02}": noise(x) for k, x in enumerate(shape.leaves)}
    extras = {name: x for k, (name, x) in enumerate(named.items()) if k % 3 == 2}
    obs: dict[str, Any] = {name: x for name, x in named.items() if name not in extras}
    if stacked:
        frames = obs["leaf00"][:, :, 0]
        obs["leaf00"] = np.stack([np.roll(frames, -k, 0) for k in range(4)], axis=2)
    if goals:
        obs |= {"achieved_goal": noise((3,)), "desired_goal": noise((3,))}
    ends = np.arange(lead[0])[:, None] == rng.integers(lead[0], size=shape.envs)
    ends &= np.arange(shape.envs) % 2 == 0
    next_obs = jax.tree.map(lambda x: np.roll(x, -1, 0), obs)
    no = np.zeros(lead, bool)
    return rp.Transition(obs, noise((6,)), noise(()), ends, no, next_obs, extras=extras)
