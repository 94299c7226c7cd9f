"""Suites that only mean something on an accelerator."""

import functools
from collections.abc import Iterator

import jax
import numpy as np

from benchmarks import workloads as w
from benchmarks.measuring import Benchmark, Job
from benchmarks.peers.host import torchrl_on_device
from benchmarks.speed import buffers
from benchmarks.speed.loops import Loops


def beside_torchrl(workload: w.Workload, task: w.Task) -> Iterator[Benchmark]:
    """TorchRL is called from Python, so our calls are timed both from Python and in `scan`."""
    peer = torchrl_on_device(workload, task)
    ours = Loops(buffers.ours(workload, task), workload)
    cases = {"jaxreplay": ours.eager(), "TorchRL": peer, "jaxreplay in scan": ours.scanned("cycle")}
    yield Benchmark(workload.name, task.name, "eager beside TorchRL", cases)


def from_the_host(workload: w.Workload, batches: int) -> Iterator[Benchmark]:
    """Batches from a buffer in the host's memory, beside sending the same arrays ready-made."""
    host, learner = jax.devices("cpu")[-1], jax.devices()[0]
    with jax.default_device(host):
        replay = buffers.ours(workload, w.THREE_STEP)
        state = jax.device_put(buffers.filled(replay, workload), host)
        keys = list(jax.random.split(jax.random.key(0), 8))
    buffer, shape = replay.buffer.on(host, batches_to=learner), (batches, workload.batch)
    ready = [jax.tree.map(np.array, buffer.sample(state, key, shape)) for key in keys]

    def sample() -> int:
        for key in keys:
            jax.block_until_ready(buffer.sample(state, key, shape))
        return len(keys)

    def send() -> int:
        for batch in ready:
            jax.block_until_ready(jax.device_put(batch, learner))
        return len(ready)

    cases = {"jaxreplay": sample, "bare device_put": send}
    yield Benchmark(workload.name, f"{batches} a call", "host buffer", cases)


def torchrl(small: bool) -> list[Job]:
    return [
        functools.partial(beside_torchrl, workload.sized(small), task)
        for workload in (w.VECTOR, w.ATARI, w.FAST_TD3)
        for task in (w.ONE_STEP, w.PRIORITIZED_ONE_STEP)
    ]


def host_buffer(small: bool) -> list[Job]:
    return [
        functools.partial(from_the_host, workload.sized(small), batches)
        for workload in (w.VECTOR, w.ATARI)[: 1 if small else None]
        for batches in (1, 16)
    ]
