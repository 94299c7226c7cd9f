"""`State`: the arrays of a buffer, queue or archive, and the settings that they were made with."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.ad_checkpoint import checkpoint_name

from jaxreplay.backend.memory import format_bytes, to_host, total_bytes
from jaxreplay.backend.ordering import materialize, ordered_after
from jaxreplay.backend.tracing import is_eager
from jaxreplay.records import Index, PyTree
from jaxreplay.samplers.base import Pool, Sampler, has_state
from jaxreplay.samplers.sum_tree import Masses
from jaxreplay.samplers.uniform import has_equal_masses
from jaxreplay.storage.starts import StartList, Starts, has_gaps, starts_in
from jaxreplay.storage.store import Cursor, Store
from jaxreplay.validation.schema import Schema
from jaxreplay.views.base import View


class Kind(enum.StrEnum):
    """What a state belongs to, as an error names it. No other kind takes that state."""

    BUFFER = "a Buffer"
    QUEUE = "a Queue"
    UNIFORM_ARCHIVE = "an Archive with keep='uniform'"
    BEST_ARCHIVE = "an Archive with keep='best'"


@dataclasses.dataclass(frozen=True, eq=False)
class StateSettings:
    """The settings that decide how each add changes a state. Equal ones can share a state.

    It keeps no view, and no sampler without state, so that a state pickles even if they do not.
    """

    starts: Starts
    """The rule that the list of starts or the sampler's state follows, if there is either."""
    sampler: Sampler | None
    skip_oldest: int
    kind: Kind
    view_name: str
    sampler_name: str

    @classmethod
    def of(
        cls, schema: Schema, view: View, sampler: Sampler, skip_oldest: int, kind: Kind
    ) -> StateSettings:
        names, rule = (repr(view), repr(sampler)), starts_in(schema, view.starts)
        if has_state(sampler):
            return cls(rule, sampler, skip_oldest, kind, *names)
        return cls(rule if has_gaps(rule) else Starts(), None, 0, kind, *names)

    def has_state_for(self, sampler: Sampler | None) -> bool:
        """Whether the sampler's state is the one that `sampler` needs. None needs none."""
        if self.sampler is None or sampler is None:
            return self.sampler is sampler
        return sampler.can_use_state_of(self.sampler)

    def mismatch_with(self, user: StateSettings) -> str | None:
        """Says why a buffer with the settings `user` cannot use this state, if it cannot."""
        if self.kind is not user.kind:
            return f"{self.kind}, not {user.kind}"
        if not self.has_state_for(user.sampler):
            return f"{self.sampler_name}, but the buffer's sampler is {user.sampler_name}"
        if self.starts != user.starts:
            return f"{self.view_name}, but the buffer's view is {user.view_name}"
        if self.skip_oldest != user.skip_oldest:
            return f"skip_oldest={self.skip_oldest}, but the buffer's is {user.skip_oldest}"
        return None

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, StateSettings)
            and not (self.mismatch_with(other) or other.mismatch_with(self))
        )

    def __hash__(self) -> int:
        return hash(self.starts)


class State(struct.PyTreeNode):
    """What `init` returns: an opaque pytree of arrays, each with the envs along its first axis.

    Pass it through `jit`, `scan`, `vmap` and `pmap`. Its fields may change between releases.

    Example:
        >>> state = rp.Buffer(100, num_envs=4).init(jnp.zeros(3))
        >>> isinstance(state, rp.State)
        True
    """

    store: Store
    starts: StartList | None
    sampler_state: PyTree
    settings: StateSettings = struct.field(pytree_node=False)
    ledger: PyTree = None
    """What an `Archive` knows of its records."""

    def __repr__(self) -> str:
        leaves = jax.tree.leaves(self)
        if not leaves or not all(hasattr(x, "dtype") and np.ndim(x) for x in leaves):
            return "State(...)"
        cursors = self.store.cursors
        parts = [describe_room(self, self.store.num_envs, self.store.layout.capacity)]
        if cursors.ndim > 2:
            parts.append(f"batched {cursors.shape[:-2]}")
        if isinstance(cursors, jax.Array) and is_eager():
            if cursors.is_deleted():
                parts.append("donated")
            elif cursors.is_fully_addressable:
                parts.append(f"{host_cursor(self).size.sum():,} held")
        return f"State({', '.join(parts)}, {format_bytes(total_bytes(self))})"


def describe_room(state: State, num_envs: int, capacity: int) -> str:
    """Words for the size of a state of this kind."""
    if state.ledger is not None:
        return f"{capacity:,} records"
    return f"{num_envs} env{'s' * (num_envs != 1)} of {capacity:,} steps"


def masses_of(state: State) -> Masses | None:
    """The sampler's state, if it is one that can hide steps."""
    return state.sampler_state if isinstance(state.sampler_state, Masses) else None


