"""`Sampler`: the interface of every sampler, and the records that its methods take and return."""

import abc
import dataclasses
from functools import cached_property
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxreplay.backend.bits import zero_unless
from jaxreplay.backend.indexing import take
from jaxreplay.backend.ordering import materialize, materialize_on_cpu, prevent_fusion_on_cpu
from jaxreplay.backend.reductions import count_leading
from jaxreplay.records import POSITION_MASK, Index, PyTree
from jaxreplay.samplers.sum_tree import Masses
from jaxreplay.storage.ring import wrap
from jaxreplay.storage.starts import StartList, Starts
from jaxreplay.storage.store import Cursor, Store


@dataclasses.dataclass(frozen=True, eq=False)
class Pool:
    """The steps that a sampler may choose, on one device, and the sampler's state.

    A step has two names within its env. Its *rank* counts the steps that may be sampled, from 0 for
    the oldest. Its *slot*, below `capacity`, stays the same for as long as it is stored. In a
    `Prioritized` buffer, hidden steps keep their ranks, and only `allows` tells them apart.

    Attributes:
        state: What the sampler's `init_state` or latest hook returned.
        axis_name: The mapped axis along which other devices hold other envs, or None.

    Example:
        >>> class Oldest(rp.custom.Sampler):
        ...     def draw(self, pool: rp.custom.Pool, key, batch_size):
        ...         zero = jnp.zeros(batch_size, jnp.int32)
        ...         return rp.custom.Draw(pool.index(zero, zero), 1.0 * (pool.counts[zero] > 0))
        >>> buffer = rp.Buffer(4, sampler=Oldest())
        >>> state = buffer.extend(buffer.init(0), np.arange(6)[:, None])
        >>> buffer.sample(state, jax.random.key(0), 2).data.tolist()
        [2, 2]
    """

    _store: Store
    _rule: Starts
    _list: StartList | None
    _skip_oldest: int
    state: PyTree
    axis_name: Any
    _newest: Array | None = None
    _masses: Masses | None = None
    """They know which steps are hidden, if the buffer's sampler can hide any."""
    _ranked_by_masses: bool = False
    """Each step that `_rule` allows has a mass of 1, so that ranks can leave the hidden out."""

    @property
    def num_envs(self) -> int:
        """`N`, the envs on this device."""
        return self._store.num_envs

    @property
    def capacity(self) -> int:
        """Steps per env, which no count exceeds."""
        return self._store.layout.capacity

    @property
    def allows_all(self) -> bool:
        """Static: whether a step that is not hidden may be sampled for as long as it is stored."""
        return self._rule == Starts() and not self._skip_oldest and self._newest is None

    @cached_property
    def counts(self) -> Array:
        """`[N]` int32: how many steps can be sampled from each env."""
        store, starts = self._store, self._list
        if self._ranked_by_masses:
            return self._shown.within
        if starts is None:
            return jnp.maximum(self._reach(store.cursor) - (self._rule.length - 1), 0)
        if not self._skip_oldest and self._newest is None:
            return starts.sizes
        reach = self._reach(store.cursor)

        def is_skipped(rank: Array) -> Array:
            return store.cursor.age(starts.position(store.envs, starts.sizes - rank)) >= reach

        most = self._skip_oldest if self._newest is None else self.capacity
        return starts.sizes - count_leading(is_skipped, starts.sizes, min(most, self.capacity))

    def index(self, env: Array, rank: Array) -> Index:
        """The steps at `rank`, below `counts[env]`. Both are int32 of one shape."""
        if self._ranked_by_masses and self._masses is not None:
            number, total = take(self._shown.before, env) + rank, take(self._shown.total, env)
            number = materialize_on_cpu(jnp.where(number < total, number, number - total))
            slot = self._masses.tree.slot_at_count(env, number, self.num_envs)
            return self.index_at_slot(env, slot)
        if self._list is None:
            cursor = self._store.cursor_of(env)
            oldest = cursor.head - self._reach(cursor)
            return Index(env, materialize_on_cpu((oldest + rank) & POSITION_MASK))
        return Index(env, self._list.position(env, take(self.counts, env) - rank))

    def index_at_slot(self, env: Array, slot: Array) -> Index:
        """The steps that were last written to `slot`. Both are int32 of one shape."""
        position = self._store.position_at(self._store.cursor_of(env), slot)
        return Index(env, materialize_on_cpu(position))

    def slot(self, index: Index) -> Array:
        """The slot of each step, if it is stored."""
        return self._store.slot(self._store.cursor_of(index.env), index.position)

    def allows(self, index: Index) -> Array:
        """Whether each step may be sampled."""
        cursor, starts = self._store.cursor_of(index.env), self._list
        age = cursor.age(index.position)
        allowed = (age < self._reach(cursor)) & ~is_hidden(self, index)
        if starts is None:
            return allowed & (age >= self._rule.length - 1)

        def age_of_start(newer: Array) -> Array:
            return cursor.age(starts.position(index.env, newer + 1))

        size = take(starts.sizes, index.env)
        newer = count_leading(lambda k: age_of_start(k) < age, size, self.capacity)
        return allowed & (newer < size) & (age_of_start(newer) == age)

    def _reach(self, cursor: Cursor) -> Array:
        """How many of the newest steps `skip_oldest` and `newest` allow. It may be below 0."""
        reach = cursor.size - self._skip_oldest
        return reach if self._newest is None else jnp.minimum(reach, jnp.maximum(self._newest, 0))

    @cached_property
    def _shown(self) -> "_Shown":
        assert self._masses is not None
        tree, cursor = self._masses.tree, self._store.cursor
        total = tree.top.astype(jnp.int32).reshape(self.num_envs, -1).sum(axis=1, dtype=jnp.int32)
        reach = jnp.maximum(self._reach(cursor), 0)
        before = tree.count_before(wrap(cursor.slot - reach, self.capacity))
        within = total
        if self._newest is not None:
            wrapped = zero_unless(reach > cursor.slot, total)
            within = tree.count_before(cursor.slot) - before + wrapped
        return _Shown(*(materialize(prevent_fusion_on_cpu(x)) for x in (before, within, total)))


