"""`Queue`: first in, first out, on the buffer's storage."""

from dataclasses import KW_ONLY, dataclass

from jax import Array
from jax.typing import ArrayLike

from jaxreplay.backend.tracing import is_eager
from jaxreplay.core import calls
from jaxreplay.core.base import BufferOrQueue
from jaxreplay.core.setup import Setup
from jaxreplay.core.state import Kind, State, host_cursor
from jaxreplay.inspection.check import raise_faults
from jaxreplay.records import Batch, PyTree
from jaxreplay.samplers.uniform import Uniform
from jaxreplay.storage.layout import Layout
from jaxreplay.validation.arguments import env_ids_from_host
from jaxreplay.validation.schema import Schema
from jaxreplay.validation.settings import check_int, check_range
from jaxreplay.views.base import AsAdded


@dataclass(frozen=True)
class Queue(BufferOrQueue):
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

    _: KW_ONLY
    donate: bool = True

    def add(
        self,
        state: State,
        record: PyTree,
        *,
        mask: ArrayLike | None = None,
        env_ids: ArrayLike | None = None,
        first: ArrayLike | None = None,
    ) -> State:
        """Adds one step per env, as `Buffer.add` does. If any env lacks room, nothing is added:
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
        """Adds `T` steps per env, from leaves `[T, N, ...]`: all of them, or none."""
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
        span, envs = self._span_and_envs("pop", length, overlap, num_envs)
        if is_eager():
            self._setup.check_state_on_host("pop", state)
            sizes = host_cursor(state).size
            if (ready := int((sizes >= span).sum())) < envs:
                raise ValueError(
                    f"pop: {envs} envs must hold {span} steps, but only {ready} do; the fullest "
                    f"holds {sizes.max()}. Add more, and ask can_pop() first."
                )
        return calls.pop(
            self._setup, state, length=length, span=span, envs=envs, time_major=time_major
        )

    def can_add(
        self, state: State, steps: ArrayLike = 1, *, env_ids: ArrayLike | None = None
    ) -> Array:
        """Returns whether every env, or each of `env_ids`, has room for `steps` more."""
        return calls.can_add(self._setup, state, steps, env_ids_from_host("can_add", env_ids))

    def can_pop(
        self, state: State, length: int, *, overlap: int = 0, num_envs: int | None = None
    ) -> Array:
        """Returns whether `pop` with these arguments has enough steps."""
        span, envs = self._span_and_envs("can_pop", length, overlap, num_envs)
        return calls.can_pop(self._setup, state, span=span, envs=envs)

    def check(self, state: State) -> None:
        """*Host.* Raises `ValueError` if a traced call refused or left out steps, or if an env's
        resets were stored as steps or as the `next_obs` of time limits."""
        raise_faults(state)

    def _make_setup(self) -> Setup:
        return Setup(
            AsAdded(), Uniform(), self.num_envs, self.steps_per_env, self.donate, kind=Kind.QUEUE
        )

    def _layout(self, example: PyTree) -> Layout:
        return Layout.of(Schema.of(example), self.steps_per_env, mean_episode_length=1)

    def _span_and_envs(
        self, where: str, length: int, overlap: int, envs: int | None
    ) -> tuple[int, int]:
        span = check_int(where, "length", length) + check_int(where, "overlap", overlap, 0)
        envs = self.num_envs if envs is None else check_int(where, "num_envs", envs)
        check_range(where, "num_envs", envs, 1, self.num_envs)
        if span > self.steps_per_env:
            raise ValueError(
                f"{where}: length + overlap is {span}, but each env holds {self.steps_per_env}, "
                "its share of the capacity. Raise the capacity."
            )
        return span, envs
