"""An archive's calls, as pure functions. They share most of their work with `core/calls.py`."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay.archive import keeping
from jaxreplay.archive.keeping import Ledger
from jaxreplay.backend.bits import zero_unless
from jaxreplay.backend.devices import is_explicitly_sharded
from jaxreplay.backend.ordering import materialize, ordered_after
from jaxreplay.backend.reductions import count, count_before
from jaxreplay.core import calls, sampler_hooks, sampling
from jaxreplay.core.call import KEEPS_STEPS, call
from jaxreplay.core.calls import steps_added, steps_at_index
from jaxreplay.core.setup import Setup
from jaxreplay.core.sharding import (
    FIELDS,
    FRACTION,
    INDEX,
    KEY,
    MASK,
    PRIORITY,
    Argument,
    Result,
    Site,
    Split,
)
from jaxreplay.core.state import Kind, State, after_reads, tagged, written_after
from jaxreplay.inspection.statistics import stats as buffer_stats
from jaxreplay.records import Batch, Index, PyTree
from jaxreplay.samplers.base import has_state
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.steps import Steps, is_last_for_its_step, write_slots
from jaxreplay.storage.store import saturating_add
from jaxreplay.validation import arguments, records
from jaxreplay.validation.casting import cast_device_value
from jaxreplay.validation.schema import Schema
from jaxreplay.views.base import Items, View


class Offer(NamedTuple):
    """`M` records. Once checked, each array has `M` rows."""

    leaves: list[Any]
    """In the schema's order."""
    score: Any
    mask: Any
    priority: Any


def offer_from_host(
    where: str, schema: Schema, given: PyTree, score: Any, mask: Any, priority: Any
) -> Offer:
    """Flattens the records, and casts host values."""
    pairs = zip(schema.leaves, records.record_leaves(where, schema, given), strict=True)
    return Offer(
        [records.leaf_from_host(where, "records", leaf, x) for leaf, x in pairs],
        None if score is None else _score_from_host(where, "score", score),
        arguments.mask_from_host(where, "mask", mask),
        arguments.priority_from_host(priority),
    )


def _score_from_host(where: str, name: str, score: Any) -> Any:
    if any(isinstance(x, jax.Array) for x in jax.tree.leaves(score)):
        return jnp.asarray(score)
    array = np.asarray(score)
    if not (array.dtype.kind in "biu" or jnp.issubdtype(array.dtype, jnp.floating)):
        raise TypeError(f"{where}: {name} is {score!r}, but must be a number for each row.")
    with np.errstate(over="ignore"):  # It rounds as it would under `jit`.
        return array.astype(np.float32)


def _check_score(site: Site, name: str, score: Any) -> Array:
    score = arguments.check_per_row(site.where, name, score, site.rows)
    score = lax.stop_gradient(score).astype(jnp.float32)
    return jnp.where(score == 0, 0, score)  # `top_k` would put -0.0 below 0.0.


def _check_offer(site: Site, _: str, offer: Offer) -> Offer:
    where, pairs = site.where, list(zip(site.schema.leaves, offer.leaves, strict=True))
    if any(map(is_explicitly_sharded, jax.tree.leaves(offer))):
        raise ValueError(
            f"{where}: the records are sharded across a mesh, but an archive is not. Call it "
            "inside shard_map, or jax.device_put them first."
        )
    leads = [
        x.shape[: max(x.ndim - len(leaf.shape), 0)] for leaf, x in pairs if hasattr(x, "shape")
    ]
    if leads and min(map(len, leads)) > 1:
        raise ValueError(
            f"{where}: the records have the leading axes {leads[0]}, but must have one. Merge "
            "them, as with rp.flatten. To keep whole sequences, give init() one as the example."
        )
    site = site._replace(rows=next((x for x in leads if len(x) == 1), (1,)))
    leaves = []
    for leaf, x in pairs:
        x = records.check_leaf(where, "records", leaf, x, site.rows, f"{site.rows[0]} records")
        leaves.append(cast_device_value(where, f"records{leaf.path}", x, leaf.dtype))
    return Offer(
        leaves,
        None if offer.score is None else _check_score(site, "score", offer.score),
        arguments.check_per_row(where, "mask", offer.mask, site.rows),
        arguments.check_per_row(where, "priority", offer.priority, site.rows),
    )


