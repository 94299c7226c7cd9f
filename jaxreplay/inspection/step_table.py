"""Copies rewards, flags and priorities to the host, as a table. Observations stay on the device."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay.backend.bits import zero_unless
from jaxreplay.core.sampler_hooks import held_slots
from jaxreplay.core.scanning import scan_steps
from jaxreplay.core.setup import Setup
from jaxreplay.core.state import State, host_cursor
from jaxreplay.records import POSITION_MASK, Index
from jaxreplay.samplers.base import Pool, Sampler
from jaxreplay.storage.steps import Steps
from jaxreplay.validation.arguments import check_key
from jaxreplay.validation.settings import check_choice, check_float

_CHUNK_STEPS = 2**17
"""Bounds the device memory used for reading, since the buffer may nearly fill it."""


class EpisodeSpans(NamedTuple):
    """The `[E]` episodes that have a step in the buffer, by env, oldest first."""

    env: np.ndarray
    start: np.ndarray
    """The rank of its oldest stored step."""
    length: np.ndarray
    """How many of its steps are stored."""
    has_first_step: np.ndarray
    """Whether its first step has not been evicted."""
    end: np.ndarray
    """One of `ENDS`, as its number."""

    @property
    def is_complete(self) -> np.ndarray:
        """Whether it has ended, and all its steps are stored."""
        return self.has_first_step & (self.end != OPEN)


ENDS = ("terminated", "truncated", "cut", "open")
TERMINATED, TRUNCATED, CUT, OPEN = range(4)


@dataclasses.dataclass(frozen=True, eq=False)
class StepTable:
    """Columns of `[N, K]`, by env and rank: 0 is an env's oldest step, and `K` the largest size."""

    cursor: Any
    """A `Cursor` of NumPy columns."""
    stored: np.ndarray
    drawable: np.ndarray
    """Whether the buffer's view can be sampled at this step, and the step is not hidden."""
    mass: np.ndarray | None = None
    """Proportional to its probability. This and `priority` are None if the sampler has none."""
    priority: np.ndarray | None = None
    first: np.ndarray | None = None
    terminated: np.ndarray | None = None
    truncated: np.ndarray | None = None
    reward: np.ndarray | None = None
    """With its trailing axes, and 0 for an agent that is not active."""

    @functools.cached_property
    def spans(self) -> EpisodeSpans:
        """The episodes. Only for transitions."""
        assert self.first is not None and self.terminated is not None and self.truncated is not None
        starts_episode = self.first.copy()
        starts_episode[:, 0] = self.stored[:, 0]
        env, start = np.nonzero(starts_episode)
        newest = env != np.append(env[1:], -1)
        last = np.where(newest, self.cursor.size[env], np.roll(start, -1)) - 1
        endings = [self.terminated[env, last], self.truncated[env, last], ~newest]
        end = np.select(endings, [TERMINATED, TRUNCATED, CUT], OPEN)
        return EpisodeSpans(env, start, last + 1 - start, self.first[env, start], end)

    def index(self, env: Any, rank: Any) -> Index:
        """Returns the index of the steps at `rank` of `env`, which broadcast."""
        position = (self.cursor.tail[env] + np.asarray(rank)) & POSITION_MASK
        return Index(*(x.astype(np.int32) for x in np.broadcast_arrays(env, position)))

    @functools.cached_property
    def returns(self) -> np.ndarray:
        """`[E, ...]` float64: the sum of the rewards of each episode that is `is_complete`."""
        assert self.reward is not None
        length = self.spans.length
        with np.errstate(invalid="ignore"):  # Stored infinities may cancel.
            sums = np.add.reduceat(
                self.reward[self.stored], np.cumsum(length) - length, dtype=float
            )
        return sums[self.spans.is_complete]

    def episode_table(self) -> dict[str, np.ndarray]:
        """Returns columns of `[E]` for the episodes that are `is_complete`: see `Summary`."""
        env, start, length, _, end = (x[self.spans.is_complete] for x in self.spans)
        returns, parts = self.returns, self.returns.shape[1:]
        with np.errstate(invalid="ignore"):
            mean = returns.mean(tuple(range(1, returns.ndim)))
        return {
            **vars(self.index(env, start)),
            "length": length,
            "age": self.cursor.size[env] - start - length,
            "end": np.array(ENDS, object)[end],
            "return": mean,
            **{f"return{list(part)}": returns[:, *part] for part in np.ndindex(parts) if part},
        }


