"""Plots of a whole buffer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxreplay.backend.memory import to_host
from jaxreplay.buffer import Buffer
from jaxreplay.core.base import setup_of
from jaxreplay.core.state import State
from jaxreplay.inspection.step_table import ENDS, EpisodeSpans, StepTable
from jaxreplay.plots.common import (
    BLUE,
    GREY,
    ORANGE,
    PALE,
    axes_or_new,
    label_axes,
    mark_above,
    mark_ends,
    priorities_of,
    stacked_axes,
    step_table_of,
)
from jaxreplay.records import POSITION_MASK, Batch
from jaxreplay.validation.settings import check_int, check_range

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_ENVS, _MAX_EPISODES, _COLUMNS, _BINS = 16, 60, 120, 40
_MAX_POINTS, _RETURN_BINS, _MAX_BARS = 2000, 40, 64
_MIN_LOG_SPAN = 100


def ring(
    buffer: Buffer, state: State, *, env_ids: Sequence[int] | None = None, ax: Axes | None = None
) -> Axes:
    """Plots each env's ring of steps, with its episodes, their ends and the write head.

    Where an env holds more episodes than can be told apart, colour gives their length instead.

    Args:
        buffer: A buffer of transitions or plain records.
        state: Not changed.
        env_ids: The envs to show. By default, the first 16.
        ax: Where to draw.

    Example:
        >>> from jaxreplay import plots
        >>> buffer = rp.Buffer(8)
        >>> state = buffer.add(buffer.init({"x": 0}), {"x": np.array([7])})
        >>> plots.ring(buffer, state).get_title("left")
        '1 of 8 steps stored'
    """
    steps = step_table_of("plots.ring", buffer, state)
    envs = np.arange(min(buffer.num_envs, _MAX_ENVS)) if env_ids is None else np.array(env_ids)
    if envs.ndim != 1 or not envs.size or envs.dtype.kind not in "iu":
        raise ValueError(f"plots.ring: env_ids is {env_ids!r}, but must list envs, as in [0, 3].")
    check_range("plots.ring", "env_ids", envs, 0, buffer.num_envs - 1)
    capacity, size, head = buffer.steps_per_env, steps.cursor.size, steps.cursor.slot
    oldest = (head - size) % capacity
    ax = axes_or_new(ax, max(1.2 + 0.3 * len(envs), 2.0))

    if steps.first is None:
        for row, env in enumerate(envs):
            _bars(ax, row, oldest[env : env + 1], size[env : env + 1], capacity)
    else:
        spans = steps.spans
        spans = spans._replace(start=(oldest[spans.env] + spans.start) % capacity)
        if np.bincount(spans.env, minlength=buffer.num_envs)[envs].max() > _MAX_EPISODES:
            _length_map(ax, spans, envs, capacity)
        else:
            _episode_bars(ax, spans, envs, capacity)
    rows = np.arange(len(envs))
    ax.vlines(
        head[envs], rows - 0.48, rows + 0.48, "black", lw=2, label="write head", clip_on=False
    )
    ax.set_yticks(rows, [str(env) for env in envs])
    title = f"{size.sum():,} of {capacity * buffer.num_envs:,} steps stored"
    if len(envs) < buffer.num_envs:
        title += f"; {len(envs)} of {buffer.num_envs} envs shown"
    limits: dict[str, Any] = {"xlim": (0, capacity), "ylim": (len(envs) - 0.5, -0.5)}
    return label_axes(ax, title, xlabel="slot", ylabel="env", **limits)


def _bars(ax: Axes, row: int, start: np.ndarray, length: np.ndarray, capacity: int) -> None:
    """Draws runs of slots in alternating shades. One that passes the ring's end wraps to 0."""
    ax.broken_barh([(0, capacity)], (row - 0.35, 0.7), color="#f0f0f0", lw=0)
    shades = np.resize([BLUE, PALE], len(start)).tolist()
    for shift in (0, capacity):
        runs = list(zip(start - shift, length, strict=True))
        ax.broken_barh(runs, (row - 0.35, 0.7), facecolors=shades, lw=0)


def _episode_bars(ax: Axes, spans: EpisodeSpans, envs: np.ndarray, capacity: int) -> None:
    chosen = [np.flatnonzero(spans.env == env) for env in envs]
    for row, own in enumerate(chosen):
        _bars(ax, row, spans.start[own], spans.length[own], capacity)
    rows, shown = np.repeat(np.arange(len(envs)), list(map(len, chosen))), np.concatenate(chosen)
    last = (spans.start + spans.length - 1)[shown] % capacity
    mark_ends(ax, last + 0.5, rows, spans.end[shown], ms=7)


