"""What an archive's cycle costs at 10 times the capacity: an add, a sample and an update.

python -m benchmarks.archive [--capacity 100000] [--offered 64] [--rounds 21]
"""

import argparse
import functools

import jax
import jax.numpy as jnp

import jaxreplay as rp
from benchmarks.timing import Contender, race

BATCH, CYCLES, WIDTH = 256, 100, 16


def contender(archive: rp.Archive, offered: int) -> Contender:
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

    key, records = jax.random.key(0), jnp.ones((offered, WIDTH))
    state = add(archive.init(records[0]), key, jnp.ones((archive.capacity, WIDTH)))

    def work() -> int:
        nonlocal state, key
        state, _, key = jax.block_until_ready(run(state, key, records))
        return CYCLES

    return work


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--capacity", type=int, default=100_000, help="the smaller of the two")
    options.add_argument("--offered", type=int, default=64, help="records in each add")
    options.add_argument("--rounds", type=int, default=21)
    args = options.parse_args()
    print(f"| keep | Sampler | {args.capacity:,} records | 10 times as many | Ratio (quartiles) |")
    print("|---|---|---|---|---|")
    for keep, sampler in (
        ("uniform", rp.Uniform()),
        ("uniform", rp.Prioritized()),
        ("best", rp.Uniform()),
    ):
        archives = {str(k): rp.Archive(k * args.capacity, keep, sampler=sampler) for k in (1, 10)}
        contenders = {name: contender(x, args.offered) for name, x in archives.items()}
        small, large = race(contenders, args.rounds).values()
        print(
            f"| {keep} | {type(sampler).__name__} | {small['us']:.0f} µs | {large['us']:.0f} µs | "
            f"{large['ratio']:.2f} ({large['ratio_q1']:.2f} to {large['ratio_q3']:.2f}) |",
            flush=True,
        )


if __name__ == "__main__":
    main()
