"""The call `sample`: a sampler chooses steps, a view reads them, and each row gets a weight."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay.backend.bits import zero_unless
from jaxreplay.backend.memory import fetch
from jaxreplay.backend.ordering import materialize_on_accelerator
from jaxreplay.backend.random import key_of_device
from jaxreplay.backend.reductions import count
from jaxreplay.core.call import call
from jaxreplay.core.eviction import is_known_nonempty, note_nonempty
from jaxreplay.core.setup import Setup
from jaxreplay.core.sharding import COUNT, FRACTION, KEY, VIEW_OPTIONS, Result
from jaxreplay.core.state import State, after_reads, pool_of
from jaxreplay.records import Batch, Index, stale_unless
from jaxreplay.samplers.base import (
    BatchProbabilities,
    Draw,
    Pool,
    Sampler,
    count_drawable,
    has_ranks_of_hidden_steps,
    has_state,
    is_hidden,
)
from jaxreplay.samplers.prioritized import Prioritized
from jaxreplay.samplers.recency import Recency
from jaxreplay.samplers.uniform import Uniform, has_equal_masses
from jaxreplay.storage.starts import Starts, has_gaps, starts_in
from jaxreplay.storage.steps import locate, reads_made
from jaxreplay.validation.arguments import Contract
from jaxreplay.views.base import View, check_view, read_view
from jaxreplay.views.spans import padding_of, span_read_by, steps_per_row, window_of


class Request(NamedTuple):
    """The static arguments of `sample`, with the buffer's defaults filled in."""

    shape: tuple[int, ...]
    """The batch size, after any axes of independent batches."""
    view: View
    sampler: Sampler
    replace: bool
    per_env: bool
    skip_oldest: int

    @property
    def steps_read(self) -> float:
        """About how many. Without replacement, or with a user's sampler, it may be all."""
        if not self.replace or type(self.sampler) not in (Uniform, Prioritized, Recency):
            return math.inf
        return math.prod(self.shape) * steps_per_row(self.view)


@call(
    key=KEY,
    options=VIEW_OPTIONS,
    beta=FRACTION,
    newest=COUNT,
    returns=(Result.SAMPLED, Result.SAME),
    size=lambda _, __, static: static["request"].steps_read,
)
def sample(
    setup: Setup,
    state: State,
    key: Array,
    options: dict[str, Any],
    beta: Any = None,
    newest: Array | None = None,
    *,
    request: Request,
    axis_name: Any,
    eager: bool = False,
) -> tuple[Batch, Array]:
    """Samples steps and reads them through the view.

    Also returns how many steps an env can lose before it may have none left to sample, or -1
    if it has none now.
    """
    check_view("sample", request.view, state.store.layout)
    check_request("sample", setup, state, request, newest is not None)
    *batches, rows = request.shape
    request = request._replace(shape=(setup.per_shard("sample", "batch_size", rows),))
    if axis_name is not None:
        key = key_of_device(key, axis_name)
    draw: Any = functools.partial(
        _sample_one_batch, state, beta, newest, options, request, axis_name, eager
    )
    for _ in batches:
        draw = jax.vmap(draw)
    batch, margin = draw(jax.random.split(key, tuple(batches)) if batches else key)
    return batch, margin.max() if setup.mesh_axis is None else lax.pmax(margin.max(), axis_name)


def found_nothing(state: State, request: Request, margin: Array, has_newest: bool = False) -> bool:
    """Whether an eager `sample`, which returned this `margin`, had nothing to sample.

    It waits for the device only if an earlier call has not shown that there is something.
    """
    if isinstance(margin, jax.core.Tracer):
        return False
    if not has_newest and is_known_nonempty(state, request):
        return False
    if (steps := int(fetch(margin))) >= 0 and request.sampler.always_draws and not has_newest:
        rule = starts_in(state.store.layout.schema, request.view.starts)
        keeps_newest = rule == Starts() and not request.skip_oldest
        note_nonempty(state, request, math.inf if keeps_newest else steps)
    return steps < 0


def check_request(
    where: str, setup: Setup, state: State, request: Request, has_newest: bool
) -> None:
    """Raises if this state does not support the request."""
    sampler, schema = request.sampler, state.store.layout.schema
    rule, own_rule = (starts_in(schema, x.starts) for x in (request.view, setup.view))
    if has_state(sampler) and not state.settings.has_state_for(sampler):
        raise ValueError(
            f"{where}: {sampler} needs a state of its own, but this buffer was made with "
            f"{setup.sampler}. Make it the buffer's sampler, or pass one that keeps no state, "
            "such as rp.Uniform()."
        )
    if rule != own_rule and (has_state(sampler) or has_gaps(rule)):
        raise ValueError(
            f"{where}: {request.view} can be sampled at other steps than this buffer's "
            f"{setup.view}, and only those are tracked. Make it the buffer's view, or pass "
            "batch.index to read()."
        )
    if request.skip_oldest != setup.skip_oldest and has_state(sampler):
        raise ValueError(
            f"{where}: {sampler} does not support skip_oldest for one call. Pass "
            f"skip_oldest={request.skip_oldest} to Buffer."
        )
    if has_newest and has_state(sampler) and not has_equal_masses(sampler):
        raise ValueError(f"{where}: {sampler} does not support newest=. Pass sampler=rp.Uniform().")
    if request.per_env and request.shape[-1] % setup.num_envs:
        raise ValueError(
            f"{where}: with per_env=True, batch_size {request.shape[-1]} must be a multiple of "
            f"the {setup.num_envs} envs."
        )


