"""The cycle of an add, a sample and a priority update: beside flashbax, and as the buffer grows."""

import dataclasses
import importlib.util
from collections.abc import Iterator
from functools import partial

import jax
from jax.sharding import NamedSharding, PartitionSpec

from benchmarks import workloads as w
from benchmarks.measuring import Benchmark, Case, Figures, Job
from benchmarks.peers.flashbax_calls import flashbax_calls
from benchmarks.speed import buffers
from benchmarks.speed.loops import Loops, cycle

LIBRARIES = {"jaxreplay": buffers.ours}
if importlib.util.find_spec("flashbax"):
    LIBRARIES["flashbax"] = flashbax_calls
BOTH = w.VECTOR, w.ATARI


def _case(loops: Loops, work: str) -> Case:
    return loops.eager() if work == "eager" else loops.scanned(work)


def _compare(workload: w.Workload, task: w.Task, works: str) -> Iterator[Benchmark]:
    loops = {name: Loops(make(workload, task), workload) for name, make in LIBRARIES.items()}
    for work in works.split():
        cases = {name: _case(x, work) for name, x in loops.items()}
        if work == "sample" and task == w.ONE_STEP:
            cases["bare gather"] = buffers.bare_gather(workload)
        yield Benchmark(workload.name, task.name, work, cases)


def _jobs(small: bool, workloads: tuple[w.Workload, ...], works: dict[w.Task, str]) -> list[Job]:
    sized = [x.sized(small) for x in workloads[: 1 if small else None]]
    return [partial(_compare, x, *pair) for x in sized for pair in works.items()]


def uniform(small: bool) -> list[Job]:
    works = {w.ONE_STEP: "cycle add sample", w.THREE_STEP: "cycle eager"}
    return _jobs(small, BOTH, works | {w.SEQUENCES: "cycle", w.PLAIN: "cycle"})


def prioritized(small: bool) -> list[Job]:
    return _jobs(small, BOTH, {w.PRIORITIZED: "cycle eager"})


def large(small: bool) -> list[Job]:
    return _jobs(small, (w.WIDE,), {w.ONE_STEP: "cycle", w.THREE_STEP: "cycle"})


def single_calls(small: bool) -> list[Job]:
    works = {w.ONE_STEP: "extend eager", w.THREE_STEP: "sample", w.PRIORITIZED: "add sample update"}
    return _jobs(small, BOTH, works)


def published(small: bool) -> list[Job]:
    """The setting for which flashbax publishes its own figures."""
    return _jobs(small, (w.PUBLISHED, w.PUBLISHED_WIDE), {w.ONE_STEP: "cycle add sample"})


def bandwidth(small: bool) -> Iterator[Benchmark]:
    """A large batch of pixels, beside a plain copy of as many bytes."""
    workload = w.LARGE_BATCH.sized(small)
    ours = Loops(buffers.ours(workload, w.THREE_STEP), workload).scanned("sample")
    cases = {"jaxreplay": ours, "bare copy": buffers.bare_copy(workload)}
    yield Benchmark(workload.name, w.THREE_STEP.name, "sample", cases)


def growth(small: bool) -> list[Job]:
    """All sizes of one sweep take turns in the same benchmark, so that they can be compared."""
    base = w.VECTOR.sized(small)

    def sweep(setting: str, sizes: list[int]) -> Iterator[Benchmark]:
        cases = {}
        for size in [128, 256] if small else sizes:
            workload = dataclasses.replace(base, period=100, **{setting: size})
            loops = Loops(buffers.ours(workload, w.ONE_STEP), workload)
            cases |= {f"{work} {size}": loops.scanned(work) for work in ("add", "sample")}
            if setting == "capacity":
                cases[f"bare gather {size}"] = buffers.bare_gather(workload)
        yield Benchmark(base.name, setting, "growth", cases)

    def many_envs() -> Iterator[Benchmark]:
        cases = {}
        for envs in (2, 4) if small else (1024, 65_536):
            workload = dataclasses.replace(base, envs=envs, period=20)
            loops = Loops(buffers.ours(workload, w.PRIORITIZED), workload)
            cases[str(envs)] = loops.scanned("learn")
        yield Benchmark(base.name, w.PRIORITIZED.name, "sample and update, by envs", cases)

    by_capacity = partial(sweep, "capacity", [10**4, 10**5, 10**6, 10**7])
    return [by_capacity, partial(sweep, "envs", [1, 16, 256, 4096]), many_envs]


def _compiling(calls: buffers.Calls) -> Case:
    """Traces, lowers and compiles the cycle from cold caches."""
    step = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), calls.steps)

    def case() -> int:
        jax.clear_caches()
        jitted = jax.jit(partial(cycle, calls), donate_argnums=0)
        jitted.lower(jax.eval_shape(calls.init), step, jax.random.key(0)).compile()
        return 1

    return case


def compile_time(small: bool) -> Iterator[Benchmark]:
    benchmark = partial(Benchmark, rounds=(3, 3), warm_up=False)
    for workload in (x.sized(small) for x in BOTH[: 1 if small else None]):
        cases = {k: _compiling(make(workload, w.PRIORITIZED)) for k, make in LIBRARIES.items()}
        yield benchmark(workload.name, w.PRIORITIZED.name, "compile", cases)
    tasks = [w.Task(f"NStep({n})", n) for n in ((3, 9) if small else (3, 120, 1000))]
    cases = {task.name: _compiling(buffers.ours(w.VECTOR.sized(small), task)) for task in tasks}
    yield benchmark(w.VECTOR.name, "n-step", "compile, by n", cases)


def devices(small: bool) -> Iterator[Benchmark]:
    """The prioritized cycle, sharded. CPU devices share the cores, so they show only the cost."""
    jax.config.update("jax_num_cpu_devices", 8)
    workload, cases, sizes = w.VECTOR.sized(small), {}, {}
    for count in (n for n in (1, 2, 4, 8) if n <= min(jax.device_count(), workload.envs)):
        mesh = jax.sharding.Mesh(jax.devices()[:count], ("envs",))
        calls = buffers.ours(workload, w.PRIORITIZED, mesh)
        steps = jax.device_put(calls.steps, NamedSharding(mesh, PartitionSpec(None, "envs")))
        loops = Loops(calls._replace(steps=steps), workload)
        cases[str(count)] = loops.scanned("cycle")
        size = sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(loops.state))
        sizes[str(count)] = {"bytes": size}
    yield Benchmark(workload.name, w.PRIORITIZED.name, "cycle, by devices", cases)
    yield Figures(workload.name, w.PRIORITIZED.name, "size on each device", sizes)


def main_paths(small: bool) -> Iterator[tuple[str, Case]]:
    tasks = {w.THREE_STEP: "cycle eager", w.PRIORITIZED: "cycle eager", w.SEQUENCES: "cycle"}
    for workload in (x.sized(small) for x in BOTH):
        for task, works in list(tasks.items())[: 1 if small else None]:
            loops = Loops(buffers.ours(workload, task), workload)
            for work in works.split():
                where = "called from Python" if work == "eager" else "in scan"
                yield f"Cycle {where}: {workload.name}, {task.name}", _case(loops, work)
