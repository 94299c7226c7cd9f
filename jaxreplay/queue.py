"""`Queue`: first in, first out, on the buffer's storage."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxreplay import checks, dispatch
from jaxreplay import state as states
from jaxreplay.backend.bits import zero_unless
from jaxreplay.backend.gather import take
from jaxreplay.backend.reductions import count
from jaxreplay.engine import unweighted
from jaxreplay.records import Batch, Index, PyTree
from jaxreplay.room import require_room
from jaxreplay.state import State
from jaxreplay.storage.append import append
from jaxreplay.storage.intake import AddArguments, cast_and_mask, check_add_arguments, steps_per_row
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.schema import Schema
from jaxreplay.storage.steps import gathered, locate
from jaxreplay.storage.store import Store

_UPKEEP = "a Queue"


@dataclass(frozen=True)
class Queue:
    """Gives each step exactly once, in order per env. Unread steps are never overwritten.

    It has room for both observations of every step, so that `can_add` is exact for any data.

    Args:
        capacity: Unread steps over all envs. Each holds `ceil(capacity / num_envs)`.
        num_envs: `N`, the streams of steps.
        donate: Called eagerly, reuse the old state's memory.

    Example:
        >>> queue = rp.Queue(16, num_envs=2)
        >>> state = queue.extend(queue.init(0), np.arange(8).reshape(4, 2))
        >>> state, batch = queue.pop(state, 2, overlap=1)
        >>> batch.data.tolist(), queue.sizes(state).tolist()
        ([[0, 2, 4], [1, 3, 5]], [2, 2])
    """

    capacity: int
    num_envs: int = 1
    _: KW_ONLY
    donate: bool = True

    def __post_init__(self) -> None:
        checks.settle(
            self,
            capacity=checks.whole("Queue", "capacity", self.capacity),
            num_envs=checks.whole("Queue", "num_envs", self.num_envs),
        )

    @property
    def steps_per_env(self) -> int:
        """Each env's share of the capacity."""
        return -(-self.capacity // self.num_envs)

    def init(self, example: PyTree, *, axis_name: str | None = None) -> State:
        """An empty state, from one record without batch axes. See `Buffer.init`."""
        layout = self._layout(example)
        require_room(_one_env(layout), self.num_envs)
        anchor = states.anchor_of(example, axis_name)
        return dispatch.run(_ENGINE, "init", anchor, layout=layout, num_envs=self.num_envs)

    def add(
        self,
        state: State,
        record: PyTree,
        *,
        mask: ArrayLike | None = None,
        env_ids: ArrayLike | None = None,
        first: ArrayLike | None = None,
    ) -> State:
        """Like `Buffer.add`, for leaves `[N, ...]`. If any env lacks room, nothing is added:
        an eager call raises `ValueError`, and a traced one is counted for `check`."""
        return self._add("add", state, record, mask, env_ids, first)

    def extend(
        self,
        state: State,
        records: PyTree,
        *,
        mask: ArrayLike | None = None,
        env_ids: ArrayLike | None = None,
        first: ArrayLike | None = None,
    ) -> State:
        """Like `add`, for leaves `[T, N, ...]`."""
        return self._add("extend", state, records, mask, env_ids, first)

    def pop(
        self,
        state: State,
        length: int,
        *,
        overlap: int = 0,
        num_envs: int | None = None,
        time_major: bool = False,
    ) -> tuple[State, Batch]:
        """Consumes each env's oldest `length` steps.

        Without enough steps, an eager call raises `ValueError`. A traced one consumes nothing, and
        no row is `valid`.

        Args:
            state: Donated, if the call is eager.
            length: Steps to consume.
            overlap: Further steps to read, which the next `pop` gives again.
            num_envs: Take only this many envs, the fullest, in env order.
            time_major: Give `[length + overlap, envs]`.

        Returns:
            The new state, and a `Batch` whose data is a `Trajectory`, or plain records, of
            `[envs, length + overlap]`. Its `index`, `[envs]`, is each row's first step.
        """
        self._checked("pop", state)
        span, envs = self._request("pop", length, overlap, num_envs)
        if checks.is_eager():
            sizes = states.host_cursor(state).size
            if (ready := int((sizes >= span).sum())) < envs:
                raise ValueError(
                    f"pop: {envs} envs must hold {span} steps, but only {ready} do; the fullest "
                    f"holds {sizes.max()}. Add more, and ask can_pop() first."
                )
        shape = {"length": length, "span": span, "envs": envs, "time_major": time_major}
        return dispatch.run(_ENGINE, "pop", state, donate=self.donate, **shape)

    def can_add(
        self, state: State, steps: ArrayLike = 1, *, env_ids: ArrayLike | None = None
    ) -> Array:
        """Whether every env, or each of `env_ids`, has room for `steps` more."""
        sizes = self.sizes(state)
        if env_ids is not None:
            sizes = sizes.at[jnp.asarray(env_ids)].get(
                mode="fill", fill_value=self.steps_per_env, wrap_negative_indices=False
            )
        return jnp.all(sizes + steps <= self.steps_per_env)

    def can_pop(
        self, state: State, length: int, *, overlap: int = 0, num_envs: int | None = None
    ) -> Array:
        """Whether `pop` with these arguments has enough steps."""
        span, envs = self._request("can_pop", length, overlap, num_envs)
        return count(self.sizes(state) >= span) >= envs

    def sizes(self, state: State) -> Array:
        """`[N]` int32: each env's unread steps."""
        self._checked("sizes", state)
        return dispatch.run(_ENGINE, "sizes", state)

    def size(self, state: State) -> Array:
        """The unread steps in all."""
        return self.sizes(state).sum(dtype=np.int32)

    def clear(self, state: State) -> State:
        """Drops every unread step."""
        self._checked("clear", state)
        return dispatch.run(_ENGINE, "clear", state, donate=self.donate)

    def check(self, state: State) -> None:
        """*Host.* Raises `ValueError` if a traced call refused or left out steps."""
        states.raise_faults(state)

    def nbytes(self, example: PyTree) -> int:
        """*Host.* The memory that `init(example)` would take."""
        return self.num_envs * states.total_bytes(_one_env(self._layout(example)))

    def _layout(self, example: PyTree) -> Layout:
        return Layout.of(Schema.of(example), self.steps_per_env, mean_episode_length=1)

    def _checked(self, where: str, state: State) -> None:
        states.require_own(where, state, self.num_envs, self.steps_per_env, _UPKEEP)

    def _request(self, where: str, length: int, overlap: int, envs: int | None) -> tuple[int, int]:
        span = checks.whole(where, "length", length) + checks.whole(where, "overlap", overlap, 0)
        envs = self.num_envs if envs is None else checks.whole(where, "num_envs", envs)
        checks.in_range(where, "num_envs", envs, 1, self.num_envs)
        if span > self.steps_per_env:
            raise ValueError(
                f"{where}: length + overlap is {span}, but each env holds {self.steps_per_env}, "
                "its share of the capacity. Raise the capacity."
            )
        return span, envs

    def _add(self, where: str, state: State, record: PyTree, *rows: Any) -> State:
        self._checked(where, state)
        given, time_axis = check_add_arguments(where, state.store, record, *rows)
        if checks.is_eager():
            steps, ids = steps_per_row(given, time_axis), given.env_ids
            env = np.arange(self.num_envs) if ids is None else np.where(steps > 0, ids, 0)
            room = self.steps_per_env - states.host_cursor(state).size[env]
            if (full := np.flatnonzero(steps > room)).size:
                raise ValueError(
                    f"{where}: the queue is full. Env {env[full[0]]} has room for {room[full[0]]} "
                    f"steps, not {steps[full[0]]}, so nothing was added. Call pop() first."
                )
        return dispatch.run(_ENGINE, "add", state, given, donate=self.donate, time_axis=time_axis)


class _Engine:
    """The queue's calls as pure functions. A step is unread for as long as it is held."""

    def init(self, anchor: Array | None, *, layout: Layout, num_envs: int) -> State:
        store = Store.empty(layout, num_envs, states.zeros_beside(anchor))
        return states.tagged(State(store, None, None, _UPKEEP), "init")

    def add(self, state: State, given: AddArguments, *, time_axis: int | None) -> State:
        store, new = cast_and_mask(state.store, given, time_axis)
        shape = new.leaves[0].shape[:2]
        if 0 in shape:
            return state
        valid = jnp.ones(shape, bool) if new.valid is None else new.valid
        size = store.cursor.size if new.env is None else take(store.cursor.size, new.env)
        full = (size + count(valid, axis=0) > store.layout.capacity).any()
        store = store.with_fault("refused_steps", count(valid & full))
        store, _ = append(store, new._replace(valid=valid & ~full))
        return states.tagged(state.replace(store=store), "add")

    def pop(
        self, state: State, *, length: int, span: int, envs: int, time_major: bool
    ) -> tuple[State, Batch]:
        store, cursor = state.store, state.store.cursor
        env = store.envs if envs == store.num_envs else jnp.sort(lax.top_k(cursor.size, envs)[1])
        chosen = store.cursor_of(env)
        valid = jnp.broadcast_to((chosen.size >= span).all(), env.shape)
        index = Index(env, chosen.tail)
        steps = locate(store, index, valid)
        data = steps.window(span).sequence(time_major)
        size = cursor.size.at[env].add(zero_unless(valid, jnp.full_like(env, -length)))
        state = state.replace(store=store.with_cursor(size=size))
        reads = [*gathered(steps), *jax.tree.leaves(data)]
        return states.waiting_for(state, reads), unweighted(data, index, valid)

    def sizes(self, state: State) -> Array:
        return state.store.cursor.size

    def clear(self, state: State) -> State:
        return state.replace(store=state.store.cleared())


_ENGINE = _Engine()


def _one_env(layout: Layout) -> State:
    return jax.eval_shape(lambda: _ENGINE.init(None, layout=layout, num_envs=1))
