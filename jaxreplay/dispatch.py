"""Runs an engine's pure methods under `jit`, donating the state when that is wanted."""

from typing import Any

import jax

from jaxreplay import checks


def _apply(engine: Any, name: str, static: tuple[Any, ...], state: Any, args: Any) -> Any:
    return getattr(engine, name)(state, *args, **dict(static))


_keeping = jax.jit(_apply, static_argnums=(0, 1, 2))
_donating = jax.jit(_apply, static_argnums=(0, 1, 2), donate_argnums=3)


def run(engine: Any, name: str, state: Any, *args: Any, donate: bool = False, **static: Any) -> Any:
    """`engine.name(state, *args, **static)`. Equal engines share one compilation."""
    # Under the caller's transformation, only their own donation counts.
    jitted = _donating if donate and checks.is_eager() else _keeping
    return jitted(engine, name, tuple(static.items()), state, args)
