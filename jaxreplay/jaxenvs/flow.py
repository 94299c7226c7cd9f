"""What the `step` of a Brax or Playground env does with `info`, whatever the values in it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.tree_util import DictKey, SequenceKey


class InfoFlow(NamedTuple):
    """What a trace of `step` shows.

    Attributes:
        read: The names of the wrappers' counts that go into a computation.
        unwritten: The paths of the leaves of `(info, metrics)` that are passed on untouched.
    """

    read: set[str]
    unwritten: set[Any]


def info_flow(step: Callable[[Any], Any], state: Any, counts: dict[str, Array]) -> InfoFlow:
    """Traces `step` on a state like this one, with `counts` in its `info`."""

    def traced(entries: Any, state: Any) -> Any:
        state = step(state.replace(info=entries[0], metrics=entries[1]))
        return (state.info, state.metrics), state.replace(info=None, metrics=None)

    def shape(leaf: Any) -> jax.ShapeDtypeStruct:
        kind = jax.typeof(leaf)
        return jax.ShapeDtypeStruct(kind.shape, kind.dtype, weak_type=kind.weak_type)

    given = (state.info | counts, state.metrics), state.replace(info=None, metrics=None)
    program, result = jax.make_jaxpr(traced, return_shape=True)(*jax.tree.map(shape, given))
    before, after = ([path for path, _ in jax.tree.leaves_with_path(x)] for x in (given, result))
    used: set[Any] = set()
    moves = list(zip(_origins(program.jaxpr, before, used), after, strict=True))
    used.update(origin for origin, path in moves if origin != path)
    places = {name: (SequenceKey(0), SequenceKey(0), DictKey(name)) for name in counts}
    return InfoFlow(
        {name for name, path in places.items() if path in used},
        {path[1:] for origin, path in moves if origin == path and path[0] == SequenceKey(0)},
    )


def _origins(program: Any, names: list[Any], used: set[Any]) -> list[Any]:
    """For each result, the name of the argument that it is, or `None` if it is computed.

    The names of the arguments that a computation takes are added to `used`.
    """
    known = dict(zip(map(id, program.invars), names, strict=True))
    for equation in program.eqns:
        operands = [known.get(id(variable)) for variable in equation.invars]
        if equation.primitive.name in ("jit", "pjit"):  # The second is its name in jax 0.6.
            inner = _origins(equation.params["jaxpr"].jaxpr, operands, used)
            known.update(zip(map(id, equation.outvars), inner, strict=True))
        else:
            used.update(operands)
    return [known.get(id(variable)) for variable in program.outvars]
