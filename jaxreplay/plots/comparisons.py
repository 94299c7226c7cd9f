"""Plots that set a buffer's episodes, steps or envs beside each other."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxreplay.buffer import Buffer
from jaxreplay.core.base import setup_of
from jaxreplay.core.state import State
from jaxreplay.inspection.survey import ENDS, Survey
from jaxreplay.plots.common import (
    BLUE,
    ORANGE,
    PALE,
    finish,
    mark_above,
    mark_ends,
    panel,
    panels,
    priorities_of,
    surveyed,
)
from jaxreplay.validation.settings import check_int

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_POINTS, _BINS, _MOST_BARS = 2000, 40, 64


def returns(buffer: Buffer, state: State, *, ax: Axes | None = None) -> Axes:
    """The return of each episode that has ended and is held whole, against its age.

    The newest are on the right, so learning shows as a rise. Of many episodes, the mean and the
    spread are shown. Of a reward with trailing axes, the mean is taken.

    Args:
        buffer: Of transitions.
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
    steps = surveyed("plots.returns", buffer, state)
    state.store.layout.schema.require_episodes("plots.returns")
    table, ax = steps.episode_table(), panel(ax)
    finite = np.isfinite(table["return"])
    age, total = table["age"][finite], table["return"][finite]
    if len(age) <= _MOST_POINTS:
        mark_ends(ax, age, total, steps.spans.end[steps.spans.whole][finite], ms=6, mew=0)
    else:
        groups = np.array_split(np.argsort(age, kind="stable"), _BINS)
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
    return finish(ax, title, xlabel="age at its end, in steps of its env", ylabel="return")


def top_priorities(
    buffer: Buffer, state: State, *, count: int = 10, ax: Axes | None = None
) -> Axes:
    """The drawable steps of highest priority, each with its index, its reward and any episode end.

    Args:
        buffer: With `Prioritized`, and an `alpha` above 0.
        state: Not changed.
        count: The most steps to show.
        ax: Where to draw.

    Example:
        >>> from jaxreplay import plots
        >>> buffer = rp.Buffer(8, sampler=rp.Prioritized())
        >>> state = buffer.extend(buffer.init(0), np.zeros((2, 1), int), priority=[[1], [9]])
        >>> [x.get_text() for x in plots.top_priorities(buffer, state).get_yticklabels()]
        ['env 0, position 1', 'env 0, position 0']
    """
    count = check_int("plots.top_priorities", "count", count)
    steps = surveyed("plots.top_priorities", buffer, state)
    values = priorities_of("plots.top_priorities", buffer, steps)
    count = min(count, len(values))
    top, tied = _highest(values, count)
    env, rank = np.unravel_index(np.flatnonzero(steps.drawable)[top], steps.drawable.shape)

    ax = panel(ax, 1.2 + 0.25 * count)
    bars = ax.barh(range(count), values[top], color=PALE)
    ax.bar_label(bars, list(map(_note, [steps] * count, env, rank)), padding=4, fontsize="small")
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
    return finish(ax, title, xlabel="priority")


def _highest(values: np.ndarray, count: int) -> tuple[np.ndarray, int]:
    """Where the `count` highest are, with equals in order, and how many more equal the last."""
    least = np.partition(values, -count)[-count] if count else np.inf
    above, equal = np.flatnonzero(values > least), np.flatnonzero(values == least)
    top = np.concatenate([above[np.argsort(-values[above], kind="stable")], equal[:count]])
    return top[:count], len(above) + len(equal) - count


def _note(steps: Survey, env: int, rank: int) -> str:
    if steps.reward is None:
        return ""
    spans = steps.spans
    ends = spans.end[(spans.env == env) & (spans.start + spans.length - 1 == rank)]
    endings = [ENDS[end] for end in ends if ENDS[end] != "open"]
    return ", ".join([f"reward {steps.reward[env, rank].mean():.3g}", *endings])


def envs(buffer: Buffer, state: State, *, axes: Sequence[Axes] | None = None) -> list[Axes]:
    """All envs side by side, so that one that differs stands out, with each shard's mean.

    The first panel has the steps held. Transitions add the mean length and return of the episodes
    that have ended and are held whole. A sampler with priorities adds their mean.

    Args:
        buffer: Of transitions or plain records.
        state: Not changed.
        axes: Where to draw: one for each panel.

    Example:
        >>> from jaxreplay import plots
        >>> buffer = rp.Buffer(8, num_envs=2, sampler=rp.Prioritized())
        >>> state = buffer.add(buffer.init(0), np.array([7, 8]))
        >>> [ax.get_ylabel() for ax in plots.envs(buffer, state)]
        ['steps held', 'priority']
    """
    steps, number = surveyed("plots.envs", buffer, state), buffer.num_envs
    mesh_axis = setup_of("plots.envs", buffer).mesh_axis
    shards = 1 if mesh_axis is None else mesh_axis.size
    measures = _totals_and_counts(steps)
    shown, edges = panels("plots.envs", axes, len(measures)), np.arange(number + 1) - 0.5
    title = f"{number:,} env" + "s" * (number > 1) + f" on {shards} shards" * (shards > 1)
    for ax, (name, (total, count)) in zip(shown, measures.items(), strict=True):
        each = _means(total, count, number)
        if number <= _MOST_BARS:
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
        finish(ax, title if ax is shown[0] else "", xlim=edges[[0, -1]], ylabel=name)
    shown[-1].set_xlabel("env")
    return shown


def _totals_and_counts(steps: Survey) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """For each panel, two of `[N]` whose quotient is shown."""
    size = steps.cursor.size
    found = {"steps held": (size, np.ones_like(size))}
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
    """Over each of `groups` runs of envs; NaN where nothing was counted."""
    with np.errstate(invalid="ignore"):
        return total.reshape(groups, -1).sum(1) / count.reshape(groups, -1).sum(1)
