"""`timeline`: each leaf of the steps around one index, over time."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.backend.memory import fetch
from jaxreplay.buffer import Buffer
from jaxreplay.core import calls
from jaxreplay.core.base import setup_of
from jaxreplay.core.state import State
from jaxreplay.inspection.values import stored_leaves
from jaxreplay.plots.common import BLUE, GREY, PALE, finish, mark_above, panels
from jaxreplay.plots.place import Place, find_step
from jaxreplay.records import Index
from jaxreplay.samplers.base import Sampler
from jaxreplay.samplers.pool import Pool
from jaxreplay.storage.steps import Steps
from jaxreplay.validation.schema import Leaf, Schema
from jaxreplay.validation.settings import check_int

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_PANELS, _MOST_LINES, _MOST_ROWS, _STEPS_AT_ONCE = 12, 6, 256, 128
_NAME_WIDTH = 16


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
    """An episode's observations, actions, rewards and extras over time, with a panel per leaf.

    A leaf of a few numbers gets a line for each, and a longer one a row of colours for each. Of
    one with over 256, such as an image, the mean and the range are shown. NaNs and infinities are
    marked above the panel. The observations end with the last step's `next_obs`.

    Args:
        buffer: Of transitions, or of plain records, for which it shows the env's steps.
        state: Not changed.
        index: Any one step of the episode.
        leaves: Their names as `describe` gives them, or how those begin: `[".obs", ".extras"]`.
            By default, the first 12, without `terminated` and `truncated`.
        max_steps: Of a longer episode, this many steps around `index` are shown.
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
    place = find_step("plots.timeline", buffer, state, index, needs_episodes=False)
    schema, title = state.store.layout.schema, place.title
    chosen, names = _choose(schema, leaves), stored_leaves(schema)
    if leaves is None and len(chosen) > _MOST_PANELS:
        title += f"; {_MOST_PANELS} of {len(chosen)} leaves shown"
        chosen = chosen[:_MOST_PANELS]
    length = min(place.length, max_steps)
    start = np.clip(place.rank - length // 2, place.start, place.start + place.length - length)
    title += f"; {length:,} steps shown" * (length < place.length)

    shown = panels("plots.timeline", axes, len(chosen))
    traces = _read(buffer, state, place, np.arange(start, start + length))
    for i, j in zip(schema.under("obs"), schema.under("next_obs"), strict=True):
        traces[i] = jax.tree.map(lambda a, b: np.concatenate([a, b[-1:]]), traces[i], traces[j])
    origin = int(place.at(start).position)
    for ax, i in zip(shown, chosen, strict=True):
        _draw(ax, schema.leaves[i], traces[i], origin)
        label = "index" if ax is shown[0] else "_"
        ax.axvline(origin + place.rank - start, color=GREY, ls=":", label=label)
        ax.set_ylabel(_wrapped(names[i]), fontsize="small", parse_math=False)
        ax.locator_params("x", integer=True)
        ax.ticklabel_format(axis="x", style="plain", useOffset=False)
        finish(
            ax,
            title if ax is shown[0] else "",
            columns=1 + (4 < schema.leaves[i].size <= _MOST_LINES),
        )
    shown[-1].set_xlabel("position")
    return shown


def _wrapped(name: str) -> str:
    """A long name with a line for each key, so that it fits beside its panel."""
    if len(name) <= _NAME_WIDTH:
        return name
    keys = re.split(r"(?=\[)", name)
    return "\n".join(line for key in keys for line in textwrap.wrap(key, _NAME_WIDTH))


def _choose(schema: Schema, names: Sequence[str] | None) -> list[int]:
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


def _read(buffer: Buffer, state: State, place: Place, ranks: np.ndarray) -> list[_Trace]:
    """A trace for each leaf, read in chunks of one shape, so that it compiles once."""
    setup, where = setup_of("plots.timeline", buffer), "plots.timeline"
    padded = np.pad(ranks, (0, -len(ranks) % _STEPS_AT_ONCE), "edge").reshape(-1, _STEPS_AT_ONCE)
    chunks = [
        fetch(calls.inspect(setup, state, place.at(x), where=where, reader=_read_traces))
        for x in padded
    ]
    return jax.tree.map(lambda *x: np.concatenate(x)[: len(ranks)], *chunks)


def _read_traces(sampler: Sampler, pool: Pool, index: Index, steps: Steps) -> list[_Trace]:
    def trace(x: jax.Array) -> _Trace:
        x = x.reshape(len(x), -1).astype(np.float64 if x.dtype == np.float64 else np.float32)
        values = jnp.where(jnp.isfinite(x), x, np.nan)
        if x.shape[1] > _MOST_ROWS:
            values = jnp.stack([f(values, 1) for f in (jnp.nanmin, jnp.nanmean, jnp.nanmax)], 1)
        return _Trace(values, jnp.isnan(x).any(1), jnp.isinf(x).any(1))

    return [trace(x) for x in jax.tree.leaves(steps.record())]


def _draw(ax: Axes, leaf: Leaf, trace: _Trace, origin: int) -> None:
    values, time = trace.values, origin + np.arange(len(trace.values))
    if leaf.size > _MOST_ROWS:
        ax.fill_between(time, values[:, 0], values[:, 2], color=PALE, lw=0, label="range")
        ax.plot(time, values[:, 1], color=BLUE, label="mean")
    elif leaf.size > _MOST_LINES:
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
