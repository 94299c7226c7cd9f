"""Our buffer behind the interface that flashbax also gets, and the limits that it is held to."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxreplay as rp
from benchmarks.workloads import ALPHA, BETA, GAMMA, Task, Workload, stream
from jaxreplay.backend.tracing import strongly_typed


class Calls(NamedTuple):
    """Pure functions. `sample` returns a dict of all that a learner would use."""

    steps: Any
    """What `add` takes, as `[period, ...]` on the device."""
    init: Callable[[], Any]
    add: Callable[..., Any]
    extend: Callable[..., Any]
    sample: Callable[..., dict[str, Any]]
    update: Callable[..., Any] | None
    buffer: Any = None


def td_error(batch: dict[str, Any]) -> jax.Array:
    # Using the weight orders the update after its read. Otherwise XLA copies flashbax's whole tree.
    return jnp.abs(batch["reward"]) + 0.1 + 1e-6 * batch["weight"]


def plain_records(steps: rp.Transition) -> dict[str, Any]:
    done = steps.terminated | steps.truncated
    return {"obs": steps.obs, "action": steps.action, "reward": steps.reward, "done": done}


def ours(workload: Workload, task: Task, mesh: Any = None, compression: Any = None) -> Calls:
    steps: Any = stream(workload)
    view: Any = rp.Sequences(task.length) if task.length else rp.NStep(task.n, GAMMA)
    stack = rp.FrameStack(workload.depth) if workload.depth else None
    if task.plain:
        steps, view, stack = plain_records(steps), rp.Items(), None
    sampler: Any = rp.Prioritized(ALPHA, BETA) if task.prioritized else rp.Uniform()
    storing = {"frame_stack": stack, "compression": compression}
    buffer = rp.Buffer(workload.capacity, workload.envs, view=view, sampler=sampler, **storing)
    buffer = buffer if mesh is None else buffer.shard(mesh, "envs")
    example = jax.tree.map(lambda x: x[0, 0], steps)

    def sample(state: rp.State, key: jax.Array) -> dict[str, Any]:
        batch = buffer.sample(state, key, task.batch(workload))
        if task.plain:
            return batch.data
        names = ["obs", "action", "reward"]
        names += ["terminated", "truncated", "first"] if task.length else ["discount", "next_obs"]
        used = {name: getattr(batch.data, name) for name in names}
        return used | ({"index": batch.index, "weight": batch.weight} if task.prioritized else {})

    update = functools.partial(buffer.update_priorities, local=True) if task.prioritized else None
    init = functools.partial(buffer.init, example)
    return Calls(jax.device_put(steps), init, buffer.add, buffer.extend, sample, update, buffer)


def filled(replay: Calls, workload: Workload) -> Any:
    """A state that has wrapped around."""
    extend, state = jax.jit(replay.extend, donate_argnums=0), replay.init()
    for _ in range(workload.steps_per_env // workload.period + 1):
        state = jax.block_until_ready(extend(state, replay.steps))
    # flashbax starts with a weakly typed number, which would compile a loop a second time.
    return strongly_typed(state)


def bare_gather(workload: Workload) -> Callable[[], int]:
    """The limit of 1-step sampling: the same bytes from plain arrays, at ready-made indices."""
    steps, rng, calls = stream(workload), np.random.default_rng(0), workload.period
    depth, size = workload.depth or 1, workload.capacity
    frame = workload.obs[1:] if workload.depth else workload.obs
    frames = jnp.ones((size + depth, *frame), steps.obs.dtype)
    action = jnp.ones((size, *steps.action.shape[2:]), steps.action.dtype)
    arrays = frames, action, jnp.ones(size), jnp.ones(size)
    indices = [rng.integers(0, size, (calls, workload.batch), np.int32) for _ in range(8)]
    indices = jax.device_put(indices)

    def gather(arrays: Any, index: jax.Array) -> list[jax.Array]:
        stack = index[:, None] + np.arange(depth, dtype=np.int32)
        pairs = [(arrays[0], stack), (arrays[0], stack + 1), *((x, index) for x in arrays[1:])]
        return [
            x.at[i].get(mode="promise_in_bounds", wrap_negative_indices=False) for x, i in pairs
        ]

    @jax.jit
    def run(arrays: Any, indices: jax.Array) -> Any:
        empty = jax.tree.map(jnp.zeros_like, gather(arrays, indices[0]))
        return jax.lax.scan(lambda _, index: (gather(arrays, index), None), empty, indices)[0]

    def case() -> int:
        indices.append(indices.pop(0))
        jax.block_until_ready(run(arrays, indices[0]))
        return calls

    return case


def bare_copy(workload: Workload) -> Callable[[], int]:
    """The limit for large batches: `obs` and `next_obs` copied in one piece, from cold memory."""
    batches = jnp.ones((16, 2, workload.batch, *workload.obs), jnp.uint8)

    @jax.jit
    def run(batches: jax.Array) -> jax.Array:
        return jax.lax.scan(lambda _, batch: (batch, None), batches[0], batches)[0]

    def case() -> int:
        jax.block_until_ready(run(batches))
        return len(batches) + 1

    return case
