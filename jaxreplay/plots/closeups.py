"""Plots of the steps around one index."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.backend.memory import fetch, to_host
from jaxreplay.buffer import Buffer
from jaxreplay.core import calls
from jaxreplay.core.base import setup_of
from jaxreplay.core.state import State
from jaxreplay.inspection.statistics import stored_leaves
from jaxreplay.inspection.step_table import OPEN
from jaxreplay.plots.common import (
    BLUE,
    GREY,
    ORANGE,
    PALE,
    StepInEpisode,
    axes_or_new,
    find_step,
    label_axes,
    mark_above,
    mark_ends,
    stacked_axes,
)
from jaxreplay.records import Index, PyTree
from jaxreplay.samplers.base import Pool, Sampler
from jaxreplay.storage.stacks import FRAME_STACK
from jaxreplay.storage.steps import Steps
from jaxreplay.validation.arguments import index_from_host
from jaxreplay.validation.schema import Leaf, Schema
from jaxreplay.validation.settings import check_int
from jaxreplay.views.base import AsAdded, View
from jaxreplay.views.nstep import NStep

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_LABELS, _MAX_POINTS = 6, 4000
_MAX_PANELS, _MAX_LINES, _MAX_ROWS = 12, 6, 256
_CHUNK_STEPS, _NAME_WIDTH = 128, 16


def _read(buffer: Buffer, state: State, index: Index, view: View) -> Any:
    """Reads the data at `index`, without transferring it to the device of the buffer's batches."""
    index = index_from_host("read", "index", index)
    return calls.read(setup_of("read", buffer), state, index, None, None, view=view).data


