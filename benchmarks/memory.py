"""Builds, fills and samples a buffer of 1,000,000 Atari steps, and reports the peak memory."""

import dataclasses
import resource
import sys

import jax

from benchmarks import device
from benchmarks.workloads import ATARI, THREE_STEP


def main() -> None:
    workload = dataclasses.replace(ATARI, capacity=1_000_000)
    replay = device.ours(workload, THREE_STEP)
    state = device.filled(replay, workload)
    for key in jax.random.split(jax.random.key(0), 100):
        jax.block_until_ready(replay.sample(state, key))
    size = sum(x.nbytes for x in jax.tree.leaves(state))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    held = int(replay.buffer.size(state))
    print(f"{held:,} steps held in {size / 1e9:.2f} GB, {size / held / 84**2:.3f} frames a step")
    print(f"Peak resident memory of the process: {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
