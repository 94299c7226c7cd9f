"""How long a cycle takes to build."""

import functools

import jax

from benchmarks.device import Replay
from benchmarks.loops import cycle
from benchmarks.timing import Contender


def compiling(replay: Replay) -> Contender:
    """Traces, lowers and compiles the cycle from cold caches."""
    step = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), replay.steps)

    def contender() -> int:
        jax.clear_caches()
        jitted = jax.jit(functools.partial(cycle, replay), donate_argnums=0)
        jitted.lower(jax.eval_shape(replay.init), step, jax.random.key(0)).compile()
        return 1

    return contender
