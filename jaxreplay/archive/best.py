"""`keep="best"`: the highest scores stay, and of equal ones the earlier record."""

import jax.numpy as jnp
from jax import Array, lax

from jaxreplay.archive.ledger import Ledger
from jaxreplay.backend.bits import from_bits, from_ordered
from jaxreplay.backend.gather import take
from jaxreplay.backend.reductions import count_before
from jaxreplay.backend.scatter import put
from jaxreplay.records import POSITION_MASK


def choose_slots(
    ledger: Ledger, capacity: int, size: Array, score: Array, offered: Array
) -> tuple[Array, Array]:
    """Returns the slot of each of `[M]` rows, and whether the row is held after the last.

    At most `M` held records can leave, so only the `M` worst are sorted with the new ones.
    """
    rows = len(score)
    worst = _worst_slots(ledger, capacity, size, min(rows, capacity))
    place = jnp.arange(len(worst) + rows, dtype=jnp.int32)
    present = jnp.concatenate([worst < size, offered])
    # Held records come first and oldest first, so a stable sort settles ties.
    keys = ~present, -jnp.concatenate([ledger.score_at(worst), score])
    order = lax.sort((*keys, place), num_keys=2, is_stable=True)[-1]
    room = capacity - size + jnp.minimum(size, len(worst))
    stays = put(jnp.zeros_like(place), order, (place < room).astype(jnp.int32), order >= 0) != 0

    leaves, enters = (present & ~stays)[: len(worst)], (present & stays)[len(worst) :]
    vacated = put(jnp.zeros_like(worst), count_before(leaves)[0], worst, leaves)
    next_free = size + count_before(enters)[0]
    return jnp.where(next_free < capacity, next_free, take(vacated, next_free - capacity)), enters


def _worst_slots(ledger: Ledger, capacity: int, size: Array, count: int) -> Array:
    """The slots of the `count` records that would leave first, oldest first. If fewer are held,
    empty slots make up the number."""
    assert ledger.scores is not None
    held = jnp.arange(capacity, dtype=jnp.int32) < size
    score = from_bits(ledger.scores.ravel()[:capacity], jnp.float32)
    position = from_bits(ledger.positions.ravel()[:capacity], jnp.int32)
    age = (ledger.offered.position - 1 - position) & POSITION_MASK
    limit = -lax.top_k(jnp.where(held, -score, -jnp.inf), count)[0].min()
    urgency = jnp.where(score < limit, jnp.inf, _as_ordered_floats(2**30 - 1 - age))
    worst = lax.top_k(jnp.where(held & (score <= limit), urgency, -jnp.inf), count)[1]
    return lax.sort((-take(age, worst), worst), num_keys=1)[1]


def _as_ordered_floats(x: Array) -> Array:
    """Normal floats in the order of the 31-bit integers `x`. Only floats have a fast `top_k`."""
    return from_ordered(jnp.where(x < 0, x - 2**23, x + 2**23), jnp.float32)
