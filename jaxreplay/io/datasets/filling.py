"""Plans where a dataset's episodes go, and adds them to a new state or a `ReplayLike`."""

import contextlib
import dataclasses
import functools
import heapq
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.backend.memory import total_bytes
from jaxreplay.buffer import Buffer
from jaxreplay.io import streams
from jaxreplay.io.datasets.columns import StepBlock, dataset_error
from jaxreplay.records import PyTree, Transition
from jaxreplay.storage.layout import Layout
from jaxreplay.validation.casting import to_stored
from jaxreplay.validation.records import record_leaves
from jaxreplay.validation.schema import Leaf, Schema
from jaxreplay.views.base import least_capacity

_WHERE = "load_dataset"


class FillPlan:
    """What the first pass learns: the record's schema, each episode's env, and the space needed."""

    def __init__(self, draft: Buffer, example: Transition | None) -> None:
        self._draft, self._example = draft, example
        self._schema: Schema | None = None
        self._splits: tuple[Any, ...] = ()
        self.total = 0
        self._episode_starts: list[np.ndarray] = []
        """The number of each episode's first step."""
        self._unshared_before: list[np.ndarray] = []
        """For each episode, how many earlier observations share no frames with the one before."""
        self._unshared = 0
        self._newest_stacks: dict[int, np.ndarray] = {}
        """By leaf, the last `obs` of the block before."""

    def count(self, block: StepBlock) -> None:
        """Checks a block of the first pass, and counts its steps and episodes."""
        if self._schema is None:
            self._schema = self._schema_for(block.steps)
        is_unshared = self._find_unshared(self._schema, self.stored_leaves(block))
        if self._schema.lacks_next_obs:
            is_unshared &= ~block.first  # That observation is counted already.
        firsts, counts = np.flatnonzero(block.first), block.first.astype(int) + is_unshared
        self._episode_starts.append(self.total + firsts)
        self._unshared_before.append(self._unshared + (np.cumsum(counts) - counts)[firsts])
        self.total += len(counts)
        self._unshared += int(counts.sum())

    def _schema_for(self, steps: Transition) -> Schema:
        if self._example is None:
            return Schema.of(jax.tree.map(lambda x: x[0], steps))
        example = Schema.of(self._example).example()
        return Schema.of(example.replace(next_obs=None) if steps.next_obs is None else example)

    def _find_unshared(self, schema: Schema, leaves: list[np.ndarray]) -> np.ndarray:
        """`[T]`: where a step's newest stack is not the one before it, moved on by a frame."""
        is_unshared = np.zeros(len(leaves[0]), bool)
        self._splits = self._splits or Layout.of(schema, 1, self._draft.frame_stack).splits
        for number, (i, split) in enumerate(zip(schema.under("obs"), self._splits, strict=True)):
            if split.depth == 1:
                continue
            if schema.lacks_next_obs:
                before = self._newest_stacks.get(i, leaves[i][:1])
                pair = np.concatenate([before, leaves[i][:-1]]), leaves[i]
                self._newest_stacks[i] = leaves[i][-1:].copy()
            else:
                pair = leaves[i], leaves[schema.under("next_obs")[number]]
            stacks: Any = (split.frames(x, is_unshared.shape) for x in pair)  # type: ignore[arg-type]
            is_unshared |= streams.rows_differ(*map(np.asarray, split.overlap(*stacks)))
        return is_unshared

    def stored_leaves(self, block: StepBlock) -> list[np.ndarray]:
        """Returns the block's leaves, in the shapes and dtypes to be stored."""
        assert self._schema is not None
        schema = self._schema
        steps = block.steps.replace(
            next_obs=self._stored_next_obs(schema, block),
            env_discount=_stored_discount(schema, block),
        )
        if self._example is None and jax.tree.structure(steps) != schema.structure:
            _require_same_fields(block.label, steps, schema)
        values = record_leaves(f"{_WHERE}: in {block.label}", schema, steps)
        return [self._cast(block.label, *pair) for pair in zip(schema.leaves, values, strict=True)]

    def _stored_next_obs(self, schema: Schema, block: StepBlock) -> PyTree:
        if self._example is not None and self._example.next_obs is None:
            return None
        if (block.steps.next_obs is None) != schema.lacks_next_obs:
            here, before = ("there", "missing") if schema.lacks_next_obs else ("missing", "there")
            raise dataset_error(
                block.label,
                f"the final observations are {here}, but in the first episode they are {before}. "
                "Pass final_obs='missing' to store none, or load the two into separate buffers.",
            )
        return block.steps.next_obs

    def _cast(self, label: str, leaf: Leaf, x: PyTree) -> np.ndarray:
        shape: Any = x.shape[1:] if isinstance(x, np.ndarray) else type(x).__name__
        if isinstance(shape, str) or _squeezed(shape) != _squeezed(leaf.shape):
            other = "the example" if self._example is not None else "the first episode"
            raise dataset_error(
                label, f"record{leaf.path} has shape {shape} per step, but {leaf.shape} in {other}."
            )
        x = x.reshape(len(x), *leaf.shape)
        if x.dtype == leaf.dtype:
            return x
        name = f"{_WHERE}: in {label}, record{leaf.path}"
        rounds = self._example is not None and jnp.issubdtype(x.dtype, jnp.floating)
        fix = "Pass an example= with a dtype that holds it."
        return to_stored(name, x, leaf.dtype, fix, exact=not rounds)

    def finish(self) -> Schema:
        """Ends the first pass, and returns the schema of the records to store."""
        if self._schema is None or not self.total:
            raise ValueError(f"{_WHERE}: the dataset has no complete steps. Check the source.")
        return self._schema

    @functools.cached_property
    def _starts(self) -> np.ndarray:
        return np.concatenate(self._episode_starts)

    @functools.cached_property
    def _envs(self) -> np.ndarray:
        """The env of each episode: whichever has the fewest steps so far."""
        lengths, count = np.diff(self._starts, append=self.total), self._draft.num_envs
        if count == 1:
            return np.zeros(len(lengths), np.int32)
        heap = list(range(count))  # Each entry is steps * count + env.
        taken = (heapq.heapreplace(heap, heap[0] + x) for x in (lengths * count).tolist())
        return (np.fromiter(taken, np.int64, len(lengths)) % count).astype(np.int32)

    def envs_of(self, start: int, stop: int) -> np.ndarray:
        """The env of each step in a range."""
        return self._envs[np.searchsorted(self._starts, np.arange(start, stop), "right") - 1]

    @functools.cached_property
    def steps_per_env(self) -> np.ndarray:
        lengths = np.diff(self._starts, append=self.total)
        return np.bincount(self._envs, lengths, self._draft.num_envs).astype(int)

    def mean_episode_length(self, capacity_per_env: int) -> float:
        """Returns the setting with which each env keeps its newest `capacity_per_env` steps."""
        order = np.argsort(self._envs, kind="stable")
        envs, lengths = self._envs[order], np.diff(self._starts, append=self.total)[order]
        unshared = np.diff(np.concatenate(self._unshared_before), append=self._unshared)[order]
        later_steps = np.cumsum(self.steps_per_env)[envs] - np.cumsum(lengths)
        most = np.bincount(envs, unshared * (later_steps < capacity_per_env)).max()
        return max(100 * capacity_per_env // int(most) / 100, 0.5)

    def buffer(self, capacity: int | None) -> Buffer:
        """Returns a buffer that just holds every step, or one of the given `capacity`.

        If that leaves space for new steps, it keeps at least the default for reset observations.
        """
        assert self._schema is not None
        needed = max(int(self.steps_per_env.max()), least_capacity(self._draft.view))
        buffer = dataclasses.replace(
            self._draft, capacity=capacity or needed * self._draft.num_envs
        )
        if buffer.mean_episode_length is not None:
            return buffer
        length = self.mean_episode_length(min(needed, buffer.steps_per_env))
        fitted = dataclasses.replace(buffer, mean_episode_length=length)
        if capacity is None or capacity <= self.total:
            return fitted
        example = self._schema.example()
        return max(buffer, fitted, key=lambda x: x.nbytes(example))


def _require_same_fields(label: str, steps: Transition, schema: Schema) -> None:
    here = {jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(steps)}
    if odd := sorted(here ^ {x.path for x in schema.leaves}):
        has, lacks = ("these steps", "the first episode")[:: 1 if odd[0] in here else -1]
        raise dataset_error(
            label,
            f"record{odd[0]} is in {has}, but not in {lacks}. Leave its column out with ignore=, "
            "or load the two into separate buffers.",
        )


def _stored_discount(schema: Schema, block: StepBlock) -> np.ndarray | None:
    """Adds or removes an `env_discount` to fit the schema, as long as that changes no target."""
    discount, stored = block.steps.env_discount, schema.under("env_discount")
    if stored and discount is None:
        leaf = schema.leaves[stored[0]]
        return np.ones((len(block.first), *leaf.shape), leaf.dtype)
    if stored or discount is None:
        return discount
    if not ((discount.T == 1) | (block.steps.terminated & (discount.T == 0))).all():
        raise ValueError(
            f"{_WHERE}: the dataset has discounts, but the example or first episode has no "
            "env_discount. Add one, or ignore them with columns={'discount': None}."
        )
    return None


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [n for n in shape if n != 1]


_CALLS_PER_COMPILATION = 100
"""About how many calls of `extend` take as long as compiling one."""


class _CallShape(NamedTuple):
    steps: int
    envs: int

    def steps_taken(self, waiting: np.ndarray) -> int:
        """Counts the steps that one call adds, given each env's `waiting` ones, largest first."""
        return int(np.minimum(waiting[: self.envs], self.steps).sum())


class Feeder:
    """Buffers up to two chunks of steps, and passes one at a time to `extend`, as `[T, M]`.

    It uses few distinct shapes, since each one costs a compilation.
    """

    def __init__(self, buffer: Buffer, schema: Schema, extend: Callable[..., None]) -> None:
        self._buffer, self._schema, self._extend_target = buffer, schema, extend
        envs = buffer.num_envs
        self._chunk = streams.chunk_length(total_bytes(schema.leaves), buffer.steps_per_env * envs)
        longest = min(self._chunk, buffer.steps_per_env)
        lengths = {-(-longest // 2**k) for k in range(longest.bit_length() + 1)}
        self._shapes = [_CallShape(x, min(self._chunk // x, envs)) for x in sorted(lengths)[::-1]]
        self._compiled = self._shapes[:1] if envs == 1 else []
        self._wasted_calls = 0.0

        slots = 2 * self._chunk
        self._leaves = [np.zeros((slots, *x.shape), x.dtype) for x in schema.leaves]
        self._first, self._env = np.zeros(slots, bool), np.zeros(slots, np.int32)
        self._free = np.arange(slots)
        self._queue = self._free[:0]
        """The slots that are in use. Each env's come oldest first."""

    def push(self, leaves: list[np.ndarray], first: np.ndarray, env: np.ndarray) -> None:
        """Takes steps `[T, ...]` and the env of each."""
        if self._buffer.num_envs == 1 and len(first) == self._shapes[0].steps:
            self.finish()  # A whole chunk for one env needs no waiting, which saves two copies.
            self._send(
                [x[:, None] for x in leaves], np.ones_like(first)[:, None], env[:1], first[:, None]
            )
            return
        done = 0
        while done < len(first):
            if not len(self._free):
                self._send_oldest()
            slots, self._free = np.split(self._free, [len(first) - done])
            arrays = *self._leaves, self._first, self._env
            for array, x in zip(arrays, (*leaves, first, env), strict=True):
                array[slots] = x[done : done + len(slots)]
            self._queue, done = np.append(self._queue, slots), done + len(slots)

    def finish(self) -> None:
        while len(self._queue):
            self._send_oldest()

    def _send_oldest(self) -> None:
        """Adds the oldest steps of the envs that have the most waiting."""
        queue = self._queue[np.argsort(self._env[self._queue], kind="stable")]
        starts = np.flatnonzero(np.diff(self._env[queue], prepend=-1))
        waiting = np.diff(starts, append=len(queue))
        fullest = np.argsort(-waiting, kind="stable")
        shape = self._shape_for(waiting[fullest])
        starts, waiting = (
            np.pad(x[fullest[: shape.envs]], (0, max(shape.envs - len(x), 0)))
            for x in (starts, waiting)
        )
        time = np.arange(shape.steps)[:, None]
        mask = time < waiting
        places = np.where(mask, starts + time, 0)
        slots = queue[places]
        leaves = [x.take(slots, axis=0) for x in self._leaves]
        self._send(leaves, mask, self._env[slots[0]], self._first[slots])
        self._queue, self._free = np.delete(queue, places[mask]), np.append(self._free, slots[mask])

    def _send(
        self, leaves: list[Any], mask: np.ndarray, envs: np.ndarray, first: np.ndarray
    ) -> None:
        ids = None if self._buffer.num_envs == 1 else envs
        self._extend_target(
            self._schema.structure.unflatten(leaves), mask=mask, env_ids=ids, first=first
        )

    def _shape_for(self, waiting: np.ndarray) -> _CallShape:
        """Picks the best compiled shape, until that has cost as much as compiling a better one."""
        best = max(self._shapes, key=lambda x: x.steps_taken(waiting))
        if self._compiled:
            known = max(self._compiled, key=lambda x: x.steps_taken(waiting))
            share = known.steps_taken(waiting) / best.steps_taken(waiting)
            self._wasted_calls += 1 - share if share < 0.5 else 0
            if self._wasted_calls < _CALLS_PER_COMPILATION:
                return known
        self._compiled.append(best)
        self._wasted_calls = 0
        return best


_LARGE_BYTES = 2**18
"""An array of this size takes longer to copy than `device_put` takes to call."""


@runtime_checkable
class ReplayLike(Protocol):
    """What `load_dataset` needs of `rp.Replay`, which this package cannot import."""

    buffer: Buffer

    def __len__(self) -> int: ...
    def extend(self, records: PyTree, **options: Any) -> None: ...
    def sizes(self) -> Any: ...
    def _all_or_nothing(self) -> contextlib.AbstractContextManager[None]: ...


class NewState:
    """A state that is filled in place."""

    def __init__(self, buffer: Buffer, schema: Schema) -> None:
        self._buffer = dataclasses.replace(buffer, donate=True)
        self.state = self._buffer.init(schema.example())
        self._device = next(iter(jax.tree.leaves(self.state)[0].devices()))

    def extend(self, records: PyTree, **options: Any) -> None:
        """Adds steps whose arrays nothing writes to again."""
        jax.block_until_ready(self.state)  # Or chunks would pile up behind a slower device.
        if self._buffer.num_envs == 1:  # `extend` would copy NumPy arrays.
            with jax.default_device(self._device):
                records = jax.tree.map(
                    lambda x: jax.device_put(x) if x.nbytes > _LARGE_BYTES else x, records
                )
        self.state = self._buffer.extend(self.state, records, **options)

    def sizes(self) -> jax.Array:
        return self._buffer.sizes(self.state)


@contextlib.contextmanager
def extend_all_or_nothing(target: NewState | ReplayLike) -> Iterator[Callable[..., None]]:
    """Yields the function that adds steps. A replay ends up flushed, or on an error empty."""
    if isinstance(target, NewState):
        yield target.extend
        return

    def extend(records: PyTree, **options: Any) -> None:
        len(target)  # It waits for the last chunk, so that they do not pile up.
        target.extend(records, **options)

    with target._all_or_nothing():  # noqa: SLF001
        yield extend
