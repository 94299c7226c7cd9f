"""`Buffer`: the public calls, each of which checks its arguments and runs the engine."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, Literal

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxreplay import arguments, checks, dispatch
from jaxreplay import state as states
from jaxreplay.drawing import Request
from jaxreplay.engine import Engine
from jaxreplay.holdout import held_out
from jaxreplay.records import Batch, Index, PyTree
from jaxreplay.room import require_room
from jaxreplay.samplers import Prioritized, Sampler, Uniform
from jaxreplay.sharding import Placement, ShardedEngine
from jaxreplay.state import State
from jaxreplay.storage import conform
from jaxreplay.storage.intake import check_add_arguments
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.schema import Schema
from jaxreplay.storage.stacks import flatten_stacks
from jaxreplay.summary import Summary, stats_of, summarize
from jaxreplay.views import Items, View


@dataclasses.dataclass(frozen=True)
class Buffer:
    """A replay buffer's settings. Its contents are the `State` that `init` returns.

    Each call works under `jit`, `scan`, `vmap`, `pmap` and `shard_map`, unless it is marked *host*.

    Args:
        capacity: Steps over all envs. Each holds its newest `ceil(capacity / num_envs)`.
        num_envs: `N`, the streams of steps. Each has its own cursor.
        view: What is read at a drawn step: `Items`, `NStep`, `Sequences` or `Episodes`.
        sampler: Which steps are drawn: `Uniform` or `Prioritized`.
        frame_stack: A `FrameStack`, or a pytree like `obs` with one or `None` per leaf.
        mean_episode_length: Sizes the reserve for episodes' first observations. By default that
            is 1/32 more frames, and at least 16 episodes per env. Use 1 for unrelated steps.
        donate: Called eagerly, reuse the old state's memory. If false, each call copies it.
        placement: Set by `shard`.

    Example:
        >>> buffer = rp.Buffer(100, num_envs=2)
        >>> state = buffer.init({"x": jnp.zeros(3)})
        >>> state = buffer.add(state, {"x": jnp.ones((2, 3))})
        >>> buffer.sample(state, jax.random.key(0), 32).data["x"].shape
        (32, 3)
    """

    capacity: int
    num_envs: int = 1
    _: dataclasses.KW_ONLY
    view: View = dataclasses.field(default_factory=Items)
    sampler: Sampler | Prioritized = dataclasses.field(default_factory=Uniform)
    frame_stack: PyTree = dataclasses.field(default=None, compare=False)
    mean_episode_length: float | None = None
    donate: bool = True
    placement: Placement | None = dataclasses.field(default=None, repr=False)
    _stacks: Any = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        stacks, structure = flatten_stacks(self.frame_stack)
        checks.settle(
            self,
            capacity=checks.whole("Buffer", "capacity", self.capacity),
            num_envs=checks.whole("Buffer", "num_envs", self.num_envs),
            frame_stack=structure.unflatten(stacks),
            _stacks=(stacks, structure),
        )
        if self.mean_episode_length is not None:
            checks.real("Buffer", "mean_episode_length", self.mean_episode_length, 0.5)
        arguments.check_part("Buffer", "view", self.view, View, "rp.NStep(3)")
        arguments.check_part(
            "Buffer", "sampler", self.sampler, Sampler | Prioritized, "rp.Uniform()"
        )
        arguments.check_fits("Buffer", self.view, self.steps_per_env)
        if self.placement is not None:
            self.placement.divide("shard", "num_envs", self.num_envs)

    @property
    def steps_per_env(self) -> int:
        """Each env's share of the capacity."""
        return -(-self.capacity // self.num_envs)

    def init(self, example: PyTree, *, axis_name: str | None = None) -> State:
        """An empty state, from one record without batch axes: arrays or `ShapeDtypeStruct`s.

        With a `Transition` the buffer knows episodes. Any other pytree is a plain record. Inside
        your own `shard_map`, `axis_name` marks the state as varying, as a scan's carry must be.
        """
        layout, shards, device = self._layout(example), 1, None
        if self.placement is not None:
            shards, device = self.placement.size, self.placement.mesh.local_devices[0]
        require_room(self._one_env(layout), self.num_envs // shards, device)
        anchor = states.anchor_of(example, axis_name) if self.placement is None else None
        return dispatch.run(self._engine, "init", anchor, layout=layout, num_envs=self.num_envs)

    def add(
        self,
        state: State,
        record: PyTree,
        *,
        mask: ArrayLike | None = None,
        env_ids: ArrayLike | None = None,
        first: ArrayLike | None = None,
        priority: ArrayLike | None = None,
        axis_name: str | None = None,
    ) -> State:
        """Adds one step per env.

        Args:
            state: Donated, if the call is eager.
            record: Leaves `[N, ...]`, or `[len(env_ids), ...]`. The `valid` and `first` of a
                collector's step are honoured.
            mask: `[N]` bool. Rows where it is false are skipped.
            env_ids: The env of each row, without duplicates.
            first: `[N]` bool. Starts an episode even though the step looks like a continuation.
            priority: `[N]`. By default, the largest seen so far.
            axis_name: In your own `pmap` or `shard_map`, shares that largest `priority`.
        """
        return self._add("add", state, record, mask, env_ids, first, priority, axis_name)

    def extend(
        self,
        state: State,
        records: PyTree,
        *,
        mask: ArrayLike | None = None,
        env_ids: ArrayLike | None = None,
        first: ArrayLike | None = None,
        priority: ArrayLike | None = None,
        axis_name: str | None = None,
    ) -> State:
        """Equal to `T` calls of `add`, for leaves, `mask`, `first` and `priority` of `[T, N, ...]`.

        With a `Trajectory` that is not `time_major`, all of them are `[N, T, ...]`.
        """
        return self._add("extend", state, records, mask, env_ids, first, priority, axis_name)

    def sample(
        self,
        state: State,
        key: Array,
        batch_size: int,
        *,
        beta: ArrayLike | None = None,
        gamma: ArrayLike | None = None,
        horizon: ArrayLike | None = None,
        view: View | None = None,
        replace: bool = True,
        per_env: bool = False,
        skip_oldest: int = 0,
        axis_name: str | None = None,
    ) -> Batch:
        """Draws a `Batch` of `[batch_size]`.

        With nothing to draw, an eager call raises `ValueError`. Under a trace, no row is `valid`.

        Args:
            state: Not changed.
            key: A PRNG key.
            batch_size: Static.
            beta: Replaces `Prioritized`'s. It may be traced, as may `gamma` and `horizon`.
            gamma: Replaces `NStep`'s.
            horizon: Shortens `NStep`'s `n`.
            view: Replaces the buffer's, if its steps can be drawn exactly.
            replace: If false, no step comes twice. `Uniform` only; it costs O(capacity).
            per_env: Draw equally from each env, in env order.
            skip_oldest: Leave out each env's oldest steps.
            axis_name: In your own `pmap` or `shard_map`: devices draw different rows from one
                key, and probabilities and weights are global.
        """
        layout = self._checked("sample", state)
        arguments.check_key("sample", key)
        request = Request(
            checks.whole("sample", "batch_size", batch_size),
            arguments.view_for("sample", view, self.view, layout),
            bool(replace),
            bool(per_env),
            checks.whole("sample", "skip_oldest", skip_oldest, minimum=0),
            axis_name,
        )
        arguments.check_request(self._local, request, self.num_envs)
        options = arguments.view_options("sample", request.view, (), gamma, horizon)
        beta = arguments.scalar_or_rows("sample", "beta", beta, (), 0, 1)
        batch, drawn = self._run("sample", state, key, beta, options, request=request)
        if not isinstance(drawn, jax.core.Tracer) and not jax.device_get(drawn):
            raise ValueError(
                f"sample: nothing can be drawn. The buffer holds {self.size(state)} steps, and "
                f"{request.view} with {self.sampler} allows none of them. Add more, and ask "
                "can_sample() first."
            )
        return batch

    def read(
        self,
        state: State,
        index: Index,
        *,
        view: View | None = None,
        gamma: ArrayLike | None = None,
        horizon: ArrayLike | None = None,
        same_episode_as: Index | None = None,
        local: bool = False,
    ) -> Batch:
        """A `Batch` at given steps, shaped like `index`, through any view.

        A row is zeros and not `valid` where its step is gone or not yet there, where a view's
        window is incomplete, or outside the episode of `same_episode_as`, which broadcasts.
        `local` is for a sharded buffer: see `shard`.
        """
        layout = self._checked("read", state)
        view = arguments.view_for("read", view, self.view, layout)
        index, other = conform.index_of("read", "index", index), None
        if same_episode_as is not None:
            layout.schema.require_episodes("read: same_episode_as")
            other = conform.index_of("read", "same_episode_as", same_episode_as)
            index, other = arguments.broadcast_pair("read", index, other)
        options = arguments.view_options("read", view, index.shape, gamma, horizon)
        return self._run("read", state, index, other, options, view=view, local=local)

    def read_all(
        self,
        state: State,
        *,
        env_ids: ArrayLike | None = None,
        time_major: bool = False,
        trajectory: bool = False,
    ) -> Batch:
        """Every record, oldest first, then zeros: a `Batch` of `[N, steps_per_env]`, or transposed.

        With `trajectory`, the data is a `Trajectory`, ready for `gae`.
        """
        layout = self._checked("read_all", state)
        if trajectory:
            layout.schema.require_episodes("read_all: trajectory=True")
        if env_ids is not None:
            env_ids = conform.env_ids_of("read_all", env_ids)
            if checks.is_eager():
                checks.in_range("read_all", "env_ids", np.array(env_ids), 0, self.num_envs - 1)
        return self._run("read_all", state, env_ids, time_major=time_major, trajectory=trajectory)

    def write(
        self,
        state: State,
        index: Index,
        fields: PyTree,
        *,
        mask: ArrayLike | None = None,
        local: bool = False,
    ) -> State:
        """Overwrites leaves at stored steps. Stale rows are skipped; of duplicates the last wins.

        Args:
            state: Donated, if the call is eager.
            index: Of any shape `S`.
            fields: A partial record with leaves `[*S, ...]`, such as `{"extras": {"latent": z}}`:
                of `action`, `reward` and `extras`, or any leaves of a plain record.
            mask: `[S]` bool, such as a padded sequence's `valid`.
            local: For a sharded buffer: see `shard`.
        """
        schema = self._checked("write", state).schema
        index = conform.index_of("write", "index", index)
        values = arguments.written_values(schema, index, fields)
        mask = conform.per_row("write", "mask", mask, index.shape, bool)
        return self._run("write", state, index, values, mask, donate=self.donate, local=local)

    def update_priorities(
        self,
        state: State,
        index: Index,
        priority: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        axis_name: str | None = None,
        local: bool | None = None,
    ) -> State:
        """Sets the priorities of stored steps. Without `Prioritized` it changes nothing.

        Stale rows are skipped, NaN and infinity are left out and counted, and of duplicates the
        largest absolute priority wins.

        Args:
            state: Donated, if the call is eager.
            index: Of any shape `S`.
            priority: `[S]`, such as TD errors. The sign is ignored.
            mask: `[S]` bool. Rows where it is false are skipped.
            axis_name: In your own `pmap` or `shard_map`, shares the largest priority.
            local: For a sharded buffer: see `shard`. By default, true under a trace, so pass
                `False` there for rows that were shuffled or sliced.
        """
        where = "update_priorities"
        self._checked(where, state)
        index = conform.index_of(where, "index", index)
        if priority is None:
            raise TypeError(f"{where}: priority is None, but must be one number per index.")
        priority = conform.per_row(where, "priority", priority, index.shape, np.float32)
        mask = conform.per_row(where, "mask", mask, index.shape, bool)
        local = not checks.is_eager() if local is None else local
        return self._run(
            where,
            state,
            index,
            priority,
            mask,
            donate=self.donate,
            axis_name=axis_name,
            local=local,
        )

    def future(
        self,
        state: State,
        key: Array,
        index: Index,
        *,
        max_offset: ArrayLike | None = None,
        gamma: ArrayLike | None = None,
        local: bool = False,
    ) -> Index:
        """A random step of the same episode, from `index` itself to the last one stored.

        It is at most `max_offset` steps on, a scalar or one per row. The offset k is uniform, or
        has a chance proportional to `gamma**k`. An index that is not held comes back unchanged.
        """
        self._checked("future", state).schema.require_episodes("future")
        arguments.check_key("future", key)
        index = conform.index_of("future", "index", index)
        if max_offset is not None:
            max_offset = conform.integers("future", "max_offset", max_offset)
        most = arguments.scalar_or_rows("future", "max_offset", max_offset, index.shape, 0)
        gamma = arguments.scalar_or_rows("future", "gamma", gamma, index.shape, 0, 1)
        return self._run("future", state, index, key, most, gamma, local=local)

    def after(self, state: State, *batches: Batch) -> State:
        """The same state, but the next change to it waits until `batches` have been read.

        Inside one `jit`, XLA copies an array that is written while a read of it may be pending.
        This orders the two where nothing else does, as when an `add` follows a `sample` that it
        does not depend on. Eagerly it does nothing.
        """
        self._checked("after", state)
        if not all(isinstance(batch, Batch) for batch in batches):
            raise TypeError("after: pass the Batches that sample() or read() returned.")
        return state if checks.is_eager() else self._run("after", state, batches)

    def newest(self, state: State) -> Index:
        """`[N]`: each env's newest step."""
        self._checked("newest", state)
        return self._run("newest", state)

    def offset(self, a: Index, b: Index) -> Array:
        """The steps from `a` to `b` in one env, negative if `b` is earlier. It broadcasts."""
        a, b = conform.index_of("offset", "a", a), conform.index_of("offset", "b", b)
        a, b = arguments.broadcast_pair("offset", a, b)
        return ((b.position - a.position) << 1) >> 1  # the sign, modulo 2**31

    def sizes(self, state: State) -> Array:
        """`[N]` int32: the steps that each env holds."""
        self._checked("sizes", state)
        return self._run("sizes", state)

    def size(self, state: State) -> Array:
        """The steps held in all."""
        return self.sizes(state).sum(dtype=np.int32)

    def can_sample(
        self, state: State, min_size: ArrayLike = 1, *, axis_name: str | None = None
    ) -> Array:
        """Whether at least `min_size` steps are held and something can be drawn.

        With `axis_name`, it answers for all devices together, and alike on each.
        """
        self._checked("can_sample", state)
        # Whatever can be drawn is a step, so the default needs no number sent to the device.
        least = None if type(min_size) is int and min_size <= 1 else min_size
        return self._run("can_sample", state, least, axis_name=axis_name)

    def clear(self, state: State) -> State:
        """Empties it, which makes earlier indices stale. Positions and counters go on."""
        self._checked("clear", state)
        return self._run("clear", state, donate=self.donate)

    def split(
        self,
        state: State,
        key: Array,
        fraction: float,
        *,
        by: Literal["episode", "step"] = "episode",
    ) -> tuple[Index, Index]:
        """*Host.* Two disjoint flat indices: the rest, and `fraction` of the episodes or steps."""
        self._checked("split", state)
        arguments.check_key("split", key)
        return held_out(self, state, key, fraction, by)

    def check(self, state: State) -> None:
        """*Host.* Raises `ValueError` if a traced call left something out; warns if steps left
        early. It also takes the batched states of `vmap` and `pmap`."""
        states.warn_of_early_leavers(states.raise_faults(state), state.store.layout)

    def describe(self, state: State) -> Summary:
        """*Host.* A summary that prints as text, and as HTML in a notebook."""
        self._checked("describe", state)
        return summarize(self, state)

    def stats(self, state: State) -> dict[str, Array]:
        """The main scalars of `describe`, cheap enough to log inside a jitted loop."""
        self._checked("stats", state)
        return stats_of(state)

    def nbytes(self, example: PyTree) -> int:
        """*Host.* The memory that `init(example)` would take, over all devices."""
        return self.num_envs * states.total_bytes(self._one_env(self._layout(example)))

    def shard(self, mesh: Mesh, axis_name: str) -> Buffer:
        """This buffer with its envs split across one axis of a mesh, for global arrays.

        Each device draws its share of a batch from its own steps, and `weight` corrects for
        uneven shards. Indices name global envs. With `local=False`, `read`, `write`, `future` and
        `update_priorities` serve any index, by sending every row to every device. `local=True`
        sends nothing, and is for rows still in the order that `sample` gave: another shard's row
        is then not served, but counted for `check` or marked not `valid`.
        """
        return dataclasses.replace(self, placement=Placement(mesh, axis_name))

    @functools.cached_property
    def _local(self) -> Engine:
        return Engine(self.view, self.sampler)

    @functools.cached_property
    def _engine(self) -> Engine | ShardedEngine:
        return self._local if self.placement is None else ShardedEngine(self._local, self.placement)

    def _layout(self, example: PyTree) -> Layout:
        schema = Schema.of(example)
        layout = Layout.of(schema, self.steps_per_env, self.frame_stack, self.mean_episode_length)
        arguments.view_for("init", None, self.view, layout)
        return layout

    def _one_env(self, layout: Layout) -> State:
        return jax.eval_shape(lambda: self._local.init(None, layout=layout, num_envs=1))

    def _checked(self, where: str, state: State) -> Layout:
        states.require_own(where, state, self.num_envs, self.steps_per_env, self._local.upkeep)
        if self.placement is not None:
            self.placement.require_state(where, state)
        return state.store.layout

    def _run(self, name: str, state: State, *args: Any, **static: Any) -> Any:
        if self.placement is not None:
            args = self.placement.bring(args)
        return dispatch.run(self._engine, name, state, *args, **static)

    def _add(self, where: str, state: State, record: PyTree, *arguments: Any) -> State:
        self._checked(where, state)
        *rows, axis_name = arguments
        given, time_axis = check_add_arguments(where, state.store, record, *rows)
        return self._run(
            "add", state, given, donate=self.donate, time_axis=time_axis, axis_name=axis_name
        )
