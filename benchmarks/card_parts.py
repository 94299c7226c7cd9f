"""What `benchmarks.card` times. It calls these functions in processes of their own."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxreplay as rp
from benchmarks import device, host_peers, kernels, speed, suites
from benchmarks import workloads as w
from benchmarks.loops import Loops
from benchmarks.suites import Job, Race
from benchmarks.timing import NotRun

PROFILED = {
    "vector, 3-step": (w.VECTOR, w.THREE_STEP, None),
    "vector, prioritized 3-step": (w.VECTOR, w.PRIORITIZED, None),
    "Atari, 3-step": (w.ATARI, w.THREE_STEP, None),
    "Atari, compressed, 3-step": (w.ATARI, w.THREE_STEP, rp.ChangedTiles(8)),
    "FastTD3, prioritized 1-step": (w.FAST_TD3, w.PRIORITIZED_ONE_STEP, None),
}


def beside_torchrl(workload: w.Workload, task: w.Task) -> Iterator[Race]:
    """TorchRL is called from Python, so it races our calls both from Python and in `scan`."""
    suites.require("TorchRL")
    peer = host_peers.torchrl_on_device(workload, task)
    ours = Loops(device.ours(workload, task), workload)
    field = {"jaxreplay": ours.eager(), "TorchRL": peer, "jaxreplay in scan": ours.scanned("cycle")}
    yield Race(workload.name, task.name, "eager beside TorchRL", field)


def host_buffer(workload: w.Workload, batches: int) -> Iterator[Race]:
    """Batches from a buffer in the host's memory, beside sending the same arrays ready-made."""
    host, learner = jax.devices("cpu")[-1], jax.devices()[0]
    with jax.default_device(host):
        replay = device.ours(workload, w.THREE_STEP)
        state = jax.device_put(device.filled(replay, workload), host)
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

    field = {"jaxreplay": sample, "bare device_put": send}
    yield Race(workload.name, f"{batches} a call", "host buffer", field)


def jobs_of(part: str, small: bool) -> list[Job]:
    def every(races: Any, workloads: list[w.Workload], settings: list[Any]) -> list[Job]:
        return [suites.sized(small, races, *x) for x in itertools.product(workloads, settings)]

    both, tasks = [w.VECTOR, w.ATARI], [w.ONE_STEP, w.PRIORITIZED_ONE_STEP]
    own = {
        "torchrl": every(beside_torchrl, [*both, w.FAST_TD3], tasks),
        "host-buffer": every(host_buffer, both, [1, 16]),
        "kernels": [suites.sized(small, kernels.kernel_times, *x) for x in PROFILED.values()],
    }
    return (suites.speed_suites(small) | own)[part]


def survey(parts: list[str], small: bool) -> tuple[str, dict[str, Any], list[tuple[str, int]]]:
    """JAX's backend, the machine, and each of the parts' jobs by its number."""
    jobs = [(part, number) for part in parts for number in range(len(jobs_of(part, small)))]
    return jax.default_backend(), speed.machine(small), jobs


def warm_up(part: str, number: int, small: bool) -> None:
    """Runs one job's contenders once, which leaves their programs in the compilation cache."""
    with contextlib.suppress(NotRun):
        for found in jobs_of(part, small)[number]():
            for contender in found.contenders.values() if isinstance(found, Race) else ():
                contender()


def measure(part: str, path: Path, small: bool) -> None:
    results, jobs = speed.Results(path, speed.machine(small), keep=True), jobs_of(part, small)
    if part != "kernels":
        results.measure(part, jobs)
        return
    profiles = results.run["kernels"] = {}
    for name, job in zip(PROFILED, jobs, strict=True):
        profiles[name] = job()
        print(f"{name}: {sum(x['us'] for x in profiles[name]):.1f} us in kernels", flush=True)
        results.save()