def read_step_table(where: str, setup: Setup, state: State) -> StepTable:
    """Reads a `StepTable` of the state. With several processes, all must call it."""
    schema, cursor = setup.check_state_on_host(where, state), host_cursor(state)
    stored = np.arange(max(int(cursor.size.max()), 1)) < np.asarray(cursor.size)[:, None]
    reader = _read_episode_columns if schema.episodic else _read_sampler_columns
    chunks = list(scan_steps(where, setup, state, reader, _CHUNK_STEPS))
    columns = {}
    for name, first in chunks[0].items():
        if first is not None:
            columns[name] = np.zeros(stored.shape + first.shape[1:], first.dtype)
            columns[name][stored] = np.concatenate([chunk[name] for chunk in chunks])
    return StepTable(cursor, stored, **columns)


def _read_sampler_columns(sampler: Sampler, pool: Pool, index: Index, steps: Steps) -> Any:
    return {
        "drawable": pool.allows(index),
        "mass": sampler.read_masses(pool, held_slots(pool, steps)),
        "priority": sampler.read_priorities(pool, held_slots(pool, steps)),
    }


def _read_episode_columns(sampler: Sampler, pool: Pool, index: Index, steps: Steps) -> Any:
    reward, active = steps.field("reward"), steps.field("active")
    reward = reward if reward.dtype == np.float64 else reward.astype(jnp.float32)
    return _read_sampler_columns(sampler, pool, index, steps) | {
        "first": steps.first,
        "terminated": steps.field("terminated"),
        "truncated": steps.field("truncated"),
        "reward": reward if active is None else zero_unless(active, reward),
    }


def split_stored_steps(
    setup: Setup, state: State, key: Array, fraction: float, by: str
) -> tuple[Index, Index]:
    """Returns the rest, and a held-out `fraction` of episodes or steps; by env, oldest first."""
    setup.check_state_on_host("split", state)
    check_key("split", key)
    fraction = check_float("split", "fraction", fraction, 0, 1)
    check_choice("split", "by", by, ("episode", "step"))
    table = read_step_table("split", setup, state)
    if not table.stored.any():
        raise ValueError("split: the buffer is empty. Add steps first.")
    if not table.drawable.any():
        raise ValueError(
            f"split: the buffer holds {table.stored.sum()} steps, but {setup.view} with "
            f"{setup.sampler} can sample none of them. Add more."
        )
    index = table.index(*np.nonzero(table.drawable))
    group = np.arange(len(index))
    if by == "episode":
        state.store.layout.schema.require_episodes('split: by="episode"')
        episode = np.repeat(np.arange(len(table.spans.length)), table.spans.length)
        group = np.unique(episode[table.drawable[table.stored]], return_inverse=True)[1]
    groups = int(group[-1]) + 1
    chosen = round(fraction * groups)
    if 0 < fraction < 1:
        if groups < 2:
            raise ValueError(
                f"split: the buffer holds a single {by} to sample, which cannot be in both parts. "
                'Add more, or pass by="step".'
            )
        chosen = min(max(chosen, 1), groups - 1)
    order = np.random.default_rng(np.array(jax.random.bits(key, (4,)))).permutation(groups)
    is_held_out = order[group] < chosen
    rest, held_out = (
        Index(jnp.asarray(index.env[part]), jnp.asarray(index.position[part]))
        for part in (~is_held_out, is_held_out)
    )
    return rest, held_out
