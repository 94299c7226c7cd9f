"""The buffer calls of Stoix's recurrent R2D2, for four seeds under `vmap`."""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxreplay as rp
from benchmarks.measuring import Benchmark, Case
from jaxreplay.backend.tracing import strongly_typed

SEEDS, ENVS, ADDED, UPDATES = 4, 25, 40, 32
ROWS, LENGTH, STRIDE, ALPHA, BETA = 32, 80, 40, 0.9, 0.6


def rollout() -> dict[str, np.ndarray]:
    """`[SEEDS, ADDED, ENVS]` steps of a small task, with the recurrent state at each."""
    rng, lead = np.random.default_rng(0), (SEEDS, ADDED, ENVS)
    steps = {"obs": (4,), "reward": (), "hidden": (128,)}
    flags = {name: rng.random(lead) < 0.01 for name in ("done", "truncated", "reset")}
    floats = {name: rng.random((*lead, *shape), np.float32) for name, shape in steps.items()}
    return floats | flags | {"action": rng.integers(2, size=lead, dtype=np.int32)}


def _case(init: Any, extend: Any, sample: Any, update: Any, laps: int) -> Case:
    """Each batch is written to memory, and a small matrix product stands in for the learner."""
    steps = jax.device_put(rollout())

    def turn(state: Any, steps: Any, key: jax.Array) -> Any:
        def learn(carry: Any, key: jax.Array) -> Any:
            data, index, weight = sample(carry[0], key)
            priority = data["reward"].max(1) + 1e-6 * weight
            return (update(carry[0], index, priority), data, jnp.tanh(carry[2] @ carry[2])), None

        key, *_ = keys = jax.random.split(key, 1 + UPDATES)
        empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(sample, state, key)[0])
        carry = extend(state, steps), empty, jax.random.normal(key, (32, 32))
        return jax.lax.scan(learn, carry, keys[1:])[0], key

    def fill(steps: Any) -> Any:
        state = init(jax.tree.map(lambda x: x[0, 0], steps))
        return jax.lax.fori_loop(0, laps, lambda _, state: extend(state, steps), state)

    state, key = jax.jit(jax.vmap(fill))(steps), jax.random.split(jax.random.key(0), SEEDS)
    state = strongly_typed(state)
    run: Callable[..., Any] = jax.jit(jax.vmap(turn), donate_argnums=0)

    def case() -> int:
        nonlocal state, key
        (state, _, _), key = jax.block_until_ready(run(state, steps, key))
        return 1

    return case


def suite(small: bool) -> Iterator[Benchmark]:
    import flashbax as fbx

    slots = 200 if small else 4000
    view, sampler = rp.Sequences(LENGTH, stride=STRIDE), rp.Prioritized(ALPHA, BETA)
    ours = rp.Buffer(slots * ENVS, ENVS, view=view, sampler=sampler)
    with warnings.catch_warnings(action="ignore"):
        theirs = fbx.make_prioritised_trajectory_buffer(
            ENVS, ROWS, LENGTH, STRIDE, LENGTH, None, slots, ALPHA, jax.default_backend()
        )

    def our_sample(state: Any, key: jax.Array) -> Any:
        batch = ours.sample(state, key, ROWS)
        return batch.data, batch.index, batch.weight

    def their_sample(state: Any, key: jax.Array) -> Any:
        batch = theirs.sample(state, key)
        weight = batch.probabilities**-BETA
        return batch.experience, batch.indices, weight / weight.max()

    def their_extend(state: Any, steps: Any) -> Any:
        return theirs.add(state, jax.tree.map(lambda x: x.swapaxes(0, 1), steps))

    case = functools.partial(_case, laps=slots // ADDED + 1)
    cases = {
        "jaxreplay": case(ours.init, ours.extend, our_sample, ours.update_priorities),
        "flashbax": case(theirs.init, their_extend, their_sample, theirs.set_priorities),
    }
    yield Benchmark("R2D2", "prioritized sequences", "round", cases)
