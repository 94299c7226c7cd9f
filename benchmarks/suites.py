"""The races of the speed benchmark, in suites that can each run alone."""

import dataclasses
import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from benchmarks import collect, compiled, device, dqn_round, host_peers, learners, share
from benchmarks import workloads as w
from benchmarks.loops import Loops
from benchmarks.timing import Contender, NotRun

MODULES = {
    "flashbax": "flashbax",
    "cpprb": "cpprb",
    "Stable-Baselines3": "stable_baselines3",
    "TorchRL": "torchrl",
}
INSTALLED = {name for name, module in MODULES.items() if importlib.util.find_spec(module)}
MAKERS = {"jaxreplay": device.ours} | (
    {"flashbax": device.flashbax} if "flashbax" in INSTALLED else {}
)
WORKS = {
    w.ONE_STEP: ["cycle", "add", "extend", "sample", "eager"],
    w.THREE_STEP: ["cycle", "sample", "eager"],
    w.PRIORITIZED: ["cycle", "add", "sample", "update", "eager"],
    w.SEQUENCES: ["cycle"],
    w.PLAIN: ["cycle"],
}


class Race(NamedTuple):
    workload: str
    task: str
    work: str
    contenders: dict[str, Contender]
    rounds: int = 21


Job = Callable[[], Iterator[Race]]
"""Races that share their buffers. It raises `NotRun` if it lacks a peer."""


def require(peer: str) -> None:
    if peer not in INSTALLED:
        raise NotRun(f"{peer} is not installed")


def on_device(workload: w.Workload, task: w.Task, works: list[str]) -> Iterator[Race]:
    loops = {name: Loops(make(workload, task), workload) for name, make in MAKERS.items()}
    for work in works:
        field = {k: x.eager() if work == "eager" else x.scanned(work) for k, x in loops.items()}
        if work == "sample" and task == w.ONE_STEP:
            field["bare gather"] = device.bare_gather(workload)
        yield Race(workload.name, task.name, work, field)


def beside_host_peer(workload: w.Workload, task: w.Task, name: str) -> Iterator[Race]:
    require(name)
    peers = host_peers.contenders(name, workload, task)
    ours = {"jaxreplay": Loops(device.ours(workload, task), workload).scanned("cycle")}
    yield Race(workload.name, task.name, f"cycle beside {name}", ours | peers)


def collecting(steps: int) -> Iterator[Race]:
    require("flashbax")
    yield Race("16 CartPole envs", f"{steps} a call", "collect", collect.contenders(steps))


def pixels(steps: int, capacity: int) -> Iterator[Race]:
    require("flashbax")
    field = collect.pixel_contenders(steps, capacity)
    yield Race("32 Atari envs", f"{steps} a call", "collect", field)


def round_of_dqn(workload: w.Workload, updates: int) -> Iterator[Race]:
    yield Race(workload.name, "dqn example", "update", dqn_round.contenders(workload, updates), 9)


def whole_update(
    workload: w.Workload, task: w.Task, learner: Callable[..., Any], turns: int, rounds: int
) -> Iterator[Race]:
    replays = {name: make(workload, task) for name, make in MAKERS.items()}
    field = share.contenders(learner(workload), replays, workload, turns)
    yield Race(workload.name, task.name, "whole update", field, rounds)


def growth(base: w.Workload, setting: str, sizes: list[int]) -> Iterator[Race]:
    """Every size of one sweep takes turns in the same race, so that they can be compared."""
    field = {}
    for size in sizes:
        workload = dataclasses.replace(base, period=100, **{setting: size})
        loops = Loops(device.ours(workload, w.ONE_STEP), workload)
        field |= {f"{work} {size}": loops.scanned(work) for work in ("add", "sample")}
        if setting == "capacity":
            field[f"bare gather {size}"] = device.bare_gather(workload)
    yield Race(base.name, setting, "growth", field)


def many_envs(base: w.Workload, sizes: list[int]) -> Iterator[Race]:
    """A prioritized sample and update, with the same steps spread over more envs."""
    field = {}
    for envs in sizes:
        workload = dataclasses.replace(base, envs=envs, period=20)
        field[str(envs)] = Loops(device.ours(workload, w.PRIORITIZED), workload).scanned("learn")
    yield Race(base.name, w.PRIORITIZED.name, "sample and update, by envs", field)


