"""What a compiled cycle is made of, and how long it takes to build."""

import functools
import re
from typing import Any

import jax

from benchmarks.device import Replay
from benchmarks.loops import cycle
from benchmarks.timing import Contender

_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "call", "while"}


def compile_cycle(replay: Replay) -> Any:
    step = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), replay.steps)
    jitted = jax.jit(functools.partial(cycle, replay), donate_argnums=0)
    return jitted.lower(jax.eval_shape(replay.init), step, jax.random.key(0)).compile()


def compiling(replay: Replay) -> Contender:
    """Traces, lowers and compiles the cycle from cold caches."""

    def contender() -> int:
        jax.clear_caches()
        compile_cycle(replay)
        return 1

    return contender


def census(replay: Replay, capacity: int) -> dict[str, float]:
    """The cycle's kernels outside loops, its loops and conditionals, and the bytes per step."""
    text = compile_cycle(replay).as_text()
    operations = re.findall(r"= (?:\(.*?\)|\S+) ([\w-]+)\(", text[text.index("\nENTRY") :])
    state = jax.tree.leaves(jax.eval_shape(replay.init))
    return {
        "kernels": sum(operation not in _FREE for operation in operations),
        "loops": len(re.findall(r" (?:while|conditional)\(", text)),
        "bytes per step": round(sum(x.size * x.dtype.itemsize for x in state) / capacity, 1),
    }
