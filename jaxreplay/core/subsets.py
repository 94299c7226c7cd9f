"""The calls for batches of steps that the host has chosen, as for an epoch."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay.core import calls
from jaxreplay.core.call import call
from jaxreplay.core.sampling import Request, check_request
from jaxreplay.core.setup import Setup
from jaxreplay.core.sharding import INDEX, VIEW_OPTIONS, WHOLE, Result, Site, split_as_sampled
from jaxreplay.core.state import State, pool_of
from jaxreplay.records import Batch, Index
from jaxreplay.storage.steps import locate
from jaxreplay.views.base import read_view


@call(index=INDEX, options=VIEW_OPTIONS, returns=Result.BY_ROW)
def can_be_sampled(
    setup: Setup, state: State, index: Index, options: dict[str, Any], *, like: Request, where: str
) -> Array:
    """Whether a request `like` this one could give each step as a valid row."""
    check_request(where, setup, state, like, has_newest=False)
    allowed = pool_of(state, like.view.starts, like.skip_oldest, None).allows(index)
    steps = locate(state.store, index, allowed)
    return read_view(where, like.view, state.store.layout, steps, options)[1]


@call(
    index=INDEX,
    options=WHOLE,
    probability=WHOLE,
    returns=Result.GLOBAL,
    size=lambda _, __, static: static["like"].steps_read,
)
def read_as_sampled(
    setup: Setup,
    state: State,
    index: Index,
    options: dict[str, Any],
    probability: Array,
    *,
    like: Request,
) -> Batch:
    """Reads `index`, and lays the batch out as `sample` does: any axes of batches come first."""
    read: Any = functools.partial(calls.read, setup, state, view=like.view, eager=True)
    one: Any = lambda rows: read(rows, None, options)  # noqa: E731
    for _ in index.shape[1:]:
        one = jax.vmap(one)
    batch: Batch = one(index)
    batch = batch.replace(probability=jnp.where(batch.valid, probability, 0))
    if setup.mesh_axis is None:
        return batch
    site = Site("batches", state.store.layout.schema, setup.num_envs, {"request": like})
    return split_as_sampled(setup.mesh_axis, site, state, options, batch)