def pool_of(
    state: State, rule: Starts, skip_oldest: int, axis_name: Any, newest: jax.Array | None = None
) -> Pool:
    """The steps that a sampler may choose, under these limits."""
    made_for, masses = state.settings, masses_of(state)
    rule = starts_in(state.store.layout.schema, rule)
    same_steps = (rule, skip_oldest) == (made_for.starts, made_for.skip_oldest)
    ranked = masses is not None and has_equal_masses(made_for.sampler) and same_steps
    starts = state.starts if has_gaps(rule) else None
    limits = rule, starts, skip_oldest
    return Pool(state.store, *limits, state.sampler_state, axis_name, newest, masses, ranked)


def require_usable(where: str, state: State, batched: bool = False) -> None:
    """Raises unless `state` is a state that was not donated, and a single one unless `batched`."""
    if not isinstance(state, State):
        raise TypeError(
            f"{where}: state is a {type(state).__name__}, but must be what init() returned."
        )
    cursors = state.store.cursors
    if not isinstance(cursors, jax.core.Tracer) and getattr(cursors, "is_deleted", bool)():
        threads = " To share a buffer between threads, use rp.Replay(buffer), which owns the state."
        raise RuntimeError(
            f"{where}: this state was donated to an earlier call, which reused its memory. Use the "
            "state that it returned, as in `state = buffer.add(state, ...)`, or pass donate=False."
            + (threads if state.settings.kind is Kind.BUFFER else "")
        )
    if cursors.ndim != 2 and not batched:
        raise ValueError(
            f"{where}: this is a batch of states, with leading axes {cursors.shape[:-2]}. Take "
            "one with jax.tree.map(lambda x: x[0], state). A call that can be traced also works "
            "under vmap or pmap."
        )


def overwrite_in_place(state: State, newer: State) -> None:
    """Makes a donated state usable again, with the arrays of `newer`.

    It is the only mutation of a `State`, for a call that raises and so cannot return the new one.
    """
    vars(state).update(vars(newer))


def host_cursor(state: State) -> Cursor:
    """Copies every env's cursor to the host, as int64 NumPy columns."""
    return Cursor.unpack(to_host(state.store.cursors).astype(np.int64))  # type: ignore[arg-type]


def written_after(state: State, reads: list[jax.Array]) -> State:
    """Makes the next write wait for `reads`, through the cursors, which every address needs."""
    store = state.store
    zero = materialize(ordered_after(jnp.int32(0), reads))
    return state.replace(store=store.replace(cursors=store.cursors + zero))


def after_reads(index: Index, reads: list[jax.Array]) -> Index:
    """The same index, but a write through it waits for `reads`, and so copies nothing.

    A CPU then keeps a large leaf's bits beside its values, so an eager call goes without.
    """
    return index.replace(position=ordered_after(index.position, reads))


TAG_PREFIX = "jaxreplay."
"""Starts the name of each large array, so that `assert_in_place` can say which is copied."""
_LEDGER = "the records' positions or scores"
_FEW_STEPS = 64
"""Up to this many an env, a number per step is bookkeeping, whose copy costs next to nothing."""
_FEW_NUMBERS = 1024
"""So is an array of a sampler's that has up to this many an env, and fewer than one per step."""


def large_arrays(state: State) -> Iterator[tuple[str, Any]]:
    """Yields what each array that grows with the capacity holds, and the array."""
    store, layout = state.store, state.store.layout

    def paths(numbers: Any) -> list[str]:
        return [f"record{layout.schema.leaves[i].path}" for i in numbers]

    parts: list[tuple[str, Any]] = [
        *zip(paths(layout.schema.under("obs")), store.frames, strict=True),
        *zip(paths(layout.large_leaves), store.large_leaves, strict=True),
        (", ".join(paths(i for i, _ in layout.columns)) or "the rows", store.rows),
    ]
    if layout.capacity > _FEW_STEPS:
        parts.append(("the list of starts", state.starts and state.starts.positions))
        least = math.prod(store.cursors.shape[:-1]) * min(layout.capacity, _FEW_NUMBERS + 1)
        for name, part in ("the sampler's state", state.sampler_state), (_LEDGER, state.ledger):
            parts.append((name, [x for x in jax.tree.leaves(part) if x.size >= least]))
    return ((name, x) for name, part in parts for x in jax.tree.leaves(part) if x.size)


def tagged(state: State, call: str) -> State:
    """Returns the same state, with its large arrays named in the jaxpr.

    `init` tags it to show that a function makes a state, and `add` because `vmap` batches it later.
    """
    names = {id(x): f"{TAG_PREFIX}{call}:{name}" for name, x in large_arrays(state)}
    return jax.tree.map(lambda x: checkpoint_name(x, names[id(x)]) if id(x) in names else x, state)