SCORE = Argument(Split.BY_ROW, _score_from_host, _check_score)
"""A float32 for each row. A scalar is broadcast."""
OFFER = Argument(Split.WHOLE, check=_check_offer)
"""What `offer_from_host` gives."""


def empty_state(setup: Setup, layout: Layout, num_envs: int) -> State:
    ledger = Ledger.empty(layout.capacity, setup.kind is Kind.BEST_ARCHIVE)
    return calls.empty_state(setup, layout, num_envs).replace(ledger=ledger)


def _records_offered(schema: Schema, given: list[Any], static: dict[str, Any]) -> float:
    """With scores, an add also goes over all that are stored."""
    return steps_added(schema, given, static) if given[0].score is None else math.inf


@call(offer=OFFER, key=KEY, returns=Result.GLOBAL, changes=KEEPS_STEPS, size=_records_offered)
def add(setup: Setup, state: State, offer: Offer, key: Array | None = None) -> State:
    store, ledger, capacity = state.store, state.ledger, setup.steps_per_env
    if not (rows := len(offer.leaves[0])):
        return state
    offered = jnp.ones(rows, bool) if offer.mask is None else offer.mask
    if offered.dtype != bool:
        store = store.with_fault("bad_flags", count((offered != 0) & (offered != 1)))
        offered = offered == 1
    if offer.score is not None:
        ledger, offered = _without_nan(ledger, offer.score, offered)
    # If the records came of learning from a sample, nothing is written before that was read.
    size = ordered_after(store.cursor.size[0], offer.leaves)
    if offer.mask is None and offer.score is None:
        before, total = jnp.arange(rows, dtype=jnp.int32), jnp.int32(rows)
    else:
        before, total = count_before(offered)
    if offer.score is None:
        assert key is not None
        number = ledger.offered.plus(before + 1)
        slot, entered = keeping.reservoir_slots(key, capacity, size + before, number, offered)
        ledger, entered = ledger.claimed_by_last(materialize(slot), entered)
    else:
        slot, entered = keeping.best_slots(ledger, capacity, size, offer.score, offered)
    slot = materialize(jnp.where(entered, slot, -1))
    entered = slot >= 0

    ledger = ledger.with_positions(slot, ledger.offered.plus(before).position, entered)
    if offer.score is not None:
        ledger = ledger.with_scores(slot, offer.score, entered)
    size = jnp.minimum(size + total, capacity)[None]
    store = write_slots(store, jnp.zeros_like(slot), slot, dict(enumerate(offer.leaves)), entered)
    state = state.replace(
        store=store.with_cursor(head=size, slot=size % capacity, size=size),
        ledger=ledger._replace(offered=ledger.offered.plus(total)),
    )
    if has_state(setup.sampler):
        record = store.layout.schema.structure.unflatten(offer.leaves)
        state = sampler_hooks.after_entry(
            setup.sampler, setup.pool(state), state, slot, entered, record, offer.priority
        )
    return tagged(state, "add")


@dataclasses.dataclass(frozen=True)
class NoData(View):
    """Lets a buffer's `sample` choose and weigh the slots, and read nothing."""

    def read(self, steps: Steps) -> tuple[PyTree, Array]:
        return None, steps.held


def _records_requested(schema: Schema, given: list[Any], static: dict[str, Any]) -> float:
    return float(static["request"]._replace(view=Items()).steps_read)


@call(key=KEY, beta=FRACTION, returns=Result.GLOBAL, size=_records_requested)
def sample(
    setup: Setup, state: State, key: Array, beta: Any = None, *, request: sampling.Request
) -> tuple[Batch, Array]:
    drawn, margin = sampling.sample(setup, state, key, {}, beta, request=request)
    batch = _read_slots(setup, state, zero_unless(drawn.valid, drawn.index.position), drawn.valid)
    return batch.replace(probability=drawn.probability, weight=drawn.weight), margin


@call(index=INDEX, returns=Result.GLOBAL, size=steps_at_index)
def read(setup: Setup, state: State, index: Index) -> Batch:
    batch = _read_slots(setup, state, index.env, _holds(state, index))
    return batch.replace(index=type(index)(batch.index.env, batch.index.position))


