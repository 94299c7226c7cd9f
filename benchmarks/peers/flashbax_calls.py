"""flashbax behind the same interface as our buffer."""

import warnings
from typing import Any

import jax

from benchmarks.speed.buffers import Calls, plain_records
from benchmarks.workloads import ALPHA, BETA, GAMMA, Task, Workload, stream


def flashbax_calls(workload: Workload, task: Task, platform: str | None = None) -> Calls:
    """Uses the trajectory buffer, which the flat and item buffers wrap. It has no `next_obs`."""
    import flashbax as fbx

    steps = plain_records(stream(workload))
    settings = {
        "add_batch_size": workload.envs,
        "max_length_time_axis": workload.steps_per_env,
        "sample_batch_size": task.batch(workload),
        "sample_sequence_length": task.length or (1 if task.plain else task.n + 1),
        "period": 1,
    }
    settings["min_length_time_axis"] = settings["sample_sequence_length"]
    with warnings.catch_warnings(action="ignore"):
        if task.prioritized:
            buffer = fbx.make_prioritised_trajectory_buffer(
                **settings, priority_exponent=ALPHA, device=platform or jax.default_backend()
            )
        else:
            buffer = fbx.make_trajectory_buffer(**settings)

    def sample(state: Any, key: jax.Array) -> dict[str, Any]:
        batch = buffer.sample(state, key)
        window = batch.experience
        if task.length:
            return window
        if task.plain:
            return jax.tree.map(lambda x: x[:, 0], window)
        reward, discount = 0.0, 1.0
        for k in range(task.n):
            reward += discount * window["reward"][:, k]
            discount *= GAMMA * (1 - window["done"][:, k])
        used = {"obs": window["obs"][:, 0], "action": window["action"][:, 0]}
        used |= {"reward": reward, "discount": discount, "next_obs": window["obs"][:, -1]}
        if task.prioritized:
            weight = batch.probabilities**-BETA
            used |= {"index": batch.indices, "weight": weight / weight.max()}
        return used

    return Calls(
        jax.device_put(steps),
        jax.jit(lambda: buffer.init(jax.tree.map(lambda x: x[0, 0], steps))),
        lambda state, step: buffer.add(state, jax.tree.map(lambda x: x[:, None], step)),
        lambda state, block: buffer.add(state, jax.tree.map(lambda x: x.swapaxes(0, 1), block)),
        sample,
        buffer.set_priorities if task.prioritized else None,
    )
