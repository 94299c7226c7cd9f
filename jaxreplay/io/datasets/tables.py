"""From a table's rows to steps: where its episodes end, and what each action led to."""

import collections
import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay.io import streams
from jaxreplay.io.datasets import columns
from jaxreplay.io.datasets.columns import Column, problem
from jaxreplay.io.limits import require_memory
from jaxreplay.records import PyTree, Transition


@dataclasses.dataclass(frozen=True)
class Options:
    """What `load_dataset` was told about the files."""

    columns: Mapping[str, str | None]
    extras: tuple[str, ...]
    time_limit: float | None
    final_obs: str | None
    first_row: str | None
    depth: int | None
    """The most frames in an observation, if the buffer must hold every step."""


@dataclasses.dataclass
class Findings:
    """What one pass over a dataset has to report."""

    dropped: int = 0
    """Steps with no final observation."""
    discounts: bool = False
    """Whether a discount said more than the flags do."""
    done_after: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    """The lengths of episodes whose only flag was a `done`."""


class Block(NamedTuple):
    """Consecutive steps, with leaves `[T, ...]`."""

    label: str
    steps: Transition
    first: np.ndarray


class Table:
    """One episode, or the flat columns of many.

    Args:
        label: How messages name it.
        table: Its arrays and groups, by name.
        episode: Whether it is known to end where an episode does.
        exact: Whether a column of `[n, 1]` integers is known to be meant so.
    """

    def __init__(
        self, label: str, table: Mapping[str, Any], options: Options, episode: bool, exact: bool
    ) -> None:
        self._label, self._options = label, options
        self._found = found = columns.find(label, table, options.columns)
        self._extras = {name: columns.named(label, table, name) for name in options.extras}
        reward = found["reward"]
        for role, tree in found.items():
            for column in jax.tree.leaves(tree):
                if role in ("reward", "discount") or (not exact and column.dtype.kind in "iub"):
                    column.squeeze()
        if not jax.tree.leaves(found["obs"]):
            raise problem(label, "the observations are an empty group.")
        self._flagged = bool(found.keys() & {"terminated", "truncated", "done"})

        obs_rows = jax.tree.leaves(found["obs"])[0].length
        longer = "next_obs" not in found and obs_rows == reward.length + 1
        columns.require_length(label, found["obs"], reward, int(longer))
        columns.require_length(label, [x for role, x in found.items() if role != "obs"], reward)
        for column in jax.tree.leaves(self._extras):
            columns.require_length(label, column, reward, longer and column.length == obs_rows)
        self._require_room()

        self._skip = int(not longer and self._opens_with_reset(episode))
        """1 if row 0 holds only the first observation."""
        self._closed = longer or bool(self._skip)
        """Whether the observation after the last step is in `obs`."""
        self._episode = episode or self._closed
        self._length = reward.length - self._skip
        if "next_obs" in found:
            self._require_alike(found["obs"], found["next_obs"])

    def _require_room(self) -> None:
        found, depth = self._found, self._options.depth
        obs, action = (
            sum(x.row_bytes for x in jax.tree.leaves(found[k])) for k in ("obs", "action")
        )
        rows = found["reward"].length
        self._row_bytes = sum(x.row_bytes for x in jax.tree.leaves((found, self._extras)))
        size = rows * (16 + (0 if depth is None else obs // depth + action)) + self._row_bytes
        fix = "Check the file, or pass frame_stack= or a smaller capacity=."
        require_memory("load_dataset", f"the {rows:,} rows of {self._label}", size, fix)

    def _require_alike(self, obs: PyTree, next_obs: PyTree) -> None:
        shapes = [jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", x) for x in (obs, next_obs)]
        if shapes[0] != shapes[1]:
            raise problem(
                self._label,
                f"the observations are {shapes[0]}, but the next ones are {shapes[1]}. "
                "Correct them, or ignore the next ones with columns={'next_obs': None}.",
            )

    def _opens_with_reset(self, episode: bool) -> bool:
        found, told = self._found, self._options.first_row
        if "next_obs" in found or not found["reward"].length:
            return False
        if told is not None:
            return told == "reset"
        if "discount" in found and (episode or not self._flagged):
            if not np.nan_to_num(found["reward"].read(0, 1)).any():
                return True
        elif self._flagged or not episode:
            return False
        raise problem(
            self._label,
            "there are as many observations as actions, so row 0 could be a step or only the "
            "first observation. Pass first_row='step' or first_row='reset'.",
        )

    def _flags(self, findings: Findings) -> tuple[np.ndarray, np.ndarray]:
        """`terminated` and `truncated`, as far as the columns and the time limit tell."""
        found, limit = self._found, self._options.time_limit
        terminated, truncated, done = (
            found[role].flags()[self._skip :] if role in found else np.zeros(self._length, bool)
            for role in ("terminated", "truncated", "done")
        )
        if "terminated" in found:
            truncated = truncated | (done & ~terminated)
        elif "done" in found:
            # Either every end is `done`, or only the terminations are.
            terminated = done & ~truncated if done[truncated].all() else done
        elif "discount" in found:
            discount = found["discount"].read(self._skip, self._skip + self._length)
            terminated = ~discount.any(axis=tuple(range(1, discount.ndim)))

        if self._closed and (early := np.flatnonzero((terminated | truncated)[:-1])).size:
            raise problem(
                self._label,
                f"there is one more observation than steps, as for one episode, but an episode "
                f"ends in row {early[0] + self._skip}. If the columns are of unequal length, trim "
                "them. Otherwise pass the episodes as a list of dicts.",
            )
        only_done = "done" in found and not found.keys() & {"terminated", "truncated"}
        ends = np.flatnonzero(terminated | truncated)
        if limit is None and only_done:
            findings.done_after.update(np.diff(ends, prepend=-1).tolist())
        elif limit is not None and limit < math.inf:
            starts = np.zeros(self._length + 1, np.int64)
            starts[ends + 1] = ends + 1
            age = np.arange(1, self._length + 1) - np.maximum.accumulate(starts[:-1])
            late = age % limit == 0
            terminated = terminated & ~late if only_done else terminated
            truncated = truncated | (late & ~terminated)
        elif limit is None and not (
            self._episode or found.keys() & {"truncated", "done", "next_obs"}
        ):
            raise problem(
                self._label,
                "there are no timeouts and no next observations, so nothing shows where a time "
                "limit ended an episode. Pass time_limit= with the env's most steps per episode, "
                "or time_limit=math.inf if it has none.",
            )
        return terminated, truncated

    def blocks(self, findings: Findings) -> Iterator[Block]:
        """The steps in order. An episode that stops with no flag is marked as truncated."""
        if self._length <= 0:
            return
        terminated, truncated = self._flags(findings)
        stored = "next_obs" in self._found
        late = truncated & ~terminated
        late[-1] = not terminated[-1]
        # Steps whose `next_obs` the table lacks.
        lost = late & (self._options.final_obs == "missing" if stored else not self._closed)
        if stored and not truncated[-1]:
            lost[-1] = False
        findings.dropped += int(lost.sum())
        truncated = truncated | (np.append(lost[1:], True) & ~terminated)

        ended, timeouts, continued = True, 0, 0
        length = streams.chunk_length(2 * self._row_bytes)
        for start in range(0, self._length, length):
            stop = min(start + length, self._length)
            steps, breaks = self._read(start, stop, terminated[start:stop])
            # The last row of all has none after it to compare with.
            limits = late[start : min(stop, self._length - 1)]
            timeouts += int(limits.sum())
            continued += int((limits & ~breaks[: len(limits)]).sum())
            steps = steps.replace(truncated=truncated[start:stop] | (breaks & ~steps.terminated))
            if (discount := steps.env_discount) is not None:
                plain = (discount.T == 1) | (steps.terminated & (discount.T == 0))
                findings.discounts |= not plain.all()
            ends = steps.terminated | steps.truncated | lost[start:stop]
            first, ended = np.append(ended, ends[:-1]), ends[-1]
            if not (kept := ~lost[start:stop]).all():
                steps, first = jax.tree.map(lambda x: x[kept], (steps, first))
            if len(first):
                yield Block(self._label, steps, first)
        if stored and self._options.final_obs is None and 0 < timeouts == continued:
            raise problem(
                self._label,
                "the next observation at every time limit equals the following episode's first, "
                "so the final ones may be missing. Pass final_obs='missing' to drop those steps, "
                "or final_obs='stored' if the env was not reset there.",
            )

    def _read(self, start: int, stop: int, terminated: np.ndarray) -> tuple[Transition, np.ndarray]:
        """Reads rows as transitions, and marks where the next `obs` is not `next_obs`."""
        found, count = self._found, stop - start
        seen = columns.read(found["obs"], start, stop + 1)
        obs, later = streams.slice_leaves(seen, 0, count), streams.slice_leaves(seen, 1, None)
        breaks = np.zeros(count, bool)
        if "next_obs" in found:
            next_obs = columns.read(found["next_obs"], start, stop)
            for a, b in zip(jax.tree.leaves(next_obs), jax.tree.leaves(later), strict=True):
                breaks[: len(b)] |= streams.rows_differ(a[: len(b)], b)
        elif self._closed:
            next_obs = later
        else:
            # No target uses what follows a termination, but it must not be another episode's.
            row = np.minimum(np.arange(count) + ~terminated, self._length - start - 1)
            next_obs = jax.tree.map(lambda x: x[row], seen)

        def column(tree: PyTree) -> Any:
            return columns.read(tree, start + self._skip, stop + self._skip)

        def floats(values: Column | None) -> Any:
            x = column(values)
            return x if x is None or x.dtype.kind == "f" else x.astype(np.float32)

        steps = Transition(
            obs,
            column(found["action"]),
            floats(found["reward"]),
            terminated,
            None,
            next_obs,
            extras=column(self._extras) or None,
            env_discount=floats(found.get("discount")),
        )
        return steps, breaks
