"""How many frames and tiles the steps that a buffer holds take."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay.backend.memory import to_host
from jaxreplay.core.calls import Calls
from jaxreplay.core.state import State
from jaxreplay.records import Index
from jaxreplay.samplers import Sampler
from jaxreplay.samplers.pool import Pool
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.steps import Steps, frames_and_tiles_since


class FrameUse(NamedTuple):
    """Counts for each env, of any batch of states, from its oldest step's first frame on."""

    layout: Layout
    frames: np.ndarray
    tiles: dict[int, np.ndarray]
    """For each compressed leaf, by its number."""

    @classmethod
    def of(cls, where: str, calls: Calls, state: State) -> "FrameUse":
        found = _since_oldest(where, calls, state)
        return cls(state.store.layout, *jax.tree.map(lambda x: to_host(x).astype(np.int64), found))

    def ratio(self, leaf: int, envs: Any = ...) -> float:
        """The ratio that a leaf has reached, over envs that hold a step."""
        tiles = self.tiles[leaf][envs].sum() / self.frames[envs].sum()
        return self.layout.tile_plans[leaf].costs.ratio_at(float(tiles))

    def lacks_frames(self) -> np.ndarray:
        """Whether each env may have too few free frames for another step."""
        return self.frames + 2 * self.layout.depth >= self.layout.frames

    def lacks_tiles(self, leaf: int) -> np.ndarray:
        """Whether each env may have too few free tiles of a leaf for another step."""
        plan = self.layout.tile_plans[leaf]
        return self.tiles[leaf] + 2 * self.layout.depth * plan.costs.tiles > plan.room


@functools.partial(jax.jit, static_argnums=(0, 1))
def _since_oldest(where: str, calls: Calls, state: State) -> Any:
    if state.store.cursors.ndim > 2:
        return jax.vmap(functools.partial(_since_oldest, where, calls))(state)
    oldest = Index(state.store.envs, state.store.cursor.tail)
    return calls.inspect(state, oldest, where=where, reader=_read)


def _read(sampler: Sampler, pool: Pool, index: Index, steps: Steps) -> Any:
    return frames_and_tiles_since(steps)
