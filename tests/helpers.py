"""Small records and states for the core's tests."""

import contextlib
import logging
import re

import jax
import numpy as np
import pytest

import jaxreplay as rp

KEY = jax.random.key(0)
EXAMPLE = rp.Transition(0.0, 0, 0.0, False, False, 0.0)


def quick_for(values, *numbers):
    """Parameters of which only those at `numbers` are not marked slow."""
    return [
        pytest.param(x, marks=() if k in numbers else pytest.mark.slow)
        for k, x in enumerate(values)
    ]


@contextlib.contextmanager
def compiled_programs():
    """Yields a list that gets the name of each program that JAX compiles meanwhile."""
    names, handler = [], logging.Handler()
    handler.emit = lambda x: names.extend(
        re.findall(r"^Finished XLA compilation of jit\((\w+)", x.getMessage())
    )
    logging.getLogger("jax").addHandler(handler)
    try:
        with jax.log_compiles():
            yield names
    finally:
        logging.getLogger("jax").removeHandler(handler)


def episode(obs, reward=None, end=None):
    """`[T, 1]` steps through the `T + 1` observations `obs`. `end` names the last step's flag."""
    obs = np.asarray(obs, np.float32)[:, None]
    length = len(obs) - 1
    last = (np.arange(length) == length - 1)[:, None]
    return rp.Transition(
        obs=obs[:-1],
        action=np.arange(1, length + 1, dtype=np.int32)[:, None],
        reward=np.asarray(np.ones(length) if reward is None else reward, np.float32)[:, None],
        terminated=last & (end in ("terminated", "both")),
        truncated=last & (end in ("truncated", "both")),
        next_obs=obs[1:],
    )


def walk(obs):
    """Steps through a list of leaves `[T + 1, N, ...]`. Each action is the next observation."""
    now, then = [x[:-1] for x in obs], [x[1:] for x in obs]
    no = np.zeros(now[0].shape[:2], bool)
    return rp.Transition(now, then, no * 0.0, no, no, then)


def filled(buffer, *blocks, **options):
    """A state holding `blocks`, each with leaves `[T, N, ...]`."""
    state = buffer.init(jax.tree.map(lambda x: x[0, 0], blocks[0]))
    for block in blocks:
        state = buffer.extend(state, block, **options)
    return state


def column(values, dtype=np.int32):
    """Plain records of one env: `[T, 1]`."""
    return np.asarray(values, dtype)[:, None]


def at(*positions, env=0):
    return rp.Index(np.full(len(positions), env), np.array(positions))


def held(buffer, state, env=0):
    """One env's records, oldest first."""
    batch = jax.device_get(buffer.read_all(state))
    return jax.tree.map(lambda x: x[env][batch.valid[env]].tolist(), batch.data)


def starting_at(state, position):
    """An empty state whose counters are where `position` steps would have left them."""
    cursor = state.store.cursor
    moved = cursor._replace(head=cursor.head + position, frame=cursor.frame + position).pack()
    old = state.store.cursors
    cursors = jax.device_put(moved, old.sharding) if old.committed else moved
    return state.replace(store=state.store.replace(cursors=cursors))