class _Shown(NamedTuple):
    """`[N]` counts of steps that are not hidden."""

    before: Array
    """In the slots before that of the pool's oldest step."""
    within: Array
    """In the pool."""
    total: Array
    """In all slots."""


def is_hidden(pool: Pool, index: Index) -> Array:
    """Whether each step is hidden, if it is stored."""
    if pool._masses is None:
        return jnp.zeros(index.shape, bool)
    return pool._masses.is_hidden(index.env, pool.slot(index))


def is_limited_to_newest(pool: Pool) -> bool:
    """Static: whether `sample` was given `newest`."""
    return pool._newest is not None


def steps_to_open(pool: Pool) -> int | None:
    """Static: a step opens once so many later ones are added, or one more. None if it varies."""
    return None if pool._rule.episodes else pool._rule.length - 1


def has_consecutive_ranks(pool: Pool) -> bool:
    """Static: whether the steps of neighbouring ranks are neighbours in their env."""
    return pool._list is None and not pool._ranked_by_masses


def has_ranks_of_hidden_steps(pool: Pool) -> bool:
    """Static: whether `counts` and `index` may include hidden steps."""
    return pool._masses is not None and not pool._ranked_by_masses


def count_drawable(pool: Pool) -> Array:
    """The steps that the buffer's own sampler may choose, as int32."""
    counts = pool.counts
    if pool._masses is not None and not pool._ranked_by_masses:
        counts = counts - pool._masses.hidden
    return counts.sum(dtype=jnp.int32)


