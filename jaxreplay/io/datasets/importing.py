"""`load_dataset`: one pass checks and measures the data, and a second fills the buffer."""

import dataclasses
import itertools
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.backend.memory import to_host
from jaxreplay.buffer import Buffer
from jaxreplay.core.state import State
from jaxreplay.io import streams
from jaxreplay.io.datasets import sources
from jaxreplay.io.datasets.columns import NAMES, problem
from jaxreplay.io.datasets.tables import Block, Findings, Options
from jaxreplay.records import PyTree, Transition
from jaxreplay.storage.layout import Layout
from jaxreplay.validation.casting import cast_losslessly
from jaxreplay.validation.optional import require
from jaxreplay.validation.records import record_leaves
from jaxreplay.validation.schema import Leaf, Schema
from jaxreplay.validation.settings import check_choice, check_int

_WHERE = "load_dataset"


def load_dataset(
    source: Any,
    buffer: Buffer | None = None,
    *,
    example: Transition | None = None,
    columns: Mapping[str, str | None] | None = None,
    extras: Sequence[str] = (),
    time_limit: float | None = None,
    final_obs: Literal["stored", "missing"] | None = None,
    first_row: Literal["step", "reset"] | None = None,
    progress: bool | None = None,
    **settings: Any,
) -> tuple[Buffer, State]:
    """*Host.* A buffer of `Transition`s, sized to fit an offline dataset and filled with it.

    A step that a time limit ended, and whose final observation the file lacks, is dropped with a
    warning. If a file is ambiguous, the error names the argument that settles it.

    Args:
        source: The path of an HDF5 or `.npz` file of flat columns, or a dict of them; a folder
            with one `.npz` file per episode; a Minari dataset, its id or its folder; or an
            iterable of episodes, each a dict of columns or a `Transition` of `[T, ...]`.
        buffer: Fill this, such as a sharded one, and not one that is sized to fit.
        example: One `Transition` with the dtypes and shapes to store, such as an online buffer's.
        columns: Names that are not the usual ones, such as `{"obs": "sensors/pixels"}`, by role:
            `obs`, `action`, `reward`, `next_obs`, `terminated`, `truncated`, `done` or `discount`.
            None ignores a column.
        extras: Further columns to keep in `extras`, such as `["infos/qpos"]`.
        time_limit: The env's most steps per episode, or `math.inf`, for a file with no timeouts.
        final_obs: Whether the next observation at a time limit is the true one (`"stored"`) or the
            next episode's first (`"missing"`).
        first_row: Whether an episode's row 0 is a `"step"`, or only the observation of a `"reset"`.
        progress: Show a progress bar. By default, if tqdm is installed and the load is slow.
        **settings: For `Buffer`, such as `view`, `sampler` and `frame_stack`. A `capacity` can
            leave room for more steps. With `num_envs`, the episodes are dealt out evenly.

    Returns:
        The buffer and its state.

    Example:
        >>> episode = {"observations": np.arange(4.0), "actions": [0, 1, 0], "rewards": [0, 0, 1]}
        >>> buffer, state = rp.load_dataset([episode], view=rp.NStep(3))
        >>> buffer.capacity, buffer.read_all(state).data.next_obs.tolist()
        (3, [[1.0, 2.0, 3.0]])
    """
    if buffer is not None and (settings or not isinstance(buffer, Buffer)):
        raise TypeError(f"{_WHERE}: pass either an rp.Buffer, or settings such as view=.")
    for role in columns or {}:
        check_choice(_WHERE, "a key of columns", role, tuple(NAMES))
    check_choice(_WHERE, "final_obs", final_obs, (None, "stored", "missing"))
    check_choice(_WHERE, "first_row", first_row, (None, "step", "reset"))
    if time_limit not in (None, math.inf):
        check_int(_WHERE, "time_limit", time_limit)
    if example is not None:
        Schema.of(example).require_episodes(_WHERE)
    # Made now so that a wrong setting is found before a long read.
    draft = buffer or _buffer(settings, capacity=2**62)
    sized = buffer is not None or "capacity" in settings
    depth = max((stack.depth for stack in jax.tree.leaves(draft.frame_stack)), default=1)
    kept = (extras,) if isinstance(extras, str) else tuple(extras)
    options = Options(
        columns or {}, kept, time_limit, final_obs, first_row, None if sized else depth
    )

    with sources.opened(source, options) as blocks:
        findings, plan = Findings(), _Plan(draft, example)
        for block in _with_progress_bar(blocks(findings), "Checking", None, progress):
            plan.count(block)
        schema = plan.finish(findings)
        buffer = buffer or plan.sized_buffer(settings)
        filler = dataclasses.replace(buffer, donate=True)
        feeder = streams.Feeder(filler, schema, filler.init(schema.example()))
        assigner, total = _EnvAssigner(buffer.num_envs), int(plan.assigner.sizes.sum())
        for block in _with_progress_bar(blocks(Findings()), "Loading", total, progress):
            run = streams.StepRun(plan.conformed(block), block.first)
            for env, start, stop in assigner.assign(block.first):
                feeder.push(env, streams.slice_leaves(run, start, stop))
        state = feeder.flush()
    for message in _warning_messages(findings, total, int(to_host(buffer.sizes(state)).sum())):
        warnings.warn(f"{_WHERE}: {message}", stacklevel=2)
    return buffer, state