def _sample_one_batch(
    state: State,
    beta: Any,
    newest: Array | None,
    options: dict[str, Any],
    request: Request,
    axis_name: Any,
    eager: bool,
    key: Array,
) -> tuple[Batch, Array]:
    store, sampler = state.store, request.sampler
    pool = pool_of(state, request.view.starts, request.skip_oldest, axis_name, newest)
    pool = pool if has_state(sampler) else dataclasses.replace(pool, state=None)
    draw = _draw(pool, key, request)
    drawn = draw.probability > 0
    rows_drawn, reads = count(drawn), []
    if may_draw_hidden := has_ranks_of_hidden_steps(pool) and type(sampler) is not Prioritized:
        reads.append(hidden := materialize_on_accelerator(is_hidden(pool, draw.index)))
        drawn &= ~hidden
        draw = draw._replace(probability=zero_unless(drawn, draw.probability))
    steps = locate(store, draw.index, drawn)
    data, valid = read_view("sample", request.view, store.layout, steps, options)
    is_pad = padding_of(request.view, steps)
    probability, weight = _weigh(pool, draw, rows_drawn, valid, beta, request)

    cursor = store.cursor_of(draw.index.env)
    margin = jnp.maximum(cursor.rank(draw.index.position) - request.skip_oldest, 0)
    index = stale_unless(drawn & valid, draw.index, cursor.head)
    reads += reads_made(steps) + ([probability, weight] if has_state(sampler) else [])
    index = index if eager else after_reads(index, reads)
    window, span = window_of(request.view), span_read_by(request.view, 1)
    batch = Batch(data, index, probability, weight, valid, window, is_pad, span)
    if may_draw_hidden:  # Every row may be hidden by chance, which does not make the buffer empty.
        own = pool_of(state, state.settings.starts, state.settings.skip_oldest, None)
        none = jnp.where((rows_drawn > 0) & (count_drawable(own) > 0), 0, -1)
        return batch, jnp.where(drawn, margin, none)
    return batch, jnp.where(drawn, margin, -1)


def _draw(pool: Pool, key: Array, request: Request) -> Draw:
    sampler, batch_size = request.sampler, request.shape[-1]
    rows = batch_size // (pool.num_envs if request.per_env else 1)
    if not request.replace:
        method, draw = "draw_distinct", sampler.draw_distinct(pool, key, rows, request.per_env)
    elif request.per_env:
        method, draw = "draw_per_env", sampler.draw_per_env(pool, key, rows)
    else:
        method, draw = "draw", sampler.draw(pool, key, rows)
    Contract("sample", sampler, method).check_draw(draw, batch_size)
    index = Index(*(x.astype(jnp.int32) for x in (draw.index.env, draw.index.position)))
    return Draw(index, draw.probability.astype(jnp.float32), draw.mass)


def _weigh(
    pool: Pool, draw: Draw, rows_drawn: Array, valid: Array, beta: Any, request: Request
) -> tuple[Array, Array]:
    """Returns each row's probability over all devices, and its weight."""
    # Each shard, or with `per_env` each env, supplies an equal part of the batch. One global
    # buffer would have drawn `share` of it from there.
    axis, batch_size, sampler = pool.axis_name, request.shape[-1], request.sampler
    drawable = count_drawable(pool) if has_state(sampler) else pool.counts.sum(dtype=jnp.int32)
    drawable = drawable.astype(jnp.float32)
    shards = 1 if axis is None else lax.axis_size(axis)
    parts = shards * (pool.num_envs if request.per_env else 1)
    share: Any = 1 / parts
    shortage: Any = 1
    if axis is not None:
        mass = drawable if draw.mass is None else draw.mass
        drawable, total = lax.psum((drawable, mass), axis)
        if not request.per_env:
            share = zero_unless(total > 0, mass / total)
        if not (request.per_env or request.replace):
            # A shard that runs out gives fewer rows, each of which then stands for more.
            own_rows = jnp.maximum(rows_drawn, 1).astype(jnp.float32)
            shortage = jnp.minimum(drawable / shards, batch_size) / own_rows

    chances = BatchProbabilities(draw, share, valid, drawable, request.per_env, beta)
    weight = sampler.importance_weights(pool, chances)
    Contract("sample", sampler, "importance_weights").check_rows((batch_size,), weights=weight)
    weight = zero_unless(valid, weight.astype(np.float32))
    probability = draw.probability if parts == 1 else draw.probability / parts
    return probability, weight if axis is None else weight * (share * shortage * parts)
