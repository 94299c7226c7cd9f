"""How many frames and tiles the steps that a buffer holds take."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay.backend.bits import zero_unless
from jaxreplay.core.state import State
from jaxreplay.inspection.per_env import per_env
from jaxreplay.records import Index
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.steps import frames_and_tiles_since, locate
from jaxreplay.storage.store import Store


class FrameUse(NamedTuple):
    """Counts for each env, of any batch of states, from its oldest step's first frame on."""

    layout: Layout
    frames: np.ndarray
    tiles: dict[int, np.ndarray]
    """For each compressed leaf, by its number."""

    @classmethod
    def of(cls, state: State) -> "FrameUse":
        found = jax.tree.map(lambda x: x.astype(np.int64), per_env(_since_oldest, state))
        return cls(state.store.layout, *found)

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


def _since_oldest(store: Store, budget: int) -> Any:
    oldest = locate(store, Index(store.envs, store.cursor.tail))
    return jax.tree.map(lambda x: zero_unless(oldest.held, x), frames_and_tiles_since(oldest))