class Draw(NamedTuple):
    """The steps that a sampler chose.

    Attributes:
        index: `[B]`, from the `Pool`.
        probability: `[B]` float32: the chance of each row's step, or 0 where nothing was sampled.
        mass: Scalar float32: this buffer's share of the draws when it is one shard of several,
            in any unit. By default, the number of steps that can be sampled.

    Example:
        >>> zero = jnp.zeros(4, jnp.int32)
        >>> rp.custom.Draw(rp.Index(zero, zero), probability=jnp.ones(4)).index.shape
        (4,)
    """

    index: Index  # type: ignore[assignment]
    probability: Array
    mass: Array | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Slots:
    """Names steps to a sampler, by their place in an array of `[num_envs, capacity]`.

    Attributes:
        env: int32, of any shape `S`.
        slot: `[S]` int32. It is out of range where not `mask`, so that `.at[]` skips the row.
        mask: `[S]` bool. The row names a step.

    Example:
        >>> steps = rp.custom.Slots(jnp.array([0, 0]), jnp.array([1, 3]), jnp.array([True, False]))
        >>> jnp.zeros((1, 3), int).at[steps.env, steps.slot].add(1).tolist()
        [[0, 1, 0]]
    """

    env: Array
    slot: Array
    mask: Array


@dataclasses.dataclass(frozen=True, eq=False)
class AddedSteps:
    """What one `add` or `extend`, of `T` steps for `M` envs, did to the steps.

    Attributes:
        steps: `[T, M]`. The new steps that are stored. Each took over the slot of an older one.
        record: Their records, with leaves `[T, M, ...]`.
        priority: `[T, M]` float32: the absolute `priority=`, or -1 for a step that was masked or
            whose priority is not finite. None if none was given.
        newest: `[M]`. The slot of each env's newest step.
        left: `[K, M]`, newest first. Steps that were evicted early, while no step took their slot.
        opened: `[K, M]`. Steps that may be sampled from now on. None if `pool.allows_all`.
        closed: `[K, M]`. Stored steps that are among the buffer's `skip_oldest`, with all that have
            just become so. None without that setting.

    Example:
        >>> class Rewarded(rp.Uniform):
        ...     def init_state(self, num_envs, capacity):
        ...         return jnp.zeros((num_envs, capacity))
        ...     def on_add(self, pool, added: rp.custom.AddedSteps):
        ...         return pool.state.at[added.steps.env, added.steps.slot].set(added.record)
        ...     def read_priorities(self, pool, steps):
        ...         return pool.state[steps.env, steps.slot]
        >>> buffer = rp.Buffer(4, sampler=Rewarded())
        >>> state = buffer.add(buffer.init(0.0), np.array([2.5]))
        >>> buffer.priorities(state, buffer.newest(state)).tolist()
        [2.5]
    """

    steps: Slots
    record: PyTree
    priority: Array | None
    newest: Array
    left: Slots
    opened: Slots | None
    closed: Slots | None


@dataclasses.dataclass(frozen=True, eq=False)
class BatchProbabilities:
    """How likely the rows of a batch were, from which a sampler works out their weights.

    Attributes:
        draw: The steps that the sampler chose.
        share: Scalar. The part of all draws that one buffer would take from this device, or with
            `per_env` from each env. A row's chance overall is `draw.probability * share`.
        valid: `[B]` bool. The view could read the row.
        count: Scalar float32. The steps that may be sampled, on all devices.
        per_env: Static. As given to `sample`.
        beta: As given to `sample`, or None.

    Example:
        >>> class Halved(rp.Uniform):
        ...     def importance_weights(self, pool, chances: rp.custom.BatchProbabilities):
        ...         return 0.5 / (chances.count * chances.draw.probability * chances.share)
        >>> buffer = rp.Buffer(4, sampler=Halved())
        >>> state = buffer.extend(buffer.init(0), np.arange(4)[:, None])
        >>> buffer.sample(state, jax.random.key(0), 2).weight.tolist()
        [0.5, 0.5]
    """

    draw: Draw
    share: Any
    valid: Array
    count: Array
    per_env: bool
    beta: Any


