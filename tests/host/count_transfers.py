"""Prints, as JSON, what a collector of large observations sends to an accelerator.

A NumPy array reaches a device through `jax.device_put` or as an argument of a jitted function. Both
are wrapped before jaxreplay is imported, so this needs a process of its own.
"""

import collections
import itertools
import json

import chex  # noqa: F401
import flax.struct  # noqa: F401
import jax
import numpy as np

counts = collections.Counter()
output_shapes = set()


class Counted:
    """Counts the NumPy bytes that go into a function, and records the shapes that come out."""

    def __init__(self, function):
        self._function = function

    def __getattr__(self, name):
        return getattr(self._function, name)

    def __call__(self, *args, **options):
        leaves = jax.tree.leaves((args, options))
        counts["bytes"] += sum(x.nbytes for x in leaves if isinstance(x, np.ndarray))
        result = self._function(*args, **options)
        output_shapes.update(x.shape for x in jax.tree.leaves(result))
        return result


def main():
    jit = jax.jit
    jax.jit = lambda *args, **options: Counted(jit(*args, **options))
    jax.device_put = Counted(jax.device_put)

    import jaxreplay as rp
    from jaxreplay.host import blocks
    from tests.host.test_sender import KINDS, LENGTHS, NUM_STEPS, SHAPE, glance, screens

    blocks.reads_host_memory = lambda: False  # As on an accelerator.

    @jax.jit
    def policy(params, obs, key):
        jax.debug.callback(lambda: counts.update(["policy_runs"]))
        return glance(params, obs, key)

    results = {}
    for (kind, named), fill, steps_per_call in itertools.product(KINDS, [False, True], [1, 24]):
        device = jax.devices()[0] if named else None
        collector = rp.Collector(screens(kind), policy, seed=0, device=device)
        buffer = rp.Buffer(64, len(LENGTHS))
        state = buffer.init(collector.example(None))
        collector.collect(None, 1)
        jax.effects_barrier()
        counts.clear()
        output_shapes.clear()
        for _ in range(NUM_STEPS // steps_per_call):
            if fill:
                state = collector.fill(buffer, state, None, steps_per_call)
            else:
                collector.collect(None, steps_per_call)
        jax.effects_barrier()
        stacked = any(shape[1:] == (len(LENGTHS), *SHAPE) for shape in output_shapes)
        results[str((kind, named, fill, steps_per_call))] = {**counts, "stacked": stacked}
    print("\n" + json.dumps(results))


if __name__ == "__main__":
    main()
