"""How well the frames that a buffer holds have compressed."""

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
from jaxreplay.storage.compression import TileCosts
from jaxreplay.storage.steps import Steps, tiles_since


class TileUse(NamedTuple):
    """What the steps of one leaf take in each env, of any batch of states. 0 if it holds none."""

    costs: TileCosts
    frames: np.ndarray
    tiles: np.ndarray

    def ratio(self) -> float | None:
        """The ratio reached over all envs."""
        if not (frames := self.frames.sum()):
            return None
        return self.costs.ratio_at(float(self.tiles.sum() / frames))

    def lowest_ratio(self) -> float:
        """That of the env whose frames changed most."""
        return self.costs.ratio_at(float((self.tiles / np.maximum(self.frames, 1)).max()))


def tile_use(where: str, calls: Calls, state: State) -> dict[int, TileUse]:
    """Returns the use of each compressed leaf, by its number."""
    if not (plans := state.store.layout.tile_plans):
        return {}
    found = jax.tree.map(lambda x: to_host(x).astype(np.int64), _since_oldest(where, calls, state))
    return {number: TileUse(plan.costs, *found[number]) for number, plan in plans.items()}


@functools.partial(jax.jit, static_argnums=(0, 1))
def _since_oldest(where: str, calls: Calls, state: State) -> Any:
    if state.store.cursors.ndim > 2:
        return jax.vmap(functools.partial(_since_oldest, where, calls))(state)
    oldest = Index(state.store.envs, state.store.cursor.tail)
    return calls.inspect(state, oldest, where=where, reader=_read)


def _read(sampler: Sampler, pool: Pool, index: Index, steps: Steps) -> Any:
    return tiles_since(steps)
