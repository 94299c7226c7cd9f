"""`Buffer`: the public calls. Each calls the pure function of its name in `core/`."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any, Literal

from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxreplay.backend.devices import allowing_transfers, moved_to
from jaxreplay.backend.memory import to_host
from jaxreplay.backend.tracing import is_eager
from jaxreplay.core import calls, sampling, writing
from jaxreplay.core.base import BufferOrQueue
from jaxreplay.core.setup import MeshAxis, OnDevice, Setup
from jaxreplay.core.state import State, masses_of
from jaxreplay.inspection.check import check_buffer
from jaxreplay.inspection.describe import Summary, summarize
from jaxreplay.inspection.fields import normalizer_of, quantiles_of
from jaxreplay.inspection.statistics import stats
from jaxreplay.inspection.step_table import split_stored_steps
from jaxreplay.normalizer import Normalizer
from jaxreplay.records import Batch, Index, PyTree
from jaxreplay.samplers.base import Sampler, has_state
from jaxreplay.samplers.uniform import Uniform
from jaxreplay.storage.compression import COMPRESSION
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.stacks import FRAME_STACK
from jaxreplay.validation import arguments, records
from jaxreplay.validation.schema import Schema
from jaxreplay.validation.settings import (
    check_float,
    check_hashable_instance,
    check_int,
    check_range,
    check_shape_setting,
    set_frozen_fields,
)
from jaxreplay.views.base import AsAdded, Items, View, check_view, check_view_fits
from jaxreplay.views.nstep import read_options


@dataclasses.dataclass(frozen=True)
class Buffer(BufferOrQueue):
    """A replay buffer's settings. Its contents are the `State` that `init` returns.

    Each call works under `jit`, `scan`, `vmap`, `pmap` and `shard_map`, unless it is marked *host*.

    Args:
        capacity: Steps over all envs. Each holds its newest `ceil(capacity / num_envs)`.
        num_envs: `N`, the number of parallel envs. Each has its own ring of steps.
        view: What is read at a sampled step: `Items`, `NStep`, `Sequences`, `Episodes` or `Window`.
        sampler: Which steps are sampled: `Uniform`, `Prioritized`, `Recency` or one of your own.
        skip_oldest: Each env's oldest steps, this many, are stored but never sampled.
        frame_stack: A `FrameStack`, or a pytree like `obs` with one or `None` per leaf.
        compression: A `ChangedTiles`, or likewise a pytree with one or `None` per leaf.
        mean_episode_length: Saves memory, by sizing the space reserved for reset observations.
            By default that space is enough for any data, which doubles the memory of the
            observations. With `frame_stack` or `compression` it is at most 256 MB, or enough for
            episodes that average 32 steps if that is more.
        donate: Called eagerly, reuse the old state's memory. If false, each call copies it.
        placement: Set by `shard` or `on`.

    Example:
        >>> buffer = rp.Buffer(100, num_envs=2)
        >>> state = buffer.init({"x": jnp.zeros(3)})
        >>> state = buffer.add(state, {"x": jnp.ones((2, 3))})
        >>> buffer.sample(state, jax.random.key(0), 32).data["x"].shape
        (32, 3)
    """

    _: dataclasses.KW_ONLY
    view: View = dataclasses.field(default_factory=Items)
    sampler: Sampler = dataclasses.field(default_factory=Uniform)
    skip_oldest: int = 0
    frame_stack: PyTree = dataclasses.field(default=None, compare=False)
    compression: PyTree = dataclasses.field(default=None, compare=False)
    mean_episode_length: float | None = None
    donate: bool = True
    placement: MeshAxis | OnDevice | None = dataclasses.field(default=None, repr=False)
    _per_leaf: Any = dataclasses.field(init=False, repr=False)
    """`frame_stack` and `compression`, in a form that hashes."""

    def __post_init__(self) -> None:
        super().__post_init__()
        stacks, tiles = FRAME_STACK.flatten(self.frame_stack), COMPRESSION.flatten(self.compression)
        set_frozen_fields(
            self,
            skip_oldest=check_int("Buffer", "skip_oldest", self.skip_oldest, minimum=0),
            frame_stack=stacks[1].unflatten(stacks[0]),
            compression=tiles[1].unflatten(tiles[0]),
            _per_leaf=(stacks, tiles),
        )
        if self.mean_episode_length is not None:
            check_float("Buffer", "mean_episode_length", self.mean_episode_length, 0.5)
        check_hashable_instance("Buffer", "view", self.view, View, "rp.NStep(3)")
        check_hashable_instance("Buffer", "sampler", self.sampler, Sampler, "rp.Uniform()")
        check_view_fits("Buffer", self.view, self.steps_per_env, self.skip_oldest)
        if isinstance(self.placement, MeshAxis):
            self.placement.divide("shard", "num_envs", self.num_envs)

    def add(
        self,
        state: State,
        record: PyTree,
        *,
        mask: ArrayLike | None = None,
        env_ids: ArrayLike | None = None,
        first: ArrayLike | None = None,
        priority: ArrayLike | None = None,
        drawable: ArrayLike | None = None,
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
            drawable: `[N]` bool. A step where it is false starts hidden: see `set_drawable`.
            axis_name: In your own `pmap` or `shard_map`, shares that largest `priority`.
        """
        return self._add("add", state, record, mask, env_ids, first, priority, drawable, axis_name)

    def extend(
        self,
        state: State,
        records: PyTree,
        *,
        mask: ArrayLike | None = None,
        env_ids: ArrayLike | None = None,
        first: ArrayLike | None = None,
        priority: ArrayLike | None = None,
        drawable: ArrayLike | None = None,
        axis_name: str | None = None,
    ) -> State:
        """Adds `T` steps per env, as `T` calls of `add` would.

        The leaves, `mask`, `first`, `priority` and `drawable` are `[T, N, ...]`, or `[N, T, ...]`
        with a `Trajectory` that is not `time_major`.
        """
        return self._add(
            "extend", state, records, mask, env_ids, first, priority, drawable, axis_name
        )

    def sample(
        self,
        state: State,
        key: Array,
        batch_size: int | tuple[int, ...],
        *,
        beta: ArrayLike | None = None,
        gamma: ArrayLike | None = None,
        horizon: ArrayLike | None = None,
        view: View | None = None,
        sampler: Sampler | None = None,
        replace: bool = True,
        per_env: bool = False,
        skip_oldest: int = 0,
        newest: ArrayLike | None = None,
        axis_name: str | None = None,
    ) -> Batch:
        """Samples a `Batch` of `[batch_size]`.

        With nothing to sample, an eager call raises `ValueError`. Under a trace, no row is `valid`.

        Args:
            state: Not changed.
            key: A PRNG key.
            batch_size: Static. With `(K, B)`, every leaf gets a leading axis of `K` independent
                batches, each with weights normalised on its own.
            beta: Replaces `Prioritized`'s. It may be traced, as may `gamma` and `horizon`.
            gamma: Replaces `NStep`'s.
            horizon: Shortens `NStep`'s `n`.
            view: Replaces the buffer's, if its steps can be sampled exactly.
            sampler: Replaces the buffer's, if it needs no state that the buffer lacks.
            replace: If false, no step comes twice. It costs O(capacity).
            per_env: Sample equally from each env, in env order.
            skip_oldest: Raises the buffer's for this call, if the sampler keeps no state.
            newest: Sample only among each env's newest steps, this many. It may be traced. It needs
                `Uniform`, or a sampler that keeps no state.
            axis_name: In your own `pmap` or `shard_map`: devices sample different rows from one
                key, and probabilities and weights are global.
        """
        if sampler is not None:
            check_hashable_instance("sample", "sampler", sampler, Sampler, "rp.Uniform()")
        request = sampling.Request(
            check_shape_setting("sample", "batch_size", batch_size),
            self._view_or_own("sample", view),
            self.sampler if sampler is None else sampler,
            bool(replace),
            bool(per_env),
            max(check_int("sample", "skip_oldest", skip_oldest, minimum=0), self.skip_oldest),
        )
        options = read_options("sample", request.view, gamma, horizon)
        batch, margin = sampling.sample(
            self._setup, state, key, options, beta, newest, request=request, axis_name=axis_name
        )
        if sampling.found_nothing(state, request, margin, newest is not None):
            raise self._empty_error(state, request, newest)
        return self._setup.deliver("sample", batch)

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
        """Reads a `Batch` at given steps, shaped like `index`, through any view.

        A row is zeros and not `valid` where its step is gone or not yet there, where a view's
        window is incomplete, or outside the episode of `same_episode_as`, which broadcasts. Its
        `batch.index` is then stale. `local` is for a sharded buffer: see `shard`.
        """
        view = self._view_or_own("read", view)
        options = read_options("read", view, gamma, horizon)
        batch = calls.read(
            self._setup, state, index, same_episode_as, options, view=view, local=local
        )
        return self._setup.deliver("read", batch)

    def read_all(
        self,
        state: State,
        *,
        env_ids: ArrayLike | None = None,
        time_major: bool = False,
        trajectory: bool = False,
        view: View | None = None,
    ) -> Batch:
        """Reads every record, oldest first, then zeros: a `Batch` of `[N, steps_per_env]`.

        `time_major` transposes it. With `trajectory`, the data is a `Trajectory`, ready for `gae`.
        With a `view`, such as `rp.Window({"action": 0})`, every step is read through that.
        """
        env_ids = arguments.env_ids_from_host("read_all", env_ids)
        if is_eager():
            check_range("read_all", "env_ids", env_ids, 0, self.num_envs - 1)
        if trajectory:
            self._setup.check_state("read_all", state).require_episodes("read_all: trajectory=True")
            if view is not None:
                raise ValueError("read_all: pass trajectory=True or view=, but not both.")
        as_added = AsAdded(bool(trajectory), bool(time_major))
        view = as_added if view is None else self._view_or_own("read_all", view)
        return calls.read_all(self._setup, state, env_ids, time_major=bool(time_major), view=view)

    def write(
        self,
        state: State,
        index: Batch | Index,
        fields: PyTree,
        *,
        mask: ArrayLike | None = None,
        local: bool = False,
    ) -> State:
        """Overwrites leaves at the valid steps of a batch, or at an index.

        Padding and evicted steps are skipped, and of duplicates the last wins. Under `NStep` it
        writes each row's first step. It refuses a `reward` that `NStep` summed, and a batch from a
        view of your own.

        Args:
            state: Donated, if the call is eager.
            index: A `Batch`, or an `Index` of any shape `S`.
            fields: A partial record, such as `{"extras": {"latent": z}}`: of `action`, `reward`
                and `extras`, or any leaves of a plain record. Its leaves have the shapes that they
                have in `batch.data`, or `[*S, ...]`.
            mask: Bools, false for what to skip: one per row, or for a batch of sequences one per
                step, where an axis of size 1 is broadcast. Rows from `mix` need it.
            local: For a sharded buffer: see `shard`.

        Example:
            >>> buffer = rp.Buffer(8, view=rp.Sequences(2))
            >>> state = buffer.extend(buffer.init({"z": 0}), {"z": np.arange(4)[:, None]})
            >>> batch = buffer.read(state, rp.Index(0, np.array([1])))
            >>> state = buffer.write(state, batch, {"z": 10 * batch.data["z"]})
            >>> buffer.read_all(state).data["z"][0, :4].tolist()
            [0, 10, 20, 3]
        """
        values = records.fields_from_host(self._setup.check_state("write", state), fields)
        write: Any = writing.write_batch if isinstance(index, Batch) else calls.write
        return write(self._setup, state, index, values, mask, local=local)

    def update_priorities(
        self,
        state: State,
        index: Index,
        priority: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        axis_name: str | None = None,
        local: bool = False,
    ) -> State:
        """Sets the priorities of stored steps. With `Uniform` it changes nothing.

        Stale rows are skipped, NaN and infinity are left out and counted, and of duplicates the
        largest absolute priority wins.

        Args:
            state: Donated, if the call is eager.
            index: Of any shape `S`.
            priority: `[S]`, such as TD errors. The sign is ignored.
            mask: `[S]` bool. Rows where it is false are skipped. An index from `mix` needs it.
            axis_name: In your own `pmap` or `shard_map`, shares the largest priority.
            local: For a sharded buffer: see `shard`.
        """
        local = local and has_state(self.sampler)  # Otherwise no row is lost, whoever holds it.
        return calls.update_priorities(
            self._setup, state, index, priority, mask, axis_name=axis_name, local=local
        )

    def set_drawable(
        self,
        state: State,
        index: Index,
        drawable: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        local: bool = False,
    ) -> State:
        """Hides stored steps from `sample`, or shows them again.

        It needs `Prioritized` or `Uniform(maskable=True)`. A hidden step keeps its priority, and
        is still read: by `read`, and in a window that starts at another step. Stale rows are
        skipped, and of duplicates the last wins.

        Args:
            state: Donated, if the call is eager.
            index: Of any shape `S`.
            drawable: `[S]` bool, or one for all rows. False hides.
            mask: `[S]` bool. Rows where it is false are skipped. An index from `mix` needs it.
            local: For a sharded buffer: see `shard`.
        """
        return calls.set_drawable(self._setup, state, index, drawable, mask, local=local)

    def num_drawable(self, state: State, *, axis_name: str | None = None) -> Array:
        """Returns how many steps `sample` can sample: those that the view allows, but the hidden.

        Steps of priority 0 count, even with `epsilon=0`. With `axis_name`, it counts those of all
        devices.
        """
        return calls.num_drawable(self._setup, state, axis_name=axis_name)

    def priorities(self, state: State, index: Index) -> Array:
        """Returns the absolute priority of each step, as float32, or 0 where it is not stored.

        `Prioritized` works it out from the step's mass, to about six digits of `priority +
        epsilon`. It keeps none if `alpha` is 0, and then this raises `ValueError`, as it does for
        `Uniform`.
        """
        return self._setup.deliver("priorities", calls.priorities(self._setup, state, index))

    def future(
        self,
        state: State,
        key: Array,
        index: Index,
        *,
        max_offset: ArrayLike | None = None,
        gamma: ArrayLike | None = None,
        clip: bool = False,
        local: bool = False,
    ) -> Index:
        """Picks a random step of the same episode, from `index` itself to the last one stored.

        It is at most `max_offset` steps on, a scalar or one per row. The offset k is uniform, or
        has a chance proportional to `gamma**k`. An index that is not stored comes back unchanged.

        By default, k is sampled among the offsets that fit in the episode. With `clip`, it is
        sampled as if the episode had no end, and an offset past the last step lands on that step.
        So with neither `max_offset` nor a `gamma` below 1, `clip` always gives the last step.
        """
        later = calls.future(
            self._setup, state, key, index, max_offset, gamma, clip=clip, local=local
        )
        return self._setup.deliver("future", later)

    def episode_bounds(
        self, state: State, index: Index, *, local: bool = False
    ) -> tuple[Index, Index]:
        """Returns the oldest and the newest stored step of each index's episode.

        An index that is not stored comes back unchanged, as both.
        """
        bounds = calls.episode_bounds(self._setup, state, index, local=local)
        return self._setup.deliver("episode_bounds", bounds)

    def after(self, state: State, *batches: Batch) -> State:
        """Returns the same state, whose next change waits until `batches` have been read.

        Inside one `jit`, XLA copies an array that is written while a read of it may be pending.
        This orders the two where nothing else does, as when an `add` follows a `sample` that it
        does not depend on. Eagerly it does nothing.
        """
        return calls.after(self._setup, state, batches)

    def newest(self, state: State) -> Index:
        """Returns the index of each env's newest step, `[N]`."""
        return calls.newest(self._setup, state)

    def offset(self, a: Index, b: Index) -> Array:
        """Counts the steps from `a` to `b` in one env, below 0 if `b` is earlier. It broadcasts."""
        a, b = (arguments.index_from_host("offset", *pair) for pair in (("a", a), ("b", b)))
        with allowing_transfers():
            a, b = (arguments.check_index("offset", *pair) for pair in (("a", a), ("b", b)))
            if (on_device := self._setup.on_device) is not None and is_eager():
                a, b = moved_to(on_device.device, (a, b))
            a, b = arguments.check_index_pair("offset", a, b)
            return ((b.position - a.position) << 1) >> 1  # the sign, modulo 2**31

    def can_sample(
        self, state: State, min_size: ArrayLike = 1, *, axis_name: str | None = None
    ) -> Array:
        """Returns whether at least `min_size` steps are stored and something can be sampled.

        Steps that cannot be sampled only because they are hidden do not count as stored. With
        `axis_name`, it answers for all devices together, and alike on each.
        """
        # Whatever can be sampled is a step, so the default needs no number sent to the device.
        least = None if type(min_size) is int and min_size <= 1 else min_size
        return calls.can_sample(self._setup, state, least, axis_name=axis_name)

    def split(
        self,
        state: State,
        key: Array,
        fraction: float,
        *,
        by: Literal["episode", "step"] = "episode",
    ) -> tuple[Index, Index]:
        """*Host.* Holds out `fraction` of the episodes or steps.

        Returns two disjoint flat indices: the rest, and those held out. They have only steps that
        the buffer can sample, so they suit `read` and `Replay.batches(among=)`.
        """
        with allowing_transfers():
            return split_stored_steps(self._setup, state, key, fraction, by)

    def normalizer(self, state: State, field: Any) -> Normalizer:
        """*Host.* Returns the `Normalizer` of one field over all stored steps.

        `field` is a field of a `Transition` or a key of a plain record, such as `"action"`, or a
        tuple of the keys that lead to a part of one, such as `("obs", "joints")`. It reads that
        field alone, in chunks.

        Example:
            >>> buffer = rp.Buffer(8)
            >>> state = buffer.extend(buffer.init({"x": 0}), {"x": np.arange(5)[:, None]})
            >>> float(buffer.normalizer(state, "x").mean)
            2.0
            >>> buffer.quantiles(state, "x", [0.25, 1]).tolist()
            [1.0, 4.0]
        """
        with allowing_transfers(), self._setup.outside_any_mesh():
            return normalizer_of(self._setup, state, field)

    def quantiles(self, state: State, field: Any, q: ArrayLike | Sequence[float]) -> PyTree:
        """*Host.* Returns the quantiles `q` of each element of a field, as `[len(q), ...]`.

        They are over all finite stored values, exactly as `np.quantile` gives them. `field` is as
        for `normalizer`. A leaf of over 128 MB passes through a temporary file.
        """
        with allowing_transfers(), self._setup.outside_any_mesh():
            return quantiles_of(self._setup, state, field, q)

    def check(self, state: State) -> None:
        """*Host.* Raises `ValueError` if steps were lost, or were added wrongly.

        That is, if a traced call left something out, if `frame_stack` alone made the buffer evict
        steps early, if an env's resets were stored as steps or as the `next_obs` of time limits,
        or if most steps do not follow the step before. It warns of a stored value that is not
        finite, and if `mean_episode_length` or `compression` leaves the buffer well short of its
        capacity. It reads every stored float, so call it now and then. It also takes the batched
        states of `vmap` and `pmap`.
        """
        with self._setup.outside_any_mesh():
            for problem in check_buffer(state):
                warnings.warn(f"check: {problem}", stacklevel=2)

    def describe(self, state: State) -> Summary:
        """*Host.* Returns a summary that prints as text, and as HTML in a notebook."""
        settings = {x.name: getattr(self, x.name) for x in dataclasses.fields(self) if x.repr}
        with self._setup.outside_any_mesh():
            return summarize(self._setup, state, settings)

    def stats(self, state: State) -> dict[str, Array]:
        """Returns the main scalars of `describe`, cheaply enough to log inside a jitted loop."""
        return stats(self._setup, state)

    def shard(self, mesh: Mesh, axis_name: str) -> Buffer:
        """Returns this buffer with its envs split across one axis of a mesh, for global arrays.

        Each device samples its share of a batch from its own steps, and `weight` corrects for
        uneven shards. Indices name global envs. By default, a call accepts any index, and sends
        every row to every device. With `local=True` it sends nothing, but the index's first axis
        must have the rows in the order that `sample` gave, which rules out `[K, B]`. A row of
        another shard is then skipped, and counted for `check` or marked not `valid`.
        """
        return self._placed("shard", MeshAxis(mesh, axis_name))

    def on(self, device: Any, batches_to: Any = None) -> Buffer:
        """Returns this buffer with its state on `device`, as for one too large for the accelerator.

        Call it from Python, beside your jitted learner. Each call moves its arguments to `device`
        and runs there. The results of `sample`, `read`, `future`, `episode_bounds` and
        `priorities` go on to `batches_to`, a device or a sharding. All other results stay.

        Example:
            >>> host, learner = jax.devices("cpu")[0], jax.devices()[0]
            >>> buffer = rp.Buffer(100).on(host, batches_to=learner)
            >>> state = buffer.add(buffer.init(0), np.array([7]))
            >>> buffer.sample(state, jax.random.key(0), (4, 32)).data.device == learner
            True
        """
        return self._placed("on", OnDevice(device, batches_to))

    def _empty_error(self, state: State, request: sampling.Request, newest: Any) -> ValueError:
        limits = f" after the {request.skip_oldest} oldest" * bool(request.skip_oldest)
        limits += f" among each env's {newest} newest" * (newest is not None)
        if (masses := masses_of(state)) is not None and (hidden := to_host(masses.hidden).sum()):
            limits += f", while {hidden} are hidden"
        return ValueError(
            f"sample: there is nothing to sample. The buffer holds {self.size(state)} steps, and "
            f"{request.view} with {request.sampler} allows none of them{limits}. Add more, and "
            "ask can_sample() first."
        )

    def _placed(self, where: str, placement: MeshAxis | OnDevice) -> Buffer:
        if self.placement is not None and type(self.placement) is not type(placement):
            raise ValueError(
                f"{where}: a buffer is either sharded or on one device, so use only one of shard() "
                "and on(). To split the batches alone, pass a sharding as on()'s batches_to."
            )
        return dataclasses.replace(self, placement=placement)

    def _make_setup(self) -> Setup:
        return Setup(
            self.view,
            self.sampler,
            self.num_envs,
            self.steps_per_env,
            self.donate,
            self.skip_oldest,
            mesh_axis=self.placement if isinstance(self.placement, MeshAxis) else None,
            on_device=self.placement if isinstance(self.placement, OnDevice) else None,
        )

    def _layout(self, example: PyTree) -> Layout:
        settings = self.frame_stack, self.mean_episode_length, self.compression
        needed, schema = self._setup.steps_needed_to_sample, Schema.of(example)
        layout = Layout.of(schema, self.steps_per_env, *settings, needed, self.num_envs)
        check_view("init", self.view, layout)
        return layout

    def _view_or_own(self, where: str, view: View | None) -> View:
        if view is None:
            return self.view
        check_hashable_instance(where, "view", view, View, "rp.NStep(3)")
        return view
