"""Asks a sampler for rows, and turns their local chances into global probabilities and weights."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxreplay.backend.bits import zero_unless
from jaxreplay.backend.random import key_of_device
from jaxreplay.records import Index
from jaxreplay.samplers import Draw, Prioritized, Sampler, prioritized
from jaxreplay.samplers.priorities import Priorities
from jaxreplay.storage.starts import Pool
from jaxreplay.views import View


class Request(NamedTuple):
    """The static arguments of `sample`."""

    batch_size: int
    view: View
    replace: bool
    per_env: bool
    skip_oldest: int
    axis_name: Any


def draw_rows(
    sampler: Sampler | Prioritized,
    priorities: Priorities | None,
    pool: Pool,
    key: Array,
    beta: Any,
    request: Request,
) -> tuple[Index, Array, Callable[[Array], Array]]:
    """Returns the rows' index, their true probability, and their weights given which are valid."""
    axis = request.axis_name
    if axis is not None:
        key = key_of_device(key, axis)
    rarest = None
    if isinstance(sampler, Prioritized):
        assert priorities is not None
        draw, rarest = prioritized.draw(priorities, pool, key, request.batch_size, request.per_env)
    else:
        draw = _ask(sampler, pool, key, request)

    # Each shard, or with `per_env` each env, supplies an equal part of the batch. One global
    # buffer would have drawn `share` of it from there.
    count = pool.counts.sum(dtype=jnp.int32).astype(jnp.float32)
    shards = 1 if axis is None else lax.axis_size(axis)
    parts = shards * (len(pool.counts) if request.per_env else 1)
    share: Any = 1 / parts
    if axis is not None:
        mass = count if draw.mass is None else draw.mass
        own, (count, total) = count, lax.psum((count, mass), axis)
        if not request.per_env:
            share = zero_unless(total > 0, mass / total)
        if not (request.per_env or request.replace):
            # A shard that runs out gives fewer rows, each of which then stands for more.
            given = jnp.clip(own, 1, request.batch_size)
            share *= jnp.minimum(count / shards, request.batch_size) / given

    def weigh(valid: Array) -> Array:
        weight = valid.astype(jnp.float32)
        if isinstance(sampler, Prioritized):
            least = None if rarest is None else jnp.where(share > 0, rarest * share, jnp.inf)
            chance = draw.probability * share
            weight = prioritized.weigh(sampler, chance, valid, count, least, beta, axis)
        return weight if axis is None else weight * (share * parts)

    return draw.index, draw.probability if parts == 1 else draw.probability / parts, weigh


def _ask(sampler: Sampler, pool: Pool, key: Array, request: Request) -> Draw:
    rows = request.batch_size // (len(pool.counts) if request.per_env else 1)
    if not request.replace:
        draw = sampler.draw_distinct(pool, key, rows, request.per_env)
    else:
        draw = (sampler.draw_per_env if request.per_env else sampler.draw)(pool, key, rows)
    shapes = {jnp.shape(x) for x in (draw.index.env, draw.index.position, draw.probability)}
    if shapes != {(request.batch_size,)}:
        raise ValueError(
            f"sample: {sampler} drew arrays of shapes {sorted(shapes)}, but its index and "
            f"probability must have shape {(request.batch_size,)}."
        )
    return draw._replace(probability=draw.probability.astype(jnp.float32))
