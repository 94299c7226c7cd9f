"""The time of each kernel in a cycle, from JAX's profiler."""

import collections
import functools
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

import jaxreplay as rp
from benchmarks import workloads as w
from benchmarks.measuring import Figures, Job
from benchmarks.speed import buffers
from benchmarks.speed.loops import cycle

CYCLES = 20
PROFILED = [
    (w.VECTOR, w.THREE_STEP, None),
    (w.VECTOR, w.PRIORITIZED, None),
    (w.ATARI, w.THREE_STEP, None),
    (w.ATARI, w.THREE_STEP, rp.ChangedTiles(8)),
    (w.FAST_TD3, w.PRIORITIZED_ONE_STEP, None),
]


def suite(small: bool) -> list[Job]:
    profiled = PROFILED[: 1 if small else None]
    return [functools.partial(kernel_times, x.sized(small), *rest) for x, *rest in profiled]


def kernel_times(workload: w.Workload, task: w.Task, compression: Any) -> Iterator[Figures]:
    """Each kernel's result, and its launches and microseconds in one donated cycle."""
    replay = buffers.ours(workload, task, compression=compression)
    state, keys = (
        buffers.filled(replay, workload),
        list(jax.random.split(jax.random.key(0), CYCLES)),
    )
    steps = [jax.tree.map(lambda x, t=t: x[t], replay.steps) for t in range(CYCLES)]
    jitted = jax.jit(functools.partial(cycle, replay), donate_argnums=0)
    program = jitted.lower(state, steps[0], keys[0]).compile()
    state, _ = jax.block_until_ready(program(state, steps[-1], keys[0]))
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    times = collections.defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for step, key in zip(steps, keys, strict=True):
                state, _ = jax.block_until_ready(program(state, step, key))
        (path,) = Path(folder).rglob("*.xplane.pb")
        for event in _kernel_events(jax.profiler.ProfileData.from_file(str(path))):
            times[_symbol(event.name)].append(event.duration_ns / 1000)
    if not times:
        raise RuntimeError("The profiler saw no kernel. On a GPU it needs CUDA's library CUPTI.")
    made = re.findall(r"%([\w.-]+) = (.*?) [a-z-]+\(", program.as_text())
    results = {_symbol(name): ", ".join(re.findall(r"\w+\[.*?]", x)) for name, x in made}
    kernels = {
        name: {
            "result": results.get(name, ""),
            "launches": len(us) / CYCLES,
            "us": round(sum(us) / CYCLES, 2),
        }
        for name, us in times.items()
    }
    yield Figures(workload.name + ", compressed" * bool(compression), task.name, "kernels", kernels)


def _kernel_events(profile: Any) -> Iterator[Any]:
    """A GPU has them on its streams and a TPU on one line. A CPU has them among its threads'."""
    for plane in profile.planes:
        for line in plane.lines:
            if jax.default_backend() == "cpu":
                yield from (x for x in line.events if "hlo_op" in dict(x.stats))
            elif plane.name.startswith("/device:") and line.name.startswith(("Stream", "XLA Ops")):
                yield from line.events


def _symbol(name: str) -> str:
    """An instruction's name as a GPU's kernel has it."""
    return re.sub(r"\W", "_", name)
