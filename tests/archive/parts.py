"""A sampler with state, and a look at what an archive holds."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jaxreplay as rp


@dataclasses.dataclass(frozen=True)
class ByValue(rp.custom.Sampler):
    """Draws numbers in proportion to themselves, by its own copy of each."""

    def init_state(self, num_envs, capacity):
        return jnp.zeros((num_envs, capacity), jnp.int32)

    def on_add(self, pool, added):
        return pool.state.at[added.steps.env, added.steps.slot].set(added.record)

    def on_write(self, pool, steps, record):
        return pool.state.at[steps.env, steps.slot].set(record)

    def draw(self, pool, key, batch_size):
        mass = pool.state[0] / jnp.maximum(pool.state.sum(), 1)
        slot = jax.random.choice(key, pool.capacity, (batch_size,), p=mass)
        return rp.custom.Draw(pool.index_at_slot(0 * slot, slot), mass[slot])


def held(archive, state):
    """The numbers that are held, by slot."""
    batch = archive.read_all(state)
    return np.asarray(batch.data)[np.asarray(batch.valid)].tolist()


def as_if_offered(state, number):
    """The same state, after `number` records."""
    high, low = (
        jnp.full_like(state.ledger.offered.low, x) for x in np.uint32(divmod(number, 2**32))
    )
    offered = state.ledger.offered._replace(high=high, low=low)
    return state.replace(ledger=state.ledger._replace(offered=offered))
