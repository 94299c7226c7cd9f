"""The buffers that are called from Python: cpprb, Stable-Baselines3 and TorchRL.

cpprb and TorchRL fold n-step returns as steps are added, cpprb for one env only. They are spared
that work here, so their 3-step cycles are really 1-step ones, which can only favour them.
"""

import functools
import importlib
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks import workloads as w
from benchmarks.measuring import Benchmark, Case, Job, NotRun
from benchmarks.speed import buffers
from benchmarks.speed.loops import Loops
from benchmarks.workloads import ALPHA, BETA, GAMMA, Task, Workload, stream

Arrays = dict[str, np.ndarray]


class HostReplay(NamedTuple):
    add: Callable[[int], None]
    """Adds the stream's steps at one time."""
    sample: Callable[[], Arrays]
    """Samples and, with priorities, updates them."""


def _steps(workload: Workload) -> list[Arrays]:
    steps = stream(workload)
    names = "obs", "action", "reward", "next_obs", "terminated"
    return [{name: getattr(steps, name)[t] for name in names} for t in range(workload.period)]


def cpprb(workload: Workload, task: Task) -> HostReplay:
    import cpprb

    steps = _steps(workload)
    fields = {k: {"shape": x.shape[1:] or 1, "dtype": x.dtype} for k, x in steps[0].items()}
    if not task.prioritized:
        plain = cpprb.ReplayBuffer(workload.capacity, fields)
        return HostReplay(lambda t: plain.add(**steps[t]), lambda: plain.sample(workload.batch))
    buffer = cpprb.PrioritizedReplayBuffer(workload.capacity, fields, alpha=ALPHA)

    def sample() -> Arrays:
        batch = buffer.sample(workload.batch, BETA)
        buffer.update_priorities(batch.pop("indexes"), np.abs(batch["reward"][:, 0]) + 0.1)
        return batch

    return HostReplay(lambda t: buffer.add(**steps[t]), sample)


def stable_baselines3(workload: Workload, task: Task) -> HostReplay:
    from gymnasium import spaces
    from stable_baselines3.common import buffers

    if task.prioritized:
        raise NotRun("Stable-Baselines3 has no priorities")
    steps, infos = _steps(workload), [{}] * workload.envs
    obs = spaces.Box(0, 255, workload.obs, steps[0]["obs"].dtype)
    action = spaces.Discrete(6) if workload.pixels else spaces.Box(-1, 1, (6,))
    settings = (workload.capacity, obs, action, "cpu", workload.envs)
    if task.n == 1:
        buffer = buffers.ReplayBuffer(*settings)
    else:
        buffer = buffers.NStepReplayBuffer(*settings, n_steps=task.n, gamma=GAMMA)

    def add(t: int) -> None:
        order = "obs", "next_obs", "action", "reward", "terminated"
        buffer.add(*(steps[t][name] for name in order), infos)

    def sample() -> Arrays:
        batch = buffer.sample(workload.batch)._asdict()
        return {name: x.numpy() for name, x in batch.items() if x is not None}

    return HostReplay(add, sample)


def _torchrl_buffer(workload: Workload, task: Task, device: str) -> tuple[Any, Callable[[], Any]]:
    """A buffer with its storage and its sum tree on `device`, and what samples and updates it."""
    from torchrl import data

    sampler = data.RandomSampler()
    if task.prioritized:
        try:
            extension = importlib.import_module("torchrl._torchrl")
        except ImportError as error:
            raise NotRun("TorchRL's sum tree was built for another PyTorch") from error
        if device == "cuda" and not hasattr(extension, "CudaSumSegmentTreeFp32"):
            raise NotRun("TorchRL's sum tree was built without CUDA")
        sampler = data.PrioritizedSampler(workload.capacity, ALPHA, BETA, device=device)
    storage = data.LazyTensorStorage(workload.capacity, device=device)
    buffer = data.ReplayBuffer(storage=storage, sampler=sampler, batch_size=workload.batch)

    def sample() -> Any:
        batch, info = buffer.sample(return_info=True)
        if task.prioritized:
            buffer.update_priority(info["index"], batch["reward"].abs() + 0.1)
        return batch

    return buffer, sample


def torchrl(workload: Workload, task: Task) -> HostReplay:
    from tensordict import TensorDict

    buffer, sample = _torchrl_buffer(workload, task, "cpu")
    steps = [TensorDict(step, [workload.envs]) for step in _steps(workload)]
    return HostReplay(
        lambda t: buffer.extend(steps[t]), lambda: {k: x.numpy() for k, x in sample().items()}
    )


def torchrl_on_device(workload: Workload, task: Task) -> Case:
    """The cycle of a full TorchRL buffer on JAX's device. It waits only at a chunk's end."""
    import torch
    from tensordict import TensorDict

    device = "cpu" if jax.default_backend() == "cpu" else "cuda"
    if device == "cuda" and not torch.cuda.is_available():
        raise NotRun("PyTorch finds no CUDA device")
    buffer, sample = _torchrl_buffer(workload, task, device)
    steps = [TensorDict(step, [workload.envs], device=device) for step in _steps(workload)]
    block = torch.cat(steps)
    while len(buffer) < workload.capacity:
        buffer.extend(block)

    def case() -> int:
        for step in steps:
            buffer.extend(step)
            sample()
        if device == "cuda":
            torch.cuda.synchronize()
        return len(steps)

    return case


PEERS = {"Stable-Baselines3": stable_baselines3, "TorchRL": torchrl, "cpprb": cpprb}


def cases(name: str, workload: Workload, task: Task) -> dict[str, Case]:
    """A full peer's cycle, bare and with the batch's transfer."""
    with warnings.catch_warnings(action="ignore"):
        replay = PEERS[name](workload, task)
    times = itertools.cycle(range(workload.period))
    for _ in range(workload.steps_per_env):
        replay.add(next(times))

    def run(transfer: Callable[[Arrays], Any], calls: int = 40) -> int:
        for _ in range(calls):
            replay.add(next(times))
            transfer(replay.sample())
        return calls

    return {
        f"{name} bare": lambda: run(lambda batch: batch),
        f"{name} + transfer": lambda: run(lambda x: jax.block_until_ready(jax.device_put(x))),
    }


def suite(small: bool) -> list[Job]:
    def job(name: str, workload: Workload, task: Task) -> Iterator[Benchmark]:
        theirs = cases(name, workload, task)
        ours = {"jaxreplay": Loops(buffers.ours(workload, task), workload).scanned("cycle")}
        yield Benchmark(workload.name, task.name, f"cycle beside {name}", ours | theirs)

    return [
        functools.partial(job, name, workload.sized(small), task)
        for workload in (w.VECTOR, w.ATARI)
        for task in (w.ONE_STEP, w.THREE_STEP, w.PRIORITIZED)
        for name in PEERS
    ]