def bandwidth(workload: w.Workload) -> Iterator[Race]:
    """A large batch of pixels, beside a plain copy of as many bytes."""
    ours = Loops(device.ours(workload, w.THREE_STEP), workload).scanned("sample")
    field = {"jaxreplay": ours, "bare copy": device.bare_copy(workload)}
    yield Race(workload.name, w.THREE_STEP.name, "sample", field)


def compiling(workload: w.Workload) -> Iterator[Race]:
    field = {k: compiled.compiling(make(workload, w.PRIORITIZED)) for k, make in MAKERS.items()}
    yield Race(workload.name, w.PRIORITIZED.name, "compile", field, rounds=3)


def compiling_by_n(workload: w.Workload, sizes: list[int]) -> Iterator[Race]:
    tasks = [w.Task(f"NStep({n})", n) for n in sizes]
    field = {task.name: compiled.compiling(device.ours(workload, task)) for task in tasks}
    yield Race(workload.name, "n-step", "compile, by n", field, rounds=3)


def sized(small: bool, races: Callable[..., Any], workload: w.Workload, *more: Any) -> Job:
    return functools.partial(races, workload.shrunk() if small else workload, *more)


def speed_suites(small: bool = False) -> dict[str, list[Job]]:
    """With `small`, at sizes that only show that they run."""
    job = functools.partial(sized, small)

    def cycles(*tasks: w.Task) -> list[Job]:
        return [job(on_device, x, task, WORKS[task]) for x in both for task in tasks]

    def shares(workload: w.Workload, learner: Any, turns: int, *tasks: w.Task) -> list[Job]:
        """`turns` are those of a chunk on a CPU. An accelerator runs the whole stream."""
        turns = 1 if small else turns if jax.default_backend() == "cpu" else workload.period
        rounds = 3 if turns == 1 else 21
        return [job(whole_update, workload, task, learner, turns, rounds) for task in tasks]

    def sizes(*full: int) -> list[int]:
        return [128, 256] if small else list(full)

    both, one_step = (w.VECTOR, w.ATARI), (w.ONE_STEP, w.PRIORITIZED_ONE_STEP)
    published, parts = (w.PUBLISHED, w.PUBLISHED_WIDE), ["cycle", "add", "sample"]
    return {
        "uniform": cycles(w.ONE_STEP, w.THREE_STEP, w.SEQUENCES, w.PLAIN),
        "prioritized": cycles(w.PRIORITIZED),
        "td3": shares(w.TD3, learners.td3, 5, *one_step),
        "dqn": shares(w.DQN, learners.dqn, 2, *one_step),
        "fasttd3": shares(w.FAST_TD3, learners.fast_td3, 1, w.ONE_STEP),
        "pixels": [functools.partial(pixels, *((2, 2**9) if small else (32, 2**13)))],
        "round": [job(round_of_dqn, dqn_round.WORKLOAD, 2 if small else dqn_round.UPDATES)],
        "collect": [functools.partial(collecting, steps) for steps in (128, 1)],
        "large": [
            *(job(on_device, w.WIDE, task, ["cycle"]) for task in (w.ONE_STEP, w.THREE_STEP)),
            *(job(on_device, x, w.ONE_STEP, parts) for x in published),
        ],
        "bandwidth": [job(bandwidth, w.LARGE_BATCH)],
        "growth": [
            job(growth, w.VECTOR, "capacity", sizes(10**4, 10**5, 10**6, 10**7)),
            job(growth, w.VECTOR, "envs", sizes(1, 16, 256, 4096)),
            job(many_envs, w.VECTOR, sizes(1024, 65_536)),
        ],
        "host-peers": [
            job(beside_host_peer, x, task, name)
            for x in both
            for task in (w.ONE_STEP, w.THREE_STEP, w.PRIORITIZED)
            for name in host_peers.PEERS
        ],
        "compile": [
            *(job(compiling, x) for x in both),
            job(compiling_by_n, w.VECTOR, sizes(3, 120, 1000)),
        ],
    }