def episode(buffer: Buffer, state: State, index: Index, *, ax: Axes | None = None) -> Axes:
    """Plots the rewards of one episode, with a line per agent or objective.

    Args:
        buffer: A buffer of transitions.
        state: Not changed.
        index: Any one step of the episode, such as `batch.index[0]`.
        ax: Where to draw.

    Example:
        >>> from jaxreplay import plots
        >>> x, ends = np.arange(4.0)[:, None], np.arange(4)[:, None] == 3  # One episode.
        >>> buffer = rp.Buffer(8)
        >>> state = buffer.init(rp.Transition(0.0, 0.0, 0.0, False, False, 0.0))
        >>> state = buffer.extend(state, rp.Transition(x, x, x, ends, False, x + 1))
        >>> plots.episode(buffer, state, buffer.newest(state)[0]).get_title("left")
        'env 0: 4 steps, terminated, return 6'
    """
    step, ax = find_step("plots.episode", buffer, state, index), axes_or_new(ax)
    reward = step.rewards(step.start, step.start + step.length)
    parts = reward.shape[1]
    marker = "." if step.length < 100 else None
    lines = ax.plot(*_downsample(reward), drawstyle="steps-mid", marker=marker)
    if 1 < parts <= _MAX_LABELS:
        for part, line in enumerate(lines):
            line.set_label(f"reward {part}")
    ax.update_datalim([(0, 0)])  # So that the axis shows how far the rewards are from 0.
    ax.axvline(step.rank - step.start, color=GREY, ls=":", label="index", zorder=0)
    mark_ends(ax, np.full(parts, step.length - 1), reward[-1], np.full(parts, step.end))
    bad = np.flatnonzero(~np.isfinite(reward).all(axis=1))
    mark_above(ax, bad[:: len(bad) // _MAX_POINTS + 1], "not finite")
    ax.locator_params("x", integer=True)
    total = f"{'mean ' * (parts > 1)}return {reward.sum(0, dtype=float).mean():.4g}"
    return label_axes(ax, f"{step.title}, {total}", xlabel="step", ylabel="reward")


def _downsample(reward: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns times and rewards to plot: if there are many, only each interval's min and max."""
    if len(reward) <= _MAX_POINTS:
        return np.arange(len(reward)), reward
    starts = np.linspace(0, len(reward), _MAX_POINTS // 2, endpoint=False).astype(int)
    extremes = np.stack([f.reduceat(reward, starts) for f in (np.fmin, np.fmax)], axis=1)
    return starts.repeat(2), extremes.reshape(_MAX_POINTS, -1)


def frames(
    buffer: Buffer,
    state: State,
    index: Index,
    *,
    count: int = 8,
    image: Callable[[PyTree], Any] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Shows frames spread over one episode. The last is its last step's `next_obs`, if stored.

    Args:
        buffer: A buffer of transitions.
        state: Not changed.
        index: Any one step of the episode.
        count: The maximum number of frames to show.
        image: Turns one observation into `[H, W]` or `[H, W, 3]`. By default, the newest frame of
            the leaf whose shorter side is longest, among those of two or three axes.
        ax: Where to draw.

    Example:
        >>> from jaxreplay import plots
        >>> x, ends = np.arange(4.0)[:, None], np.arange(4)[:, None] == 3  # One episode.
        >>> buffer = rp.Buffer(8)
        >>> state = buffer.init(rp.Transition(0.0, 0.0, 0.0, False, False, 0.0))
        >>> state = buffer.extend(state, rp.Transition(x, x, x, ends, False, x + 1))
        >>> image = lambda obs: obs * np.eye(8)
        >>> len(plots.frames(buffer, state, rp.Index(0, 2), image=image).images)
        5
    """
    count = check_int("plots.frames", "count", count, minimum=2)
    step = find_step("plots.frames", buffer, state, index)
    last = step.length - state.store.layout.schema.lacks_next_obs
    times = np.unique(np.linspace(0, last, count).round().astype(int))
    ranks = step.start + np.minimum(times, step.length - 1)
    data = _read(buffer, state, step.at(ranks), AsAdded())
    shown, next_obs = jax.tree.map(to_host, (data.obs, data.next_obs))
    if next_obs is not None:
        shown = jax.tree.map(lambda a, b: np.concatenate([a[:-1], b[-1:]]), shown, next_obs)
    singles = [jax.tree.map(lambda x, i=i: x[i], shown) for i in range(len(times))]
    pictures = np.array([image(x) if image else _newest_frame(buffer, x) for x in singles])
    if pictures.ndim != 3 and pictures.shape[3:] != (3,):
        raise ValueError(
            f"plots.frames: a picture has shape {pictures.shape[1:]}, but must be [H, W] or "
            "[H, W, 3]. Pass image=, a function from one observation to its picture."
        )
    pictures = pictures.astype(np.float32)
    pictures[np.isinf(pictures)] = np.nan
    pictures = (pictures - np.nanmin(pictures)) / (np.nanmax(pictures) - np.nanmin(pictures) or 1)
    height, width = pictures.shape[1:3]
    ax = axes_or_new(ax, min(0.9 + 7.6 / len(times) * height / width, 4))
    for i, picture in enumerate(pictures):
        extent = (i - 0.48, i + 0.48, 0, 0.96 * height / width)
        ax.imshow(picture, "gray", vmin=0, vmax=1, extent=extent, interpolation="nearest")
    ax.set_xticks(range(len(times)), [str(time) for time in times])
    ax.spines[:].set_visible(False)
    return label_axes(ax, step.title, xlim=(-0.5, len(times) - 0.5), yticks=[], xlabel="step")


def _newest_frame(buffer: Buffer, obs: PyTree) -> np.ndarray:
    leaves = jax.tree.leaves(obs)
    pairs = list(zip(leaves, FRAME_STACK.per_leaf(buffer.frame_stack, obs), strict=True))
    newest = [x if s is None else np.split(x, s.depth, s.axis)[-1].squeeze() for x, s in pairs]
    pictures = [_as_picture(x) for x in newest if x.ndim in (2, 3) and x.size]
    return max(pictures, key=lambda x: (min(x.shape[:2]), x.size), default=leaves[0])


def _as_picture(frame: np.ndarray) -> np.ndarray:
    if frame.ndim != 3:
        return frame
    frame = np.moveaxis(frame, 0, -1) if frame.shape[0] < frame.shape[-1] else frame
    return frame if frame.shape[-1] == 3 else frame[..., -1]


def window(
    buffer: Buffer,
    state: State,
    index: Index,
    *,
    view: NStep | None = None,
    margin: int = 6,
    ax: Axes | None = None,
) -> Axes:
    """Plots an n-step window among its env's rewards, titled with the target that it gives.

    A reward with trailing axes is averaged over them.

    Args:
        buffer: A buffer of transitions.
        state: Not changed.
        index: The window's start, such as `batch.index[0]`.
        view: An `NStep`. By default, the buffer's own.
        margin: Steps to show on either side.
        ax: Where to draw.

    Example:
        >>> from jaxreplay import plots
        >>> x, ends = np.arange(4.0)[:, None], np.arange(4)[:, None] == 3  # One episode.
        >>> buffer = rp.Buffer(8)
        >>> state = buffer.init(rp.Transition(0.0, 0.0, 0.0, False, False, 0.0))
        >>> state = buffer.extend(state, rp.Transition(x, x, x, ends, False, x + 1))
        >>> plots.window(buffer, state, rp.Index(0, 1), view=rp.NStep(2, 0.5)).get_title("left")
        'target = 2 + 0.25 * V(next_obs), after 2 of 2 steps'
    """
    margin = check_int("plots.window", "margin", margin, minimum=0)
    step = find_step("plots.window", buffer, state, index)
    nstep = buffer.view if view is None else view
    if not isinstance(nstep, NStep):
        raise ValueError(f"plots.window: {nstep} has no n-step window. Pass view=rp.NStep(3).")
    data = _read(buffer, state, step.at(step.rank), nstep)
    total, discount, summed = (to_host(x) for x in (data.reward, data.discount, data.steps))
    start = max(step.rank - margin, 0)
    stop = min(step.rank + nstep.n + margin, step.steps.cursor.size[step.env])
    offset, reward = np.arange(start, stop) - step.rank, step.rewards(start, stop).mean(axis=1)
    inside, ax = (offset >= 0) & (offset < summed), axes_or_new(ax)
    ax.axvspan(-0.5, nstep.n - 0.5, color=ORANGE, alpha=0.15, lw=0, label=f"n = {nstep.n}")
    if not inside.all():
        ax.bar(offset[~inside], reward[~inside], 0.6, color=GREY, label="not summed")
    no_bar = reward == 0
    ax.scatter(offset[no_bar], reward[no_bar], 16, np.where(inside, BLUE, GREY)[no_bar].tolist())
    if summed:
        ax.bar(offset[inside], reward[inside], 0.6, color=BLUE, label="summed")

    spans = step.steps.spans
    last = spans.start + spans.length - 1
    near = (spans.env == step.env) & (last >= start) & (last < stop)
    edge = last[near] - step.rank + 0.5
    top = ax.get_xaxis_transform()
    if (ended := spans.end[near] != OPEN).any():
        ax.vlines(edge[ended], 0, 1, "black", lw=0.8, transform=top, label="episode's end")
    mark_ends(ax, edge, np.full(len(edge), 0.95), spans.end[near], transform=top)
    ax.margins(y=0.15)  # With room for those marks above the bars.
    ax.locator_params("x", integer=True)
    target = f"target = {total.mean():.4g} + {discount.mean():.4g} * V(next_obs)"
    title = f"{target}, after {summed} of {nstep.n} steps" if summed else "not a valid window"
    position = step.at(step.rank).position
    return label_axes(
        ax, title, xlabel=f"steps from position {position} of env {step.env}", ylabel="reward"
    )


class _Trace(NamedTuple):
    """One leaf of `[T]` steps."""

    values: Any
    """`[T, size]`; of a large leaf, only `[T, 3]`: the least, mean and greatest finite value."""
    has_nan: Any
    has_infinity: Any


def timeline(
    buffer: Buffer,
    state: State,
    index: Index,
    *,
    leaves: Sequence[str] | None = None,
    max_steps: int = 1000,
    axes: Sequence[Axes] | None = None,
) -> list[Axes]:
    """Plots an episode's observations, actions, rewards and extras, with a panel per leaf.

    A leaf of a few numbers gets a line for each, and a longer one a row of colours for each. For
    one with over 256, such as an image, the mean and the range are shown. NaNs and infinities are
    marked above the panel. The observations end with the last step's `next_obs`, if stored.

    Args:
        buffer: A buffer of transitions. For plain records, the env's steps are shown.
        state: Not changed.
        index: Any one step of the episode.
        leaves: Their names as `describe` gives them, or how those begin: `[".obs", ".extras"]`.
            By default, the first 12, without `terminated` and `truncated`.
        max_steps: In a longer episode, this many steps around `index` are shown.
        axes: Where to draw: one for each leaf.

    Example:
        >>> from jaxreplay import plots
        >>> x, ends = np.arange(4.0)[:, None], np.arange(4)[:, None] == 3  # One episode.
        >>> buffer = rp.Buffer(8)
        >>> state = buffer.init(rp.Transition(0.0, 0.0, 0.0, False, False, 0.0))
        >>> state = buffer.extend(state, rp.Transition(x, x, x, ends, False, x + 1))
        >>> [ax.get_ylabel() for ax in plots.timeline(buffer, state, rp.Index(0, 2))]
        ['.obs', '.action', '.reward']
    """
    max_steps = check_int("plots.timeline", "max_steps", max_steps)
    step = find_step("plots.timeline", buffer, state, index, needs_episodes=False)
    schema, title = state.store.layout.schema, step.title
    chosen, names = _choose_leaves(schema, leaves), stored_leaves(schema)
    if leaves is None and len(chosen) > _MAX_PANELS:
        title += f"; {_MAX_PANELS} of {len(chosen)} leaves shown"
        chosen = chosen[:_MAX_PANELS]
    length = min(step.length, max_steps)
    start = np.clip(step.rank - length // 2, step.start, step.start + step.length - length)
    title += f"; {length:,} steps shown" * (length < step.length)

    shown = stacked_axes("plots.timeline", axes, len(chosen))
    traces = _read_leaves(buffer, state, step, np.arange(start, start + length))
    for i, j in zip(schema.under("obs"), schema.under("next_obs"), strict=False):
        traces[i] = jax.tree.map(lambda a, b: np.concatenate([a, b[-1:]]), traces[i], traces[j])
    origin = int(step.at(start).position)
    for ax, i in zip(shown, chosen, strict=True):
        _plot_leaf(ax, schema.leaves[i], traces[i], origin)
        label = "index" if ax is shown[0] else "_"
        ax.axvline(origin + step.rank - start, color=GREY, ls=":", label=label)
        ax.set_ylabel(_wrapped(names[i]), fontsize="small", parse_math=False)
        ax.locator_params("x", integer=True)
        ax.ticklabel_format(axis="x", style="plain", useOffset=False)
        label_axes(
            ax,
            title if ax is shown[0] else "",
            columns=1 + (4 < schema.leaves[i].size <= _MAX_LINES),
        )
    shown[-1].set_xlabel("position")
    return shown


def _wrapped(name: str) -> str:
    """Gives a long name a line for each key, so that it fits beside its panel."""
    if len(name) <= _NAME_WIDTH:
        return name
    keys = re.split(r"(?=\[)", name)
    return "\n".join(line for key in keys for line in textwrap.wrap(key, _NAME_WIDTH))


def _choose_leaves(schema: Schema, names: Sequence[str] | None) -> list[int]:
    known = {name: i for i, name in stored_leaves(schema).items() if schema.leaves[i].size}
    if names is None:
        flags = schema.under("terminated") + schema.under("truncated")
        return [i for i in known.values() if i not in flags]
    if isinstance(names, str) or not isinstance(names, Sequence) or not names:
        raise TypeError(
            f"plots.timeline: leaves is {names!r}, but must be a list of some of {list(known)}."
        )
    chosen: list[int] = []
    for name in names:
        if not (found := [i for path, i in known.items() if path.startswith(str(name))]):
            raise ValueError(
                f"plots.timeline: no leaf's name begins with {name!r}. They are {list(known)}."
            )
        chosen += [i for i in found if i not in chosen]
    return chosen


def _read_leaves(
    buffer: Buffer, state: State, step: StepInEpisode, ranks: np.ndarray
) -> list[_Trace]:
    """Reads a trace for each leaf, in chunks of one shape, so that it compiles once."""
    setup, where = setup_of("plots.timeline", buffer), "plots.timeline"
    padded = np.pad(ranks, (0, -len(ranks) % _CHUNK_STEPS), "edge").reshape(-1, _CHUNK_STEPS)
    chunks = [
        fetch(calls.inspect(setup, state, step.at(x), where=where, reader=_read_traces))
        for x in padded
    ]
    return jax.tree.map(lambda *x: np.concatenate(x)[: len(ranks)], *chunks)


def _read_traces(sampler: Sampler, pool: Pool, index: Index, steps: Steps) -> list[_Trace]:
    def trace(x: jax.Array) -> _Trace:
        x = x.reshape(len(x), -1).astype(np.float64 if x.dtype == np.float64 else np.float32)
        values = jnp.where(jnp.isfinite(x), x, np.nan)
        if x.shape[1] > _MAX_ROWS:
            values = jnp.stack([f(values, 1) for f in (jnp.nanmin, jnp.nanmean, jnp.nanmax)], 1)
        return _Trace(values, jnp.isnan(x).any(1), jnp.isinf(x).any(1))

    return [trace(x) for x in jax.tree.leaves(steps.record())]


def _plot_leaf(ax: Axes, leaf: Leaf, trace: _Trace, origin: int) -> None:
    values, time = trace.values, origin + np.arange(len(trace.values))
    if leaf.size > _MAX_ROWS:
        ax.fill_between(time, values[:, 0], values[:, 2], color=PALE, lw=0, label="range")
        ax.plot(time, values[:, 1], color=BLUE, label="mean")
    elif leaf.size > _MAX_LINES:
        extent = (time[0] - 0.5, time[-1] + 0.5, leaf.size - 0.5, -0.5)
        drawn = ax.imshow(values.T, aspect="auto", interpolation="nearest", extent=extent)
        ax.figure.colorbar(drawn, ax.inset_axes((1.03, 0, 0.02, 0.6)))
    else:
        smooth = jnp.issubdtype(leaf.dtype, jnp.floating)
        marker = "." if len(time) < 100 else None
        lines = ax.plot(time, values, drawstyle="default" if smooth else "steps-mid", marker=marker)
        ax.locator_params("y", integer=not smooth, min_n_ticks=1)
        for part, line in zip(np.ndindex(leaf.shape), lines, strict=True):
            line.set_label(str(list(part)) if leaf.size > 1 else "_")
    mark_above(ax, time[trace.has_infinity], "infinite", "|", "black")
    mark_above(ax, time[trace.has_nan], "NaN")
