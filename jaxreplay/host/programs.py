"""Compiled policies that outlive a call of `evaluate`.

They are found by their lowered text and never by the function, which may read values that have
changed since. So the policy is traced each time, and only the compilation is saved.
"""

import hashlib
import re
import threading
from collections.abc import Callable, Hashable
from typing import Any

import jax

from jaxreplay.backend.versions import current_mesh

_MOST_PROGRAMS = 16

_PROGRAMS: dict[Hashable, Any] = {}
_LOCK = threading.Lock()


def compiled_for(function: Callable[..., Any], *args: Any) -> Callable[..., Any]:
    """A jitted `function`, for arguments with the types and devices of `args` and no others."""
    # Without its unused arguments, the text would not say which of them it reads.
    traced = jax.jit(function, keep_unused=True).trace(*args)
    lowered = traced.lower()
    text, (leaves, treedef) = lowered.as_text(), jax.tree.flatten(args)
    # The text holds neither a Python callback, nor a large constant that JAX passes beside `args`.
    if _num_inputs(text) != len(leaves) or traced.jaxpr.effects or "callback" in str(traced.jaxpr):
        return function
    key = (
        hashlib.sha256(text.encode()).digest(),
        treedef,
        tuple((jax.typeof(leaf), _place(leaf)) for leaf in leaves),
        jax.config.jax_default_device,  # type: ignore[attr-defined]
        current_mesh(),
    )
    with _LOCK:
        program = _PROGRAMS[key] = _PROGRAMS.pop(key, None) or lowered.compile()
        if len(_PROGRAMS) > _MOST_PROGRAMS:
            del _PROGRAMS[next(iter(_PROGRAMS))]
    return program


def _num_inputs(text: str) -> int | None:
    signature = re.search(r"func\.func public @main\(.*", text)
    return None if signature is None else len(re.findall(r"%arg\d+:", signature[0]))


def _place(leaf: Any) -> Hashable:
    return (leaf.sharding, leaf.committed) if isinstance(leaf, jax.Array) else None