def _length_map(ax: Axes, spans: EpisodeSpans, envs: np.ndarray, capacity: int) -> None:
    """Colours each range of slots by the mean length of the episodes that its steps belong to."""
    columns = min(_COLUMNS, capacity)
    image = np.full((len(envs), columns), np.nan)
    for row, env in enumerate(envs):
        start, length = spans.start[spans.env == env], spans.length[spans.env == env]
        column = (start[:1] + np.arange(length.sum())) % capacity * columns // capacity
        steps = np.bincount(column, minlength=columns)
        episodes = np.bincount(column, 1 / np.repeat(length, length), minlength=columns)
        np.divide(steps, episodes, out=image[row], where=steps > 0)
    extent = (0, capacity, len(envs) - 0.5, -0.5)
    drawn = ax.imshow(image, "summer", aspect="auto", interpolation="nearest", extent=extent)
    ax.figure.colorbar(drawn, ax.inset_axes((1.03, 0, 0.025, 0.75)), label="episode length")


def priorities(buffer: Buffer, state: State, *, ax: Axes | None = None) -> Axes:
    """Plots a histogram of the priorities, beside the share of samples that each bin gets.

    Args:
        buffer: A buffer with `Prioritized`, and an `alpha` above 0.
        state: Not changed.
        ax: Where to draw.

    Example:
        >>> from jaxreplay import plots
        >>> buffer = rp.Buffer(8, sampler=rp.Prioritized())
        >>> state = buffer.extend(buffer.init(0), np.zeros((2, 1), int), priority=[[1], [9]])
        >>> plots.priorities(buffer, state).get_title("left")
        '2 steps can be sampled'
    """
    steps = step_table_of("plots.priorities", buffer, state)
    values, ax = priorities_of("plots.priorities", buffer, steps), axes_or_new(ax)
    positive, title = values[values > 0], f"{len(values):,} steps can be sampled"
    low, high = (positive.min(), positive.max()) if positive.size else (1, 1)
    if zeros := len(values) - len(positive):
        title += f"; the {zeros:,} of priority 0 are in the first bin"
    # A log axis of under two decades gets labels between the powers of ten, which overlap.
    margin = max(1.5, np.sqrt(_MIN_LOG_SPAN * low / high))
    edges = np.geomspace(low / margin, high * margin, _BINS + 1)
    bins = np.log(np.maximum(values / edges[0], 1)) / np.log(edges[1] / edges[0])
    ax.stairs(_shares(bins, edges), edges, fill=True, color=GREY, label="steps")
    if steps.mass is not None:
        draws = _shares(bins, edges, steps.mass[steps.drawable].astype(float))
        ax.stairs(draws, edges, color=ORANGE, lw=2, label="samples")
    return label_axes(ax, title, xscale="log", xlabel="priority", ylabel="share", ylim=(0, None))


