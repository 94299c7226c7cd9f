"""What hiding and `newest` cost in the vector cycle, and at 10 times its capacity.

python -m benchmarks.drawing
"""

import dataclasses
import functools
from typing import Any

import jax

import jaxreplay as rp
from benchmarks import device
from benchmarks.loops import Loops
from benchmarks.timing import Contender, race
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


def contender(workload: Workload, sampler: Any, call: str | None, newest: int | None) -> Contender:
    plain = device.ours(workload, THREE_STEP)
    buffer = dataclasses.replace(plain.buffer, sampler=sampler)

    def sample(state: rp.State, key: jax.Array) -> dict[str, Any]:
        batch = buffer.sample(state, key, workload.batch, newest=newest)
        return vars(batch.data) | {"index": batch.index, "weight": batch.weight}

    def hide_a_third(state: rp.State, index: rp.Index, error: jax.Array) -> rp.State:
        return buffer.set_drawable(state, index, error < 1.1)

    update = {"update_priorities": buffer.update_priorities, "set_drawable": hide_a_third}.get(call)
    init = functools.partial(buffer.init, *plain.init.args)
    replay = device.Replay(plain.steps, init, buffer.add, buffer.extend, sample, update, buffer)
    return Loops(replay, workload).scanned("cycle")


def main() -> None:
    large = dataclasses.replace(VECTOR, capacity=10 * VECTOR.capacity)
    own = {name: contender(VECTOR, *cycle) for name, cycle in CYCLES.items()}
    print("| Cycle | µs | Time over `Prioritized` | At 10 times the capacity |\n|---|---|---|---|")
    for name, found in race(own).items():
        grown = race({"own": own[name], "large": contender(large, *CYCLES[name])})["large"]
        print(f"| {name} | {found['us']:.0f} | {found['ratio']:.2f} | {grown['ratio']:.2f} |")


if __name__ == "__main__":
    main()
