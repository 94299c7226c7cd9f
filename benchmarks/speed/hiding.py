"""What hiding steps and `newest` cost in the vector cycle, and at 10 times its capacity."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax

import jaxreplay as rp
from benchmarks.measuring import Benchmark, Case
from benchmarks.speed import buffers
from benchmarks.speed.loops import Loops
from benchmarks.workloads import THREE_STEP, VECTOR, Workload

MASKABLE, PRIORITIZED = rp.Uniform(maskable=True), rp.Prioritized()
CYCLES = {
    "Prioritized": (PRIORITIZED, "update_priorities", None),
    "Prioritized, with no update": (PRIORITIZED, None, None),
    "Prioritized, hiding": (PRIORITIZED, "set_drawable", None),
    "Uniform()": (rp.Uniform(), None, None),
    "Uniform(), newest": (rp.Uniform(), None, 1000),
    "Uniform(maskable=True)": (MASKABLE, None, None),
    "Uniform(maskable=True), hiding": (MASKABLE, "set_drawable", None),
    "Uniform(maskable=True), newest": (MASKABLE, None, 1000),
}
"""The sampler, the call that is given each batch's index, and `newest`."""


def cycles(workload: Workload, sampler: Any, call: str | None, newest: int | None) -> Case:
    plain = buffers.ours(workload, THREE_STEP)
    buffer = dataclasses.replace(plain.buffer, sampler=sampler)

    def sample(state: rp.State, key: jax.Array) -> dict[str, Any]:
        batch = buffer.sample(state, key, workload.batch, newest=newest)
        return vars(batch.data) | {"index": batch.index, "weight": batch.weight}

    def hide_a_third(state: rp.State, index: rp.Index, error: jax.Array) -> rp.State:
        return buffer.set_drawable(state, index, error < 1.1)

    update = {"update_priorities": buffer.update_priorities, "set_drawable": hide_a_third}.get(call)
    init = functools.partial(buffer.init, *plain.init.args)
    replay = buffers.Calls(plain.steps, init, buffer.add, buffer.extend, sample, update, buffer)
    return Loops(replay, workload).scanned("cycle")


def suite(small: bool) -> Iterator[Benchmark]:
    workload, settings = VECTOR.sized(small), list(CYCLES.items())[-2 if small else 0 :]
    cases = {name: cycles(workload, *setting) for name, setting in settings}
    yield Benchmark(workload.name, THREE_STEP.name, "cycle, by sampler", cases)
    large = dataclasses.replace(workload, capacity=10 * workload.capacity)
    for name, setting in settings:
        pair = {"as it is": cases[name], "10 times the capacity": cycles(large, *setting)}
        yield Benchmark(workload.name, name, "cycle, by capacity", pair)
        pair.clear()  # Frees the large buffer before the next is made.