def ages(buffer: Buffer, state: State, batch: Batch, *, ax: Axes | None = None) -> Axes:
    """Plots a histogram of a batch's ages, beside that of all steps that can be sampled.

    A step's age is the number of steps that its env has added since.

    Args:
        buffer: A buffer with any sampler and view.
        state: Not changed.
        batch: A batch of any shape, such as a scan's stack. Only `index` and `valid` are used.
        ax: Where to draw.

    Example:
        >>> from jaxreplay import plots
        >>> buffer = rp.Buffer(8)
        >>> state = buffer.add(buffer.init(0), np.array([7]))
        >>> plots.ages(buffer, state, buffer.sample(state, jax.random.key(0), 64)).get_title("left")
        '64 samples, of mean age 0.0'
    """
    steps = step_table_of("plots.ages", buffer, state)
    if not isinstance(batch, Batch):
        raise TypeError(
            f"plots.ages: batch is a {type(batch).__name__}, but must be what sample() returned."
        )
    sampled = _ages_of(steps, batch)
    env, rank = np.nonzero(steps.drawable)
    oldest = max(steps.cursor.size.max(), sampled.max(initial=0) + 1)
    width = -(-oldest // _BINS)  # Whole steps, or some bins would hold more ages than others.
    edges = np.arange(0, oldest + width, width)
    ax = axes_or_new(ax)
    stored = _shares((steps.cursor.size[env] - 1 - rank) // width, edges)
    ax.stairs(stored, edges, fill=True, color=GREY, label="steps")
    ax.stairs(_shares(sampled // width, edges), edges, color=ORANGE, lw=2, label="samples")
    title = f"{len(sampled):,} samples"
    if sampled.size:
        title += f", of mean age {sampled.mean():,.1f}"
    return label_axes(ax, title, xlabel="age, in steps of its env", ylabel="share", ylim=(0, None))


def _ages_of(steps: StepTable, batch: Batch) -> np.ndarray:
    valid = to_host(batch.valid)
    env, position = (to_host(x)[valid] for x in (batch.index.env, batch.index.position))
    age = (steps.cursor.head.take(env, mode="clip") - 1 - position) & POSITION_MASK
    if ((env >= len(steps.cursor.head)) | (age > 2**30)).any():
        raise ValueError(
            "plots.ages: the batch has steps that this state never stored. Pass the state that it "
            "was sampled from, or a later one."
        )
    return age


def _shares(bins: np.ndarray, edges: np.ndarray, weights: Any = None) -> np.ndarray:
    """Returns the share of each bin, given each value's bin. `np.histogram` would sort them."""
    counts = np.bincount(bins.astype(np.intp), weights, len(edges) - 1)
    return counts / (counts.sum() or 1)


def returns(buffer: Buffer, state: State, *, ax: Axes | None = None) -> Axes:
    """Plots the return of each episode that has ended and is fully stored, against its age.

    The newest are on the right, so learning shows as a rise. With many episodes, the mean and the
    spread are shown. A reward with trailing axes is averaged over them.

    Args:
        buffer: A buffer of transitions.
        state: Not changed.
        ax: Where to draw.

    Example:
        >>> from jaxreplay import plots
        >>> x, ends = np.arange(4.0)[:, None], np.arange(4)[:, None] % 2 == 1  # Two episodes.
        >>> buffer = rp.Buffer(8)
        >>> state = buffer.init(rp.Transition(0.0, 0.0, 0.0, False, False, 0.0))
        >>> state = buffer.extend(state, rp.Transition(x, x, x, ends, False, x + 1))
        >>> plots.returns(buffer, state).get_title("left")
        '2 episodes, of mean return 3'
    """
    steps = step_table_of("plots.returns", buffer, state)
    state.store.layout.schema.require_episodes("plots.returns")
    table, ax = steps.episode_table(), axes_or_new(ax)
    finite = np.isfinite(table["return"])
    age, total = table["age"][finite], table["return"][finite]
    if len(age) <= _MAX_POINTS:
        mark_ends(ax, age, total, steps.spans.end[steps.spans.is_complete][finite], ms=6, mew=0)
    else:
        groups = np.array_split(np.argsort(age, kind="stable"), _RETURN_BINS)
        middle = [age[group].mean() for group in groups]
        low, high = np.array([np.quantile(total[group], [0.1, 0.9]) for group in groups]).T
        ax.fill_between(middle, low, high, color=PALE, lw=0, label="10% to 90%")
        ax.plot(middle, [total[group].mean() for group in groups], color=BLUE, label="mean")
    title = f"{len(age):,} episodes" + (f", of mean return {total.mean():.4g}" if age.size else "")
    if not finite.all():
        title += f"; {(~finite).sum():,} more whose return is not finite"
    oldest = max(steps.cursor.size.max(), 1)
    ax.set_xlim(1.02 * oldest, -0.02 * oldest)
    ax.locator_params("x", integer=True)
    return label_axes(ax, title, xlabel="age at its end, in steps of its env", ylabel="return")


def top_priorities(
    buffer: Buffer, state: State, *, count: int = 10, ax: Axes | None = None
) -> Axes:
    """Plots the steps of highest priority, each with its index, its reward and any episode end.

    Args:
        buffer: A buffer with `Prioritized`, and an `alpha` above 0.
        state: Not changed.
        count: The maximum number of steps to show.
        ax: Where to draw.

    Example:
        >>> from jaxreplay import plots
        >>> buffer = rp.Buffer(8, sampler=rp.Prioritized())
        >>> state = buffer.extend(buffer.init(0), np.zeros((2, 1), int), priority=[[1], [9]])
        >>> [x.get_text() for x in plots.top_priorities(buffer, state).get_yticklabels()]
        ['env 0, position 1', 'env 0, position 0']
    """
    count = check_int("plots.top_priorities", "count", count)
    steps = step_table_of("plots.top_priorities", buffer, state)
    values = priorities_of("plots.top_priorities", buffer, steps)
    count = min(count, len(values))
    top, tied = _highest(values, count)
    env, rank = np.unravel_index(np.flatnonzero(steps.drawable)[top], steps.drawable.shape)

    ax = axes_or_new(ax, 1.2 + 0.25 * count)
    bars = ax.barh(range(count), values[top], color=PALE)
    ax.bar_label(
        bars, list(map(_step_label, [steps] * count, env, rank)), padding=4, fontsize="small"
    )
    names = zip(env, steps.index(env, rank).position, strict=True)
    ax.set_yticks(range(count), [f"env {e}, position {position}" for e, position in names])
    ax.margins(y=0.02)
    ax.set_xlim(0, 1.4 * values.max(initial=0) or 1)  # With room for the notes.
    ax.yaxis.set_inverted(True)
    title = f"the top {count:,} of {len(values):,} steps"
    if steps.mass is not None and (total := steps.mass[steps.drawable].sum(dtype=float)):
        title += f" have {100 * steps.mass[env, rank].sum() / total:.3g}% of the sampler's mass"
    if tied:
        title += f"\n{tied:,} more {'has' if tied == 1 else 'have'} the same priority as the last"
    return label_axes(ax, title, xlabel="priority")


def _highest(values: np.ndarray, count: int) -> tuple[np.ndarray, int]:
    """Returns where the `count` highest are, with ties in order, and how many more tie the last."""
    least = np.partition(values, -count)[-count] if count else np.inf
    above, equal = np.flatnonzero(values > least), np.flatnonzero(values == least)
    top = np.concatenate([above[np.argsort(-values[above], kind="stable")], equal[:count]])
    return top[:count], len(above) + len(equal) - count


def _step_label(steps: StepTable, env: int, rank: int) -> str:
    if steps.reward is None:
        return ""
    spans = steps.spans
    ends = spans.end[(spans.env == env) & (spans.start + spans.length - 1 == rank)]
    endings = [ENDS[end] for end in ends if ENDS[end] != "open"]
    return ", ".join([f"reward {steps.reward[env, rank].mean():.3g}", *endings])


def envs(buffer: Buffer, state: State, *, axes: Sequence[Axes] | None = None) -> list[Axes]:
    """Plots all envs side by side, so that one that differs stands out, with each shard's mean.

    The first panel has the steps stored. Transitions add the mean length and return of the episodes
    that have ended and are fully stored. A sampler with priorities adds their mean.

    Args:
        buffer: A buffer of transitions or plain records.
        state: Not changed.
        axes: Where to draw: one for each panel.

    Example:
        >>> from jaxreplay import plots
        >>> buffer = rp.Buffer(8, num_envs=2, sampler=rp.Prioritized())
        >>> state = buffer.add(buffer.init(0), np.array([7, 8]))
        >>> [ax.get_ylabel() for ax in plots.envs(buffer, state)]
        ['steps stored', 'priority']
    """
    steps, number = step_table_of("plots.envs", buffer, state), buffer.num_envs
    mesh_axis = setup_of("plots.envs", buffer).mesh_axis
    shards = 1 if mesh_axis is None else mesh_axis.size
    measures = _totals_and_counts(steps)
    shown, edges = stacked_axes("plots.envs", axes, len(measures)), np.arange(number + 1) - 0.5
    title = f"{number:,} env" + "s" * (number > 1) + f" on {shards} shards" * (shards > 1)
    for ax, (name, (total, count)) in zip(shown, measures.items(), strict=True):
        each = _means(total, count, number)
        if number <= _MAX_BARS:
            ax.bar(range(number), np.where(np.isfinite(each), each, np.nan), color=BLUE)
        else:
            ax.plot(each, ".", color=BLUE, ms=3)
        mark_above(ax, np.flatnonzero((count > 0) & ~np.isfinite(each)), "not finite")
        if shards > 1:
            borders, means = edges[:: number // shards], _means(total, count, shards)
            mean, border = ("shard's mean", "shard's border") if ax is shown[0] else ("_", "_")
            ax.hlines(means, borders[:-1], borders[1:], ORANGE, lw=2, label=mean)
            whole_height = ax.get_xaxis_transform()
            ax.vlines(borders[1:-1], 0, 1, "black", lw=0.5, transform=whole_height, label=border)
        ax.locator_params("x", integer=True, min_n_ticks=1)
        label_axes(ax, title if ax is shown[0] else "", xlim=edges[[0, -1]], ylabel=name)
    shown[-1].set_xlabel("env")
    return shown


def _totals_and_counts(steps: StepTable) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Returns, for each panel, the totals and counts `[N]` whose quotient is shown."""
    size = steps.cursor.size
    found = {"steps stored": (size, np.ones_like(size))}
    if steps.first is not None:
        table = steps.episode_table()
        episodes = np.bincount(table["env"], minlength=len(size))
        for name in ("length", "return"):
            found[name] = np.bincount(table["env"], table[name], len(size)), episodes
    if steps.priority is not None:
        total = steps.priority.sum(1, float, where=steps.drawable)
        found["priority"] = total, steps.drawable.sum(1)
    return found


def _means(total: np.ndarray, count: np.ndarray, groups: int) -> np.ndarray:
    """Returns the mean over each of `groups` runs of envs, or NaN where nothing was counted."""
    with np.errstate(invalid="ignore"):
        return total.reshape(groups, -1).sum(1) / count.reshape(groups, -1).sum(1)