class _EnvAssigner:
    """Gives whole episodes to whichever env has the fewest steps."""

    def __init__(self, num_envs: int) -> None:
        self.sizes, self._env = np.zeros(num_envs, np.int64), 0

    def assign(self, first: np.ndarray) -> Iterator[tuple[int, int, int]]:
        starts = np.flatnonzero(first) if len(self.sizes) > 1 else np.zeros(0, int)
        # Very short episodes go in groups, since each change of env costs a call.
        starts = starts[:: 1 + len(starts) // (8 * len(self.sizes))]
        for start, stop in itertools.pairwise(sorted({0, *starts.tolist(), len(first)})):
            if first[start]:
                self._env = int(self.sizes.argmin())
            self.sizes[self._env] += stop - start
            yield self._env, start, stop


class _Plan:
    """What the first pass learns: the records' form, and the room that each env needs."""

    def __init__(self, draft: Buffer, example: Transition | None) -> None:
        self._draft, self._told = draft, example is not None
        self._schema = None if example is None else Schema.of(example)
        self.assigner = _EnvAssigner(draft.num_envs)
        self._whole = np.zeros(draft.num_envs, np.int64)
        """Observations that share no frames with the one before."""

    def count(self, block: Block) -> None:
        if self._schema is None:
            self._schema = Schema.of(jax.tree.map(lambda x: x[0], block.steps))
        schema, leaves = self._schema, self.conformed(block)
        whole = np.zeros_like(block.first)
        splits = Layout.of(schema, 1, self._draft.frame_stack).splits
        for i, j, split in zip(schema.under("obs"), schema.under("next_obs"), splits, strict=True):
            if split.depth > 1:
                stacks: Any = (split.frames(leaves[k], whole.shape) for k in (i, j))  # type: ignore[arg-type]
                whole |= streams.rows_differ(*map(np.asarray, split.overlap(*stacks)))
        for env, start, stop in self.assigner.assign(block.first):
            self._whole[env] += block.first[start:stop].sum() + whole[start:stop].sum()

    def conformed(self, block: Block) -> list[np.ndarray]:
        """The block's leaves, in the shapes and dtypes to be stored."""
        assert self._schema is not None
        schema, steps = self._schema, block.steps
        if not schema.under("env_discount"):
            steps = steps.replace(env_discount=None)
        values = record_leaves(f"{_WHERE}: in {block.label}", schema, steps)
        return [self._cast(block.label, *pair) for pair in zip(schema.leaves, values, strict=True)]

    def _cast(self, label: str, leaf: Leaf, x: PyTree) -> np.ndarray:
        shape = x.shape[1:] if isinstance(x, np.ndarray) else type(x).__name__
        if isinstance(shape, str) or [n for n in shape if n != 1] != [
            n for n in leaf.shape if n != 1
        ]:
            other = "the example" if self._told else "the first episode"
            raise problem(
                label, f"record{leaf.path} has shape {shape} per step, but {leaf.shape} in {other}."
            )
        x = x.reshape(len(x), *leaf.shape)
        if x.dtype == leaf.dtype:
            return x
        if self._told and jnp.issubdtype(leaf.dtype, jnp.floating):
            return x.astype(leaf.dtype)
        fix = "Pass an example= with a dtype that holds it."
        return cast_losslessly(f"{_WHERE}: in {label}, record{leaf.path}", x, leaf.dtype, fix)

    def finish(self, findings: Findings) -> Schema:
        if self._schema is None or not self.assigner.sizes.any():
            raise ValueError(f"{_WHERE}: the dataset has no complete steps. Check the source.")
        if findings.discounts and not self._schema.under("env_discount"):
            raise ValueError(
                f"{_WHERE}: the dataset has discounts, but the example or first episode has no "
                "env_discount. Add one, or ignore them with columns={'discount': None}."
            )
        if not (findings.discounts or self._told):
            self._schema = Schema.of(self._schema.example().replace(env_discount=None))
        return self._schema

    def sized_buffer(self, settings: dict[str, Any]) -> Buffer:
        draft, most = self._draft, int(self.assigner.sizes.max())
        return _buffer(
            settings,
            capacity=max(most, draft.view.starts.length) * draft.num_envs,
            mean_episode_length=max(100 * most // int(self._whole.max()) / 100, 0.5),
        )


def _buffer(settings: dict[str, Any], **defaults: Any) -> Buffer:
    return Buffer(**defaults | settings)


def _warning_messages(findings: Findings, total: int, held: int) -> Iterator[str]:
    if findings.dropped:
        yield (
            f"dropped {findings.dropped:,} of {total + findings.dropped:,} steps, because a time "
            "limit or the end of the data came and their final observation is missing. The step "
            "before each is marked as truncated."
        )
    if findings.done_after and findings.done_after[longest := max(findings.done_after)] > 1:
        yield (
            f"every 'done' was read as a termination, but {findings.done_after[longest]:,} "
            f"episodes end after exactly {longest} steps and none later. If that is a time limit, "
            f"pass time_limit={longest}; if not, time_limit=math.inf."
        )
    if held < total:
        yield (
            f"dropped the oldest {total - held:,} of {total:,} steps, which the buffer has no room "
            "for. Without a capacity and a mean_episode_length, it is sized to fit."
        )


def _with_progress_bar(
    blocks: Iterable[Block], title: str, total: int | None, progress: bool | None
) -> Iterator[Block]:
    try:
        tqdm = None if progress is False else require("tqdm.auto", "progress").tqdm
    except ModuleNotFoundError:
        if progress:
            raise
        tqdm = None
    if tqdm is None:
        yield from blocks
        return
    with tqdm(
        desc=title, total=total, unit="step", unit_scale=True, delay=0 if progress else 2
    ) as bar:
        for block in blocks:
            yield block
            bar.update(len(block.first))
