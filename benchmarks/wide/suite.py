"""Runs each feature's turns through each interface. `WIDE_SEED` chooses the shapes."""

import functools
import itertools
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxreplay as rp
from benchmarks.measuring import Benchmark, Case, Job
from benchmarks.wide.features import FEATURES, Side
from benchmarks.wide.shapes import STATE_BYTES, TURNS, Shape, draw_shape
from benchmarks.wide.summary import COPY
from jaxreplay.backend.memory import total_bytes
from jaxreplay.backend.tracing import strongly_typed

SEEDS = 4
"""The independent runs under `vmap`."""
_CHUNK_SECONDS = 0.02
_SEED = 11
"""No change to the library was tuned on the shapes of this seed."""


def _chunks(run: Callable[[], int]) -> Case:
    """Repeats a run often enough to be timed."""

    def case() -> int:
        turns, end = run(), time.perf_counter() + _CHUNK_SECONDS
        while time.perf_counter() < end:
            turns += run()
        return turns

    return case


def in_jit(side: Side, shape: Shape, seeds: int | None = None) -> Case:
    """Turns in one donated `scan`. Each result is written to memory.

    A turn also has a small matrix product. Like any network, that keeps XLA from compiling the
    whole loop into one function.
    """
    state, inputs, key = strongly_typed(side.make_state()), side.inputs, jax.random.key(0)
    turns = TURNS * max(1, min(8, 2**20 // (max(shape.envs, shape.batch) * shape.step_bytes)))

    def run(state: Any, inputs: Any, key: jax.Array) -> Any:
        def turn(carry: Any, x: Any) -> Any:
            (state, _, layer), (number, key) = carry, x
            new = jax.tree.map(lambda x: x[number % TURNS], inputs)
            return (*side.turn(state, new, key), jnp.tanh(layer @ layer)), None

        key, *_ = keys = jax.random.split(key, 1 + turns)
        result = jax.eval_shape(side.turn, state, jax.tree.map(lambda x: x[0], inputs), key)[1]
        carry = state, jax.tree.map(jnp.zeros_like, result), jax.random.normal(key, (32, 32))
        return jax.lax.scan(turn, carry, (jnp.arange(turns), keys[1:]))[0], key

    if seeds:
        state, inputs = jax.tree.map(lambda x: jnp.stack([x] * seeds), (state, inputs))
        run, key = jax.vmap(run), jax.random.split(key, seeds)
    compiled, inputs = jax.jit(run, donate_argnums=0), jax.device_put(inputs)

    def case() -> int:
        nonlocal state, key
        (state, _, _), key = jax.block_until_ready(compiled(state, inputs, key))
        return turns

    return _chunks(case)


def _from_python(turn: Callable[..., Any], state: Any, inputs: list[Any]) -> Case:
    keys = itertools.cycle(list(jax.random.split(jax.random.key(0), 1009)))

    def case() -> int:
        nonlocal state
        for new in inputs:
            state, result = turn(state, new, next(keys))
            jax.block_until_ready(jax.tree.leaves(result)[0])
        jax.block_until_ready(state)
        return len(inputs)

    return _chunks(case)


def _each_turn(inputs: Any) -> list[Any]:
    return [jax.tree.map(lambda x, k=k: x[k], inputs) for k in range(TURNS)]


def eagerly(side: Side, shape: Shape) -> Case:
    """Turns from Python, with inputs on the device. Each waits for its result."""
    state = strongly_typed(side.make_state())
    return _from_python(side.turn, state, jax.device_put(_each_turn(side.inputs)))


class _ReplayAsBuffer:
    """A `Replay` behind the calls of a `Buffer`, whose states and keys it ignores."""

    def __init__(self, replay: rp.Replay) -> None:
        self._replay = replay

    def sample(self, state: None, key: jax.Array, rows: int) -> rp.Batch:
        return self._replay.sample(rows)

    def __getattr__(self, name: str) -> Callable[..., None]:
        call = getattr(self._replay, name)
        vars(self)[name] = lambda state, *args: call(*args)
        return vars(self)[name]


def in_replay(side: Side, shape: Shape) -> Case:
    """Turns from Python, with NumPy inputs. Ours go to a `Replay`."""
    inputs = _each_turn(side.inputs)
    if side.buffer is None:
        return _from_python(side.turn, strongly_typed(side.make_state()), inputs)
    replay, full = rp.Replay(side.buffer, seed=0), side.make_state()
    replay.init(jax.tree.map(lambda x: x[(0,) * (1 + (shape.added > 1))], inputs[0]))
    replay.run(lambda _: (full, None))
    return _from_python(functools.partial(side.turn, buffer=_ReplayAsBuffer(replay)), None, inputs)


INTERFACES: dict[str, Callable[[Side, Shape], Case]] = {
    "`jit`": in_jit,
    "`vmap`": functools.partial(in_jit, seeds=SEEDS),
    "Python": eagerly,
    "`Replay`": in_replay,
}


def _bare_copy(side: Side, times: int) -> Case:
    """NumPy copies as many bytes as `times` turns add and return, from uncached memory."""
    new = _each_turn(side.inputs)[0]
    result = jax.eval_shape(side.turn, jax.eval_shape(side.make_state), new, jax.random.key(0))[1]
    size = times * total_bytes((new, result))
    sources, target = (
        np.ones((max(STATE_BYTES // size, 2), size), np.uint8),
        np.ones(size, np.uint8),
    )
    order = itertools.cycle(np.random.default_rng(0).permutation(len(sources))[:4096])

    def case() -> int:
        np.copyto(target, sources[next(order)])
        return 1

    return _chunks(case)


def _compare(name: str, interface: str, shape: Shape) -> Iterator[Benchmark]:
    sides = FEATURES[name].sides(shape)
    cases = {library: INTERFACES[interface](x, shape) for library, x in sides.items()}
    cases[COPY] = _bare_copy([*sides.values()][1], SEEDS if interface == "`vmap`" else 1)
    yield Benchmark(str(shape), name, interface, cases, (7, 11))


def jobs(small: bool) -> list[Job]:
    """With `small`, each interface runs for one feature."""
    rng, found = np.random.default_rng(int(os.environ.get("WIDE_SEED", _SEED))), []
    for name, (_, *kinds, has_replay) in FEATURES.items():
        for interface in list(INTERFACES)[: None if has_replay else -1]:
            shape = draw_shape(rng, *kinds)
            found.append(functools.partial(_compare, name, interface, shape.sized(small)))
    return [found[k] for k in (0, 3, -5, -1)] if small else found
