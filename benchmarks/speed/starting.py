"""The time from `import` to a first prioritized batch and its update, in a new process."""

import functools
import importlib.util
import subprocess
import sys
from collections.abc import Iterator

from benchmarks.measuring import Benchmark

_TIMED = """
import time
start = time.perf_counter()
import jax, numpy as np
obs, action = np.ones((8, 17), np.float32), np.ones((8, 6), np.float32)
reward, no = np.ones(8, np.float32), np.zeros(8, bool)
{}
jax.block_until_ready(state)
print(time.perf_counter() - start)
"""
PROGRAMS = {
    "jaxreplay": """
import jaxreplay as rp
step = rp.Transition(obs, action, reward, no, no, obs)
buffer = rp.Buffer(100_000, 8, sampler=rp.Prioritized())
state = buffer.init(jax.tree.map(lambda x: x[0], step))
for _ in range(40):
    state = buffer.add(state, step)
batch = buffer.sample(state, jax.random.key(0), 256)
state = buffer.update_priorities(state, batch.index, batch.data.reward)
""",
    "flashbax": """
import flashbax as fbx
step = {"obs": obs, "action": action, "reward": reward, "done": no}
buffer = fbx.make_prioritised_flat_buffer(100_000, 256, 256, add_batch_size=8)
state = jax.jit(buffer.init)(jax.tree.map(lambda x: x[0], step))
add = jax.jit(buffer.add, donate_argnums=0)
for _ in range(40):
    state = add(state, step)
batch = jax.jit(buffer.sample)(state, jax.random.key(0))
update = jax.jit(buffer.set_priorities, donate_argnums=0)
state = update(state, batch.indices, batch.experience.first["reward"])
""",
}


def _run(program: str) -> dict[str, float]:
    command = [sys.executable, "-W", "ignore", "-c", _TIMED.format(program)]
    return {"us": 1e6 * float(subprocess.check_output(command))}


def suite(small: bool) -> Iterator[Benchmark]:
    programs = {name: x for name, x in PROGRAMS.items() if importlib.util.find_spec(name)}
    cases = {name: functools.partial(_run, x) for name, x in programs.items()}
    yield Benchmark("vector", "prioritized 1-step", "first batch", cases, (5, 5))
