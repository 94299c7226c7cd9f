"""Splits the stored steps into a training and a held-out part."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay.core.setup import Setup
from jaxreplay.core.state import State, host_cursor
from jaxreplay.inspection.survey import survey
from jaxreplay.records import POSITION_MASK, Index
from jaxreplay.validation.arguments import check_key
from jaxreplay.validation.settings import check_choice, check_float


def split_held_steps(
    setup: Setup, state: State, key: Array, fraction: float, by: str
) -> tuple[Index, Index]:
    """Returns the rest, and a random `fraction` of the episodes or steps; by env, oldest first."""
    setup.check_state_on_host("split", state)
    check_key("split", key)
    fraction = check_float("split", "fraction", fraction, 0, 1)
    check_choice("split", "by", by, ("episode", "step"))
    layout, cursor = state.store.layout, host_cursor(state)
    env, rank = np.nonzero(np.arange(layout.capacity) < np.asarray(cursor.size)[:, None])
    if env.size == 0:
        raise ValueError("split: the buffer is empty. Add steps first.")
    position = (cursor.tail[env] + rank) & POSITION_MASK
    group = np.arange(env.size)
    if by == "episode":
        layout.schema.require_episodes('split: by="episode"')
        lengths = survey("split", setup, state).spans.length
        group = np.repeat(np.arange(len(lengths)), lengths)
    groups = int(group[-1]) + 1
    chosen = round(fraction * groups)
    if 0 < fraction < 1:
        if groups < 2:
            raise ValueError(
                f"split: the buffer holds a single {by}, which cannot be in both parts. "
                'Add more, or pass by="step".'
            )
        chosen = min(max(chosen, 1), groups - 1)
    order = np.random.default_rng(np.array(jax.random.bits(key, (4,)))).permutation(groups)
    out = order[group] < chosen
    rest, held = (
        Index(jnp.asarray(env[part], jnp.int32), jnp.asarray(position[part], jnp.int32))
        for part in (~out, out)
    )
    return rest, held
