"""A buffer's share of a whole update: learning from a buffer, beside learning on ready batches."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from benchmarks.device import Replay, filled
from benchmarks.learners import Learner
from benchmarks.timing import Contender
from benchmarks.workloads import Workload


def turn_with(replay: Replay, learner: Learner, carry: Any, step: Any, keys: jax.Array) -> Any:
    """An add of every env, and the updates that follow it, each on a batch of its own."""
    state, trained = replay.add(carry[0], step), carry[1]
    for update, (draw_key, key) in zip(learner.updates, keys, strict=True):
        batch = replay.sample(state, draw_key)
        trained, error = update(trained, batch, key)
        if replay.update is not None:
            # As in `td_error`, the weight spares flashbax a copy of its tree.
            state = replay.update(state, batch["index"], abs(error) + 1e-6 * batch["weight"])
    return state, trained


def turn_on_ready(learner: Learner, trained: Any, batches: list[Any], keys: jax.Array) -> Any:
    for update, batch, (_, key) in zip(learner.updates, batches, keys, strict=True):
        trained, _ = update(trained, batch, key)
    return trained


def contenders(
    learner: Learner, replays: dict[str, Replay], workload: Workload, turns: int
) -> dict[str, Contender]:
    """Each runs `turns` turns in one donated `scan`. The first replay gives the ready batches."""
    updates = len(learner.updates)

    def scanned(turn: Callable[..., Any], carry: Any, inputs: Any) -> Contender:
        key = jax.random.key(0)

        @functools.partial(jax.jit, donate_argnums=0)
        def run(carry: Any, inputs: Any, key: jax.Array) -> Any:
            key, subkey = jax.random.split(key)
            keys = jax.random.split(subkey, (turns, updates, 2))
            return jax.lax.scan(lambda c, x: (turn(c, *x), None), carry, (inputs, keys))[0], key

        def contender() -> int:
            nonlocal carry, key
            carry, key = jax.block_until_ready(run(carry, inputs, key))
            return turns * updates

        return contender

    def untrained() -> Any:
        return jax.device_put(jax.tree.map(lambda x: jax.device_get(x).copy(), learner.state))

    field = {}
    for name, replay in replays.items():
        state = filled(replay, workload)
        if not field:
            # Every update has another batch, so XLA cannot move any of its work out of the loop.
            draw = jax.jit(jax.vmap(replay.sample, (None, 0)))
            keys = jax.random.split(jax.random.key(1), (updates, turns))
            ready = functools.partial(turn_on_ready, learner)
            field["ready batch"] = scanned(ready, untrained(), [draw(state, x) for x in keys])
        steps = jax.tree.map(lambda x: x[:turns], replay.steps)
        turn = functools.partial(turn_with, replay, learner)
        field[name] = scanned(turn, (state, untrained()), steps)
    return field
