"""The prioritized 3-step cycle of the vector workload, sharded over 1, 2, 4 and 8 devices.

Without accelerators these are CPU devices, which share the cores: the times then show the cost
of sharding, and not its gain.
"""

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from benchmarks import device
from benchmarks.loops import Loops
from benchmarks.timing import race
from benchmarks.workloads import PRIORITIZED, VECTOR


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 8)
    loops = {}
    for count in (n for n in (1, 2, 4, 8) if n <= jax.device_count()):
        mesh = jax.make_mesh((count,), ("envs",), (AxisType.Auto,), devices=jax.devices()[:count])
        replay = device.ours(VECTOR, PRIORITIZED, mesh)
        steps = jax.device_put(replay.steps, NamedSharding(mesh, PartitionSpec(None, "envs")))
        loops[count] = Loops(replay._replace(steps=steps), VECTOR)
    results = race({str(count): x.scanned("cycle") for count, x in loops.items()})
    print("| Devices | Bytes per device | µs per cycle (quartiles) |\n| --- | --- | --- |")
    for count, own in loops.items():
        size = sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(own.state))
        x = results[str(count)]
        print(f"| {count} | {size:,} | {x['us']:.0f} ({x['us_q1']:.0f} to {x['us_q3']:.0f}) |")


if __name__ == "__main__":
    main()
