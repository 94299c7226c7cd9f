"""What the env adapters share: removing a library's wrappers, and resetting finished episodes."""

import dataclasses
import importlib
from collections.abc import Callable, Collection
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay.backend.bits import expand
from jaxreplay.backend.random import folded_in
from jaxreplay.backend.tracing import is_typed_key
from jaxreplay.records import PyTree
from jaxreplay.validation.settings import describe

JaxEnvArgs: TypeAlias = tuple[Any, ...]
"""The positional arguments of `JaxEnv`."""

_WRITE_YOUR_OWN = (
    "To keep what it does, write a JaxEnv(reset, step) around the adapted env's two functions."
)


def wrapper_layers(where: str, env: Any, kind: Any, maker: str) -> list[Any]:
    """Lists the wrappers of `env`, outermost first, then the bare env, which must be a `kind`."""
    found = [env]
    # Not `getattr`, which wrappers pass on to what they wrap.
    while inner := [x for x in map(_fields(found[-1]).get, ("env", "_env")) if hasattr(x, "step")]:
        found.append(inner[0])
    if not isinstance(found[-1], kind):
        fix = " Unpack it with *." if isinstance(env, tuple) else ""
        raise TypeError(f"{where}: env is {describe(env)}, but must come from {maker}.{fix}")
    return found


def unwrap(
    where: str,
    chain: list[Any],
    redundant: Collection[type],
    packages: Collection[str],
    trust: bool,
) -> list[Any]:
    """Removes the outer wrappers of the classes `redundant`, whose work `Rollout` does itself.

    It raises for such a wrapper further in, since the one around it may rely on it. Without
    `trust`, it also raises for a remaining wrapper whose `step` is not from `packages`.
    """
    while is_exactly(chain[0], redundant):
        chain = chain[1:]
    for layer in chain[:-1]:
        if is_exactly(layer, redundant):
            name, why = type(layer).__name__, f"{type(chain[0]).__name__} is around it"
        elif isinstance(layer, tuple(redundant)):
            name, why = type(layer).__name__, "it is not exactly the library's own"
        else:
            continue
        raise ValueError(
            f"{where}: {name} cannot be removed, because {why}. Rollout batches, ends and "
            f"resets envs itself, to keep each final observation. Build the env without {name}, "
            "and put any change of yours in a plain wrapper next to the bare env."
        )
    for layer in chain[:-1]:
        if not (trust or step_is_from(layer, *packages)):
            raise unknown_wrapper_error(
                where, layer, "If it never resets the env, pass trust_wrappers=True."
            )
    return chain


def is_exactly(layer: Any, kinds: Collection[type]) -> bool:
    """Returns whether `layer` is of one of these classes, with no subclass or patched method."""
    return type(layer) in kinds and not _fields(layer).keys() & {"reset", "step"}


def step_is_from(layer: Any, *packages: str) -> bool:
    """Returns whether one of these packages or modules defines the `step` of `layer`."""
    owner = next((kind for kind in type(layer).__mro__ if "step" in vars(kind)), type(layer))
    is_theirs = f"{owner.__module__}.".startswith(tuple(f"{name}." for name in packages))
    return is_theirs and "step" not in _fields(layer)


def with_later_limit(where: str, chain: list[Any], name: str) -> Any:
    """Copies the wrapped env, with its time limit, the attribute `name`, one step later.

    At the original limit, the copy ends an episode only if it truly terminates. An env with no such
    limit gives `None`.
    """
    if _fields(chain[-1]).get(name) is None:
        return None
    changes = {name: vars(chain[-1])[name] + 1}
    for layer, outer in zip(chain[::-1], [*chain[-2::-1], None], strict=True):
        if "step" in vars(layer):
            raise ValueError(
                f"{where}: the step of this {type(layer).__name__} was replaced, so its time limit "
                "would look like a termination. Pass the original env: Rollout jits it."
            )
        # Not `copy.copy`, on which a wrapper's `__getattr__` may recurse.
        copy = object.__new__(type(layer))
        vars(copy).update(vars(layer), **changes)
        changes = {key: copy for key, x in _fields(outer).items() if x is layer}
    return copy


def unknown_wrapper_error(where: str, wrapper: Any, or_else: str = _WRITE_YOUR_OWN) -> ValueError:
    """Returns the error for a wrapper that overrides `step`."""
    return ValueError(
        f"{where}: {type(wrapper).__name__} has a step of its own, which may lose an episode's "
        f"final observation or its time limit. Pass the env without it. {or_else}"
    )


def gymnasium_spaces() -> Any:
    """Imports Gymnasium's spaces, which `import jaxreplay` does not load."""
    return importlib.import_module("gymnasium.spaces")


def _fields(env: Any) -> dict[str, Any]:
    return getattr(env, "__dict__", {})


# Resetting the envs whose episodes have ended.


ENV_AXIS = "jaxreplay_envs"
"""The name of the axis over which a rollout maps `reset`. An adapter can ask for its index."""


@dataclasses.dataclass(frozen=True)
class ResetAndMerge:
    """A `reset_from` made of a plain `reset` and a cheap merge, so that it supports `reset_pool`.

    `keep(old, state, obs)` returns a reset's `(state, obs)`, with whatever must persist from the
    state `old`.
    """

    reset: Callable[[Array], tuple[PyTree, PyTree]]
    keep: Callable[[PyTree, PyTree, PyTree], tuple[PyTree, PyTree]]

    def __call__(self, state: PyTree, key: Array) -> tuple[PyTree, PyTree]:
        return self.keep(state, *self.reset(key))


def where_ended(ended: Array, fresh: PyTree, current: PyTree) -> PyTree:
    """Selects `fresh` for the envs of the mask `ended`, and `current` for the others."""

    def choose(new: Array, old: Array) -> Array:
        if old.shape[:1] != ended.shape:  # Scratch space that all envs share, as MuJoCo Warp has.
            return old
        return jnp.where(expand(ended, old), new, old)

    return jax.tree.map(choose, fresh, current)


def from_pool(pool: PyTree, size: int, cursor: Array, ended: Array) -> tuple[PyTree, Array]:
    """Assigns rows of `pool` to the envs that ended, in order from the row `cursor`.

    No row is used twice until all have been used. It also returns the next cursor.
    """
    taken = jnp.cumsum(ended, dtype=jnp.int32)
    rows = (cursor + taken - 1) % size
    starts = jax.tree.map(lambda x: x[rows] if x.ndim and len(x) else x, pool)
    return starts, (cursor + taken[-1]) % size


def with_own_keys(starts: PyTree, keys: Array, like: PyTree) -> PyTree:
    """Mixes each env's key into the keys in its start, so that two copies get different noise.

    The keys in `starts` are found by their dtype. They become raw where those of `like` are.
    """
    words = jax.random.key_data(keys)[:, 0]

    def renewed(leaf: Array, old: Array) -> Array:
        if not is_typed_key(leaf):
            return leaf
        data = jax.random.key_data(leaf)
        numbers = jnp.broadcast_to(expand(words, leaf), leaf.shape)
        own = folded_in(data, numbers, jax.random.key_impl(leaf))
        return own if is_typed_key(old) else jax.random.key_data(own)

    return jax.tree.map(renewed, starts, like)
