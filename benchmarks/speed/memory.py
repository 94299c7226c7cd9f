"""The memory that 1,000,000 Atari steps take."""

import dataclasses
from collections.abc import Iterator

import jax

import jaxreplay as rp
from benchmarks.measuring import Figures, Job, memory
from benchmarks.peers.flashbax_calls import flashbax_calls
from benchmarks.speed import buffers
from benchmarks.workloads import ATARI, THREE_STEP, stream

MILLION = dataclasses.replace(ATARI, capacity=1_000_000)
_STACKED = {"frame_stack": rp.FrameStack(4)}
_LONG_EPISODES = _STACKED | {"mean_episode_length": 128}
SETTINGS = {
    "jaxreplay by default, with room for `obs` and `next_obs` at every step": {},
    "With `frame_stack=rp.FrameStack(4)`": _STACKED,
    "With `mean_episode_length=128` as well": _LONG_EPISODES,
    "With lossless `compression` as well, at a ratio of 10, which Breakout reaches": (
        _LONG_EPISODES | {"compression": rp.ChangedTiles(10)}
    ),
}


def _bytes_of(state: object) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))


def sizes(small: bool) -> list[Job]:
    """These come from shapes alone, so nothing large is allocated."""
    workload = dataclasses.replace(MILLION, period=1)

    def flashbax() -> Iterator[Figures]:
        size = _bytes_of(jax.eval_shape(flashbax_calls(workload, THREE_STEP).init))
        yield Figures(workload.name, "flashbax", "size", {"flashbax": {"bytes": size}})

    def ours() -> Iterator[Figures]:
        example = jax.tree.map(lambda x: x[0, 0], stream(workload))
        for name, settings in SETTINGS.items():
            size = rp.Buffer(workload.capacity, workload.envs, **settings).nbytes(example)
            yield Figures(workload.name, name, "size", {"jaxreplay": {"bytes": size}})

    return [flashbax, ours]


def peak(small: bool) -> Iterator[Figures]:
    """Builds, fills and samples the buffer, and reports the process's peak memory."""
    workload = MILLION.sized(small)
    calls = buffers.ours(workload, THREE_STEP)
    state = buffers.filled(calls, workload)
    for key in jax.random.split(jax.random.key(0), 100):
        jax.block_until_ready(calls.sample(state, key))
    found = {"steps": int(calls.buffer.size(state)), "bytes": _bytes_of(state)}
    found["peak"] = memory("VmHWM")
    yield Figures(workload.name, THREE_STEP.name, "peak memory", {"jaxreplay": found})
