"""Compiles a call alone, in a scan, under vmap or sharded, and reads off what it became."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxreplay as rp
from jaxreplay.backend import hlo
from jaxreplay.backend.memory import total_bytes

MODES = ("alone", "scan", "vmap", "sharded")
AXIS = "envs"
_SEEDS, _TURNS = 3, 4


class Program(NamedTuple):
    """`call(state, *arguments)` returns the state and its results. The rest are shapes."""

    call: Callable[..., tuple[Any, Any]]
    state: Any
    arguments: tuple[Any, ...]
    own_loops: int = 0
    made: Any = None
    """The state that it makes with `init`, if it is given none."""


class Facts(NamedTuple):
    """Bytes are those of one device."""

    state: int
    scratch: int
    exchanged: int
    """The call's inputs and outputs, without the state."""
    loops: int
    """Loops and conditionals that the caller did not write."""
    launches: int
    copy: str | None
    """What `assert_in_place` objects to."""


def mesh_for(devices: list[Any], mode: str) -> Mesh:
    return Mesh(np.array(devices if mode == "sharded" else devices[:1]), AXIS)


def in_mode(program: Program, mode: str) -> Program:
    """A sharded program is one made from a sharded buffer, so it stays as it is."""
    call, state, arguments, own_loops, made = program
    if mode == "vmap":
        state, arguments, made = _stacked((state, arguments, made), _SEEDS)
        return Program(jax.vmap(call), state, arguments, own_loops, made)
    if mode == "scan":

        def scanned(state: Any, *arguments: Any) -> tuple[Any, Any]:
            return jax.lax.scan(lambda state, x: call(state, *x), state, arguments, _TURNS)

        return Program(scanned, state, _stacked(arguments, _TURNS), own_loops + 1)
    return program


def compile_program(program: Program, mesh: Mesh) -> Facts:
    """The state is donated, and split over the mesh."""
    split = PartitionSpec(AXIS) if mesh.size > 1 else PartitionSpec()
    state = _placed(program.state, NamedSharding(mesh, split))
    arguments = _placed(program.arguments, NamedSharding(mesh, PartitionSpec()))
    jitted = jax.jit(program.call, donate_argnums=0, keep_unused=True)
    lowered = jitted.lower(state, *arguments)
    compiled = lowered.compile()
    memory, computations = compiled.memory_analysis(), hlo.parse(compiled.as_text())
    operations = [x.operation for body in computations.values() for x in body]
    copy = None
    if isinstance(state, rp.State) or program.made is not None:
        try:
            rp.assert_in_place(jitted, state, *arguments)
        except AssertionError as error:
            copy = str(error).removeprefix("assert_in_place: ").partition(". ")[0]
    return Facts(
        state=memory.alias_size_in_bytes + total_bytes(program.made),
        scratch=max(memory.temp_size_in_bytes - total_bytes(program.made), 0),
        exchanged=total_bytes((arguments, lowered.out_info[1])) // mesh.size,
        loops=operations.count("while") + operations.count("conditional") - program.own_loops,
        launches=_launches(computations, list(computations)[-1]),
        copy=copy,
    )


def _launches(computations: dict[str, list[hlo.Instruction]], name: str) -> int:
    """Kernels and copies. Each turn of a loop is counted, or one if the number is not known."""
    total = 0
    for x in computations[name]:
        if body := x.computation("body"):
            turns = re.search(r'"known_trip_count":\{"n":"(\d+)"', x.attributes)
            total += int(turns[1] if turns else 1) * _launches(computations, body)
        elif x.operation == "call":
            total += _launches(computations, x.computation("to_apply"))
        else:
            total += x.operation not in hlo.NO_WORK and not x.operation.endswith("-done")
    return total


def _stacked(shapes: Any, length: int) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((length, *x.shape), x.dtype), shapes)


def _placed(shapes: Any, sharding: NamedSharding) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), shapes)
