"""An archive's cycle of an add, a sample and an update, at two capacities."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp

import jaxreplay as rp
from benchmarks.measuring import Benchmark, Case

OFFERED, BATCH, CYCLES, WIDTH = 64, 256, 100, 16
SETTINGS = ("uniform", rp.Uniform()), ("uniform", rp.Prioritized()), ("best", rp.Uniform())


def cycles(archive: rp.Archive) -> Case:
    """Runs `CYCLES` in one scan, on a full archive."""

    def add(state: rp.State, key: jax.Array, records: jax.Array) -> rp.State:
        score = jax.random.uniform(key, (len(records),)) if archive.keep == "best" else None
        return archive.add(state, records, key, score=score)

    @functools.partial(jax.jit, donate_argnums=0)
    def run(state: rp.State, key: jax.Array, records: jax.Array):
        def cycle(state: rp.State, keys: jax.Array):
            state = add(state, keys[0], records)
            batch = archive.sample(state, keys[1], BATCH)
            return archive.update_priorities(state, batch.index, batch.data[:, 0]), batch.data.sum()

        # Otherwise a small reservoir would soon take fewer records than a large one.
        count = state.ledger.offered._replace(low=jnp.full(1, 2 * archive.capacity, jnp.uint32))
        state = state.replace(ledger=state.ledger._replace(offered=count))
        keys = jax.random.split(key, (CYCLES + 1, 2))
        return *jax.lax.scan(cycle, state, keys[1:]), keys[0, 0]

    key, records = jax.random.key(0), jnp.ones((OFFERED, WIDTH))
    state = add(archive.init(records[0]), key, jnp.ones((archive.capacity, WIDTH)))

    def work() -> int:
        nonlocal state, key
        state, _, key = jax.block_until_ready(run(state, key, records))
        return CYCLES

    return work


def suite(small: bool) -> Iterator[Benchmark]:
    for keep, sampler in SETTINGS[1 if small else 0 :]:
        sizes = (128,) if small else (100_000, 1_000_000)
        cases = {str(size): cycles(rp.Archive(size, keep, sampler=sampler)) for size in sizes}
        yield Benchmark(keep, type(sampler).__name__, "archive cycle", cases)


def main_paths(small: bool) -> Iterator[tuple[str, Case]]:
    for keep, sampler in SETTINGS[: 1 if small else None]:
        archive = rp.Archive(128 if small else 100_000, keep, sampler=sampler)
        yield f"Archive: {keep}, {type(sampler).__name__}", cycles(archive)
