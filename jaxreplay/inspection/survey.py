"""Brings a few numbers per stored step to the host. Observations stay where they are."""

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

_STEPS_AT_ONCE = 2**17
"""Bounds the device memory that a survey needs beside a buffer that may nearly fill it."""


class EpisodeSpans(NamedTuple):
    """The `[E]` episodes that have a step in the buffer, by env, oldest first."""

    env: np.ndarray
    start: np.ndarray
    """The rank of its oldest held step."""
    length: np.ndarray
    """Its held steps."""
    begun: np.ndarray
    """Its first step is held."""
    end: np.ndarray
    """One of `ENDS`, as its number."""

    @property
    def whole(self) -> np.ndarray:
        """It has ended, and all its steps are held."""
        return self.begun & (self.end != OPEN)


ENDS = ("terminated", "truncated", "cut", "open")
TERMINATED, TRUNCATED, CUT, OPEN = range(4)


@dataclasses.dataclass(frozen=True, eq=False)
class Survey:
    """Columns of `[N, K]`, by env and rank: 0 is an env's oldest step, and `K` the largest size."""

    cursor: Any
    """A `Cursor` of NumPy columns."""
    held: np.ndarray
    drawable: np.ndarray
    """The buffer's view can be drawn at this step, and it is not hidden."""
    mass: np.ndarray | None = None
    """The step's relative chance. This and `priority` are None if the sampler keeps none."""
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
        opens = self.first.copy()
        opens[:, 0] = self.held[:, 0]
        env, start = np.nonzero(opens)
        newest = env != np.append(env[1:], -1)
        last = np.where(newest, self.cursor.size[env], np.roll(start, -1)) - 1
        endings = [self.terminated[env, last], self.truncated[env, last], ~newest]
        end = np.select(endings, [TERMINATED, TRUNCATED, CUT], OPEN)
        return EpisodeSpans(env, start, last + 1 - start, self.first[env, start], end)

    def index(self, env: Any, rank: Any) -> Index:
        """The steps at `rank` of `env`, which broadcast."""
        position = (self.cursor.tail[env] + np.asarray(rank)) & POSITION_MASK
        return Index(*(x.astype(np.int32) for x in np.broadcast_arrays(env, position)))

    @functools.cached_property
    def returns(self) -> np.ndarray:
        """`[E, ...]` float64: the sum of the rewards of each episode that is `whole`."""
        assert self.reward is not None
        length = self.spans.length
        with np.errstate(invalid="ignore"):  # Stored infinities may cancel.
            sums = np.add.reduceat(self.reward[self.held], np.cumsum(length) - length, dtype=float)
        return sums[self.spans.whole]

    def episode_table(self) -> dict[str, np.ndarray]:
        """Columns of `[E]` for the episodes that are `whole`: see `Summary`."""
        env, start, length, _, end = (x[self.spans.whole] for x in self.spans)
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


def survey(where: str, setup: Setup, state: State) -> Survey:
    """Reads a `Survey` of the state. With several processes, all must call it."""
    schema, cursor = setup.check_state_on_host(where, state), host_cursor(state)
    held = np.arange(max(int(cursor.size.max()), 1)) < np.asarray(cursor.size)[:, None]
    reader = _read_episode_columns if schema.episodic else _read_sampler_columns
    chunks = list(scan_steps(where, setup, state, reader, _STEPS_AT_ONCE))
    columns = {}
    for name, first in chunks[0].items():
        if first is not None:
            columns[name] = np.zeros(held.shape + first.shape[1:], first.dtype)
            columns[name][held] = np.concatenate([chunk[name] for chunk in chunks])
    return Survey(cursor, held, **columns)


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


# Splits the stored steps into a training and a held-out part.


def split_held_steps(
    setup: Setup, state: State, key: Array, fraction: float, by: str
) -> tuple[Index, Index]:
    """Returns the rest, and a random `fraction` of the episodes or steps; by env, oldest first."""
    setup.check_state_on_host("split", state)
    check_key("split", key)
    fraction = check_float("split", "fraction", fraction, 0, 1)
    check_choice("split", "by", by, ("episode", "step"))
    layout, cursor = state.store.layout, host_cursor(state)
    env, rank = np.nonzero(np.arange(layout.capacity) < np.asarray(cursor.size)[:, None])
    if env.size == 0:
        raise ValueError("split: the buffer is empty. Add steps first.")
    position = (cursor.tail[env] + rank) & POSITION_MASK
    group = np.arange(env.size)
    if by == "episode":
        layout.schema.require_episodes('split: by="episode"')
        lengths = survey("split", setup, state).spans.length
        group = np.repeat(np.arange(len(lengths)), lengths)
    groups = int(group[-1]) + 1
    chosen = round(fraction * groups)
    if 0 < fraction < 1:
        if groups < 2:
            raise ValueError(
                f"split: the buffer holds a single {by}, which cannot be in both parts. "
                'Add more, or pass by="step".'
            )
        chosen = min(max(chosen, 1), groups - 1)
    order = np.random.default_rng(np.array(jax.random.bits(key, (4,)))).permutation(groups)
    out = order[group] < chosen
    rest, held = (
        Index(jnp.asarray(env[part], jnp.int32), jnp.asarray(position[part], jnp.int32))
        for part in (~out, out)
    )
    return rest, held