class Sampler(abc.ABC):
    """Chooses among the steps that the view allows. Subclass it as a frozen dataclass.

    Only `draw` is required. To keep a state, write `init_state` and the `on_` hooks that change it.
    The buffer shards, saves and loads that state. Every method is traced, for one device's envs.

    Example:
        >>> import dataclasses
        >>> @dataclasses.dataclass(frozen=True)
        ... class Newest(rp.custom.Sampler):
        ...     def draw(self, pool, key, batch_size):
        ...         env = jnp.zeros(batch_size, jnp.int32)
        ...         count = pool.counts[env]
        ...         return rp.custom.Draw(pool.index(env, count - 1), jnp.float32(count > 0))
        >>> buffer = rp.Buffer(4, sampler=Newest())
        >>> state = buffer.extend(buffer.init(0), np.arange(6)[:, None])
        >>> buffer.sample(state, jax.random.key(0), 2).data.tolist()
        [5, 5]
    """

    @abc.abstractmethod
    def draw(self, pool: Pool, key: Array, batch_size: int) -> Draw:
        """Samples `batch_size` rows, independently of each other."""

    def draw_per_env(self, pool: Pool, key: Array, rows: int) -> Draw:
        """Samples `rows` from each env, in env order. Probabilities are those within the env."""
        raise ValueError(f"sample: {self} does not support per_env=True. Use rp.Uniform().")

    def draw_distinct(self, pool: Pool, key: Array, rows: int, per_env: bool) -> Draw:
        """Samples like `draw` or `draw_per_env`, but no step twice."""
        raise ValueError(f"sample: {self} does not support replace=False. Use rp.Uniform().")

    def importance_weights(self, pool: Pool, chances: BatchProbabilities) -> Array:
        """Returns `[B]` weights, by default 1. The buffer also corrects them for uneven shards."""
        return jnp.ones_like(chances.draw.probability)

    def can_draw(self, pool: Pool) -> Array:
        """Returns whether `draw` would give a row, for `Buffer.can_sample`."""
        return (pool.counts > 0).any()

    @property
    def always_draws(self) -> bool:
        """Whether any pool with a step gives a row. If so, an eager `sample` seldom has to wait."""
        return False

    def init_state(self, num_envs: int, capacity: int) -> PyTree:
        """Returns the state of an empty buffer: arrays with the envs along their first axis."""
        return None

    def on_add(self, pool: Pool, added: AddedSteps) -> PyTree:
        """Returns the state after an `add` or `extend`. The pool has the new steps already."""
        return pool.state

    def on_update(self, pool: Pool, steps: Slots, priority: Array) -> PyTree:
        """Returns the state after `update_priorities`, given stored steps and absolute, finite
        priorities of one shape. A step may come several times."""
        return pool.state

    def on_write(self, pool: Pool, steps: Slots, record: PyTree) -> PyTree:
        """Returns the state after `write`, given the steps that it changed, each once, and their
        whole records as they are afterwards. A sampler that keeps a field needs it."""
        return pool.state

    def on_clear(self, pool: Pool) -> PyTree:
        """Returns the state after `clear`. By default, a new one."""
        return self.init_state(pool.num_envs, pool.capacity)

    def can_use_state_of(self, other: "Sampler") -> bool:
        """Whether it can work on the state that `other` made. By default, if they are equal."""
        return self == other

    def read_priorities(self, pool: Pool, steps: Slots) -> Array | None:
        """Returns the steps' priorities for `Buffer.priorities` and `describe`, if it keeps any."""
        return None

    def read_masses(self, pool: Pool, steps: Slots) -> Array | None:
        """Returns the steps' relative chances for `describe`, if it keeps any."""
        return None

    def state_stats(self, state: PyTree) -> dict[str, Array]:
        """Returns scalars for `Buffer.stats`, from the state of all devices."""
        return {}

    def export_state(self, pool: Pool) -> PyTree:
        """Returns the arrays that `save` writes, envs first. By default, the state itself."""
        return pool.state

    def import_state(self, pool: Pool, saved: PyTree) -> PyTree:
        """Returns the state that `saved` was exported from. `load` has added the steps again."""
        return saved

    @property
    def _has_state(self) -> bool:
        return type(self).init_state is not Sampler.init_state


def has_state(sampler: Sampler) -> bool:
    return sampler._has_state