@call(returns=Result.GLOBAL)
def read_all(setup: Setup, state: State) -> Batch:
    slot = jnp.arange(setup.steps_per_env, dtype=jnp.int32)
    return _read_slots(setup, state, slot, slot < state.store.cursor.size)


@call(
    index=INDEX,
    values=FIELDS,
    mask=MASK,
    valid=MASK,
    returns=Result.GLOBAL,
    changes=KEEPS_STEPS,
    size=steps_at_index,
)
def write(
    setup: Setup,
    state: State,
    index: Index,
    values: dict[int, Array],
    mask: Array | None = None,
    valid: Array | None = None,
) -> State:
    held = _holds(state, index, mask)
    held = held if valid is None else held & valid
    return calls.write(setup, written_after(state, [held]), _in_store(index.env), values, held)


@call(
    index=INDEX,
    priority=PRIORITY,
    mask=MASK,
    returns=Result.GLOBAL,
    changes=KEEPS_STEPS,
    size=steps_at_index,
)
def update_priorities(
    setup: Setup, state: State, index: Index, priority: Array, mask: Array | None = None
) -> State:
    held = _holds(state, index, mask)
    state = calls.update_priorities(setup, state, _in_store(index.env), priority, held)
    return written_after(state, [held])


@call(index=INDEX, score=SCORE, mask=MASK, returns=Result.GLOBAL, changes=KEEPS_STEPS)
def update_scores(
    setup: Setup, state: State, index: Index, score: Array, mask: Array | None = None
) -> State:
    if score.size == 0:
        return state
    slot, score, held = (x.ravel() for x in (index.env, score, _holds(state, index, mask)))
    ledger, wanted = _without_nan(state.ledger, score, held)
    wanted &= is_last_for_its_step(wanted.astype(jnp.int32), slot)
    return state.replace(ledger=ledger.with_scores(slot, score, wanted))


@call(index=INDEX, returns=Result.GLOBAL)
def scores(setup: Setup, state: State, index: Index) -> Array:
    return jnp.where(_holds(state, index), state.ledger.score_at(index.env), -jnp.inf)


@call(returns=Result.GLOBAL)
def stats(setup: Setup, state: State) -> dict[str, Array]:
    found, ledger = buffer_stats(setup, state), state.ledger
    high, low = (x[0].astype(jnp.float32) for x in ledger.offered)
    return {
        **{k: x for k, x in found.items() if k not in ("min_env_size", "cuts", "left_early")},
        "offered": high * 2.0**32 + low,
        "faults": saturating_add(found["faults"], ledger.nan_scores[0]),
    }


@call(returns=Result.GLOBAL, changes=KEEPS_STEPS)
def clear_faults(setup: Setup, state: State) -> State:
    ledger = state.ledger._replace(nan_scores=jnp.zeros_like(state.ledger.nan_scores))
    return calls.clear_faults(setup, state).replace(ledger=ledger)


def _holds(state: State, index: Index, mask: Array | None = None) -> Array:
    """Whether each index names the record that is in its slot."""
    held = (index.env >= 0) & (index.env < state.store.cursor.size[0])
    held &= state.ledger.position_at(index.env) == index.position
    return held if mask is None else held & mask


def _in_store(slot: Array) -> Index:
    return Index(jnp.zeros_like(slot), slot)


def _read_slots(setup: Setup, state: State, slot: Array, held: Array) -> Batch:
    """Reads records and their indices. The other rows get the slot -1, which is always stale."""
    position = jnp.where(held, state.ledger.position_at(slot), -1)
    # Whatever waits for the records then also waits for this read of the ledger.
    slot = jnp.where(position >= 0, slot, -1)
    batch = calls.read(setup, state, _in_store(slot), view=setup.view)
    return batch.replace(index=after_reads(Index(slot, position), [batch.index.position]))


def _without_nan(ledger: Ledger, score: Array, wanted: Array) -> tuple[Ledger, Array]:
    """Counts the wanted rows whose score is NaN, and returns which others are wanted."""
    nan = jnp.isnan(score)
    counted = saturating_add(ledger.nan_scores, count(wanted & nan))
    return ledger._replace(nan_scores=counted), wanted & ~nan
