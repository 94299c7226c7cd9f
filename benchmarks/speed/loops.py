"""Turns a device buffer's calls into cases: in one donated `scan`, or called one by one."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.measuring import Case
from benchmarks.speed.buffers import Calls, filled, td_error
from benchmarks.workloads import Workload

BLOCK = 25
"""Steps per env in one `extend`."""


def cycle(replay: Calls, state: Any, step: Any, key: jax.Array) -> tuple[Any, Any]:
    """One add, one sample and, with priorities, one update."""
    return learn(replay, replay.add(state, step), key)


def learn(replay: Calls, state: Any, key: jax.Array) -> tuple[Any, Any]:
    """The cycle without its add."""
    batch = replay.sample(state, key)
    if replay.update is not None:
        state = replay.update(state, batch["index"], td_error(batch))
    return state, batch


class Loops:
    """One full buffer, shared by all the cases made from it."""

    def __init__(self, replay: Calls, workload: Workload) -> None:
        self.replay, self.period = replay, workload.period
        self.state = filled(replay, workload)
        keys = jax.random.split(jax.random.key(0), (32, self.period))
        self.keys = itertools.cycle(list(keys))
        self.scanned = functools.cache(self._scanned)

    def _scanned(self, work: str) -> Case:
        """`work` is "cycle", "learn", "add", "extend", "sample" or "update"."""
        replay, inputs = self.replay, self.replay.steps
        bodies: dict[str, Callable[..., Any]] = {
            "cycle": lambda state, step, key: cycle(replay, state, step, key),
            "learn": lambda state, _, key: learn(replay, state, key),
            "add": lambda state, step, _: (replay.add(state, step), ()),
            "extend": lambda state, block, _: (replay.extend(state, block), ()),
            "sample": lambda state, _, key: (state, replay.sample(state, key)),
            "update": lambda state, rows, _: (replay.update(state, *rows), ()),  # type: ignore[misc]
        }
        if work == "extend":
            inputs = jax.tree.map(lambda x: x.reshape(-1, BLOCK, *x.shape[1:]), inputs)
        if work == "learn":
            inputs = jnp.arange(self.period)
        if work == "update":
            inputs = self._drawn()
        body, calls = bodies[work], len(jax.tree.leaves(inputs)[0])

        def run(state: Any, inputs: Any, keys: jax.Array) -> Any:
            # Each batch becomes the loop's carry, so that all of it is written to memory.
            one = jax.eval_shape(body, state, jax.tree.map(lambda x: x[0], inputs), keys[0])[1]
            carry = state, jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), one)
            return jax.lax.scan(lambda c, x: (body(c[0], *x), None), carry, (inputs, keys[:calls]))[
                0
            ]

        compiled = jax.jit(run, donate_argnums=0)

        def case() -> int:
            self.state, _ = jax.block_until_ready(compiled(self.state, inputs, next(self.keys)))
            return calls

        return case

    def eager(self) -> Case:
        """The cycle from Python: our calls as they are, a peer's each jitted and donated."""
        replay = self.replay
        if replay.buffer is None:
            replay = replay._replace(
                add=jax.jit(replay.add, donate_argnums=0),
                sample=jax.jit(replay.sample),
                update=replay.update and jax.jit(replay.update, donate_argnums=0),
            )
        steps = [jax.tree.map(lambda x, t=t: x[t], replay.steps) for t in range(self.period)]
        keys = itertools.cycle([key for _ in range(5) for key in next(self.keys)])

        def case() -> int:
            for step in steps:
                self.state, batch = cycle(replay, self.state, step, next(keys))
                jax.block_until_ready(batch)
            jax.block_until_ready(self.state)
            return len(steps)

        return case

    def _drawn(self) -> Any:
        def rows(state: Any, key: jax.Array) -> Any:
            batch = self.replay.sample(state, key)
            return batch["index"], td_error(batch)

        draw = jax.jit(lambda state, keys: jax.lax.map(lambda key: rows(state, key), keys))
        return draw(self.state, next(self.keys))
