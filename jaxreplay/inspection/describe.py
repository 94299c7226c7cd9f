"""`describe`, and the `Summary` that it returns."""

import dataclasses
import html
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxreplay.backend.memory import format_bytes, total_bytes
from jaxreplay.core.setup import Setup
from jaxreplay.core.state import State
from jaxreplay.inspection.check import count_faults
from jaxreplay.inspection.statistics import (
    FrameUsage,
    LeafStats,
    leaf_stats,
    oldest_step,
    stored_leaves,
)
from jaxreplay.inspection.step_table import TERMINATED, TRUNCATED, StepTable, read_step_table
from jaxreplay.records import Index
from jaxreplay.storage.store import FAULTS, Cursor
from jaxreplay.validation.schema import Leaf

_MAX_LISTED = 8


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Summary:
    """What `Buffer.describe` returns. It prints as text, and as a table in a notebook.

    It holds Python and NumPy values only. Those about episodes are `None` for plain records, and
    those about priorities are `None` unless the sampler keeps some and has something to sample.

    Attributes:
        settings: The buffer's, by name.
        capacity: Steps that fit, over all envs.
        size: Steps stored.
        sizes: `[N]`. Steps stored by each env.
        drawable: Steps at which the buffer's view can be sampled, and that are not hidden.
        leaves: By leaf, such as `".extras['logits']"`, a dict of its `"shape"` and `"dtype"`; the
            `"min"` and `"max"` of its finite values; how many are `"not_finite"`, and how many of
            those are `"nans"`; and `"first_not_finite"`, the `Index` of the oldest step with one.
            An entry that does not apply is `None`. `.obs` covers `next_obs`, and counts a frame
            once.
        episodes: Episodes that have a step in the buffer, open ones included.
        terminations: Of those, how many ended with `terminated`.
        truncations: How many ended with `truncated` alone.
        cuts: Episodes that ended with no flag, as at a manual reset. Counted since `init`.
        returns: `[E]`, or with the reward's trailing axes. The undiscounted return of each ended
            episode that is fully stored, by env, oldest first.
        lengths: `[E]`. Their steps.
        episode_table: Columns of `[E]` for the same episodes, ready for `pandas.DataFrame`: the
            `"env"` and `"position"` of the first step, `"length"`, `"age"` (the steps that its env
            has added since it ended), `"end"` (`"terminated"`, `"truncated"` or `"cut"`) and
            `"return"`. For a reward with trailing axes, that is the mean of `"return[0]"` etc.
        episode_index: `[E]`. Their first steps as an `Index`, for `read` and the plots.
        priorities: The `"min"`, `"median"`, `"p99"` and `"max"` absolute priority of the steps that
            can be sampled. `None` if `alpha` is 0, which keeps no priorities.
        effective_size: `1 / sum(probability**2)`: a uniform buffer of this many steps repeats
            itself as often.
        memory: Bytes by leaf, such as `".extras['logits']"`, then `"priorities"` for the
            sampler's state, and `"bookkeeping"`. Those of `.obs` cover `next_obs`; the two flags
            are bookkeeping.
        nbytes: Their sum, over all devices.
        naive_nbytes: What one array per leaf would take, with `obs` and `next_obs` stored whole.
        ratios: By leaf, how many times the compressed frames that are stored have shrunk.
        left_early: Steps that were evicted early, because the space for reset observations or for
            compressed frames ran out. Counted since `init` or `clear_faults`.
        faults: Counts of invalid input that jitted calls skipped, by cause. Empty if `check` would
            not raise.

    Example:
        >>> buffer = rp.Buffer(8)
        >>> state = buffer.add(buffer.init({"x": 0}), {"x": np.array([7])})
        >>> summary = buffer.describe(state)
        >>> summary.size, summary.capacity, summary.faults
        (1, 8, {})
    """

    settings: dict[str, Any]
    capacity: int
    size: int
    sizes: np.ndarray
    drawable: int
    leaves: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    episodes: int | None = None
    terminations: int | None = None
    truncations: int | None = None
    cuts: int | None = None
    returns: np.ndarray | None = None
    lengths: np.ndarray | None = None
    episode_table: dict[str, np.ndarray] | None = None
    episode_index: Index | None = None
    priorities: dict[str, float] | None = None
    effective_size: float | None = None
    memory: dict[str, int]
    nbytes: int
    naive_nbytes: int
    ratios: dict[str, float] = dataclasses.field(default_factory=dict)
    left_early: int
    faults: dict[str, int]

    def __repr__(self) -> str:
        return _as_text(self)

    def _repr_html_(self) -> str:
        return _as_html(self)


class _Row(NamedTuple):
    name: str
    value: str
    share: float | None = None
    """Drawn as a bar in HTML."""


def _as_text(summary: Summary) -> str:
    sections = _sections(summary)
    width = min(max(len(row.name) for rows in sections.values() for row in rows), 32)
    lines = []
    for title, rows in sections.items():
        lines += [title, *(f"  {row.name:<{width}}  {row.value}" for row in rows)]
    return "\n".join(lines)


def _as_html(summary: Summary) -> str:
    left = 'style="text-align:left;padding-right:1em"'
    lines = []
    for title, rows in _sections(summary).items():
        lines.append(f'<tr><th colspan="2" {left}>{title}</th></tr>')
        for name, value, share in rows:
            bar = "" if share is None else _bar(share)
            cells = html.escape(name), bar + html.escape(value)
            lines.append("<tr>" + "".join(f"<td {left}>{cell}</td>" for cell in cells) + "</tr>")
    # The classes keep Jupyter from reading a name between two $ as mathematics.
    return "\n".join(['<table class="tex2jax_ignore mathjax_ignore">', *lines, "</table>"])


def _bar(share: float) -> str:
    # A <meter> has a light track on any page, which on a dark one looks full. This one is clear.
    box = "display:inline-block;width:6em;height:0.7em;border:1px solid #888;margin-right:0.6em"
    fill = f"display:block;height:100%;width:{share:.1%};background-color:#4488cc"
    return f'<span style="{box}"><span style="{fill}"></span></span>'


def _sections(summary: Summary) -> dict[str, list[_Row]]:
    sections = {
        "Settings": [_Row(k, repr(v)) for k, v in summary.settings.items() if v is not None],
        "Steps": list(_step_rows(summary)),
        "Data": [_Row(name, _leaf_text(leaf)) for name, leaf in summary.leaves.items()],
        "Episodes": list(_episode_rows(summary)),
        "Priorities": list(_priority_rows(summary)),
        "Memory": list(_memory_rows(summary)),
        "Problems": list(_problem_rows(summary)),
    }
    return {title: rows for title, rows in sections.items() if rows}


def _step_rows(summary: Summary) -> Iterator[_Row]:
    fill, sizes = summary.size / summary.capacity, summary.sizes
    yield _Row("stored", f"{summary.size:,} of {summary.capacity:,} ({fill:.1%})", fill)
    if len(sizes) > 1 and sizes.min() == sizes.max():
        yield _Row("per env", f"{sizes[0]:,} each")
    elif 1 < len(sizes) <= _MAX_LISTED:
        yield _Row("per env", "  ".join(f"{size:,}" for size in sizes))
    elif len(sizes) > 1:
        yield _Row("per env", _spread(sizes))
    yield _Row("can be sampled", f"{summary.drawable:,}")


def _leaf_text(leaf: dict[str, Any]) -> str:
    parts = [f"{leaf['dtype']}{list(leaf['shape'])}"]
    if leaf["min"] is not None:
        parts.append(f"from {_number(leaf['min'])} to {_number(leaf['max'])}")
    if leaf["not_finite"]:
        counts = {"NaN": leaf["nans"], "infinite": leaf["not_finite"] - leaf["nans"]}
        first = leaf["first_not_finite"]
        parts.append(
            " and ".join(f"{number:,} {kind}" for kind, number in counts.items() if number)
        )
        parts.append(f"first at env {first.env}, position {first.position}")
    return ", ".join(parts)


def _episode_rows(summary: Summary) -> Iterator[_Row]:
    if summary.returns is None or summary.lengths is None:
        return
    count = len(summary.lengths)
    yield _Row("stored", f"{summary.episodes:,}, of which {count:,} complete")
    yield _Row("terminated", f"{summary.terminations:,}")
    yield _Row("truncated", f"{summary.truncations:,}")
    yield _Row("ended with no flag", f"{summary.cuts:,} since init")
    if not count:
        return
    yield _Row("length", _spread(summary.lengths))
    parts = list(np.ndindex(summary.returns.shape[1:]))
    if len(parts) > _MAX_LISTED:
        yield _Row(f"return, all {len(parts)} parts", _spread(summary.returns))
        return
    for part in parts:
        yield _Row(f"return{list(part) or ''}", _spread(summary.returns[:, *part]))


def _priority_rows(summary: Summary) -> Iterator[_Row]:
    if summary.priorities is not None:
        yield _Row("spread", ", ".join(f"{k} {v:.3g}" for k, v in summary.priorities.items()))
    if summary.effective_size is not None:
        share = summary.effective_size / summary.drawable
        value = f"{summary.effective_size:,.0f} of {summary.drawable:,} ({share:.1%})"
        yield _Row("effective sample size", value, share)


def _memory_rows(summary: Summary) -> Iterator[_Row]:
    for name, size in summary.memory.items():
        yield _Row(name, format_bytes(size), size / summary.nbytes)
    total = format_bytes(summary.nbytes)
    if summary.naive_nbytes > summary.nbytes:
        total += f" ({format_bytes(summary.naive_nbytes)} with obs and next_obs stored whole)"
    yield _Row("total", total)
    for name, ratio in summary.ratios.items():
        yield _Row(f"ratio reached by {name}", f"{ratio:.3g}")


def _problem_rows(summary: Summary) -> Iterator[_Row]:
    advice = " steps; check() says if that matters" if summary.left_early else ""
    yield _Row("evicted early", f"{summary.left_early:,}{advice}")
    if with_nans := [name for name, leaf in summary.leaves.items() if leaf["nans"]]:
        yield _Row("NaNs", f"in {', '.join(with_nans)}")
    for name, number in summary.faults.items():
        yield _Row("fault", f"{number:,} {FAULTS[name]}")
    if not summary.faults:
        yield _Row("faults", "0")


def _spread(values: np.ndarray) -> str:
    finite, parts = values[np.isfinite(values)], []
    if finite.size:
        figures = {"mean": finite.mean(), "min": finite.min(), "max": finite.max()}
        parts.append(", ".join(f"{name} {_number(x)}" for name, x in figures.items()))
    if finite.size < values.size:
        parts.append(f"{values.size - finite.size:,} not finite")
    return "; ".join(parts)


def _number(x: float) -> str:
    return f"{x:,.0f}" if 1e3 <= abs(x) < 1e10 else f"{x:.4g}"


def summarize(setup: Setup, state: State, settings: dict[str, Any]) -> Summary:
    """Describes a state. Only each step's reward, flags and priority come to the host."""
    steps, schema = read_step_table("describe", setup, state), state.store.layout.schema
    capacity, names = setup.num_envs * setup.steps_per_env, stored_leaves(schema)
    return Summary(
        settings=settings | _placement(setup),
        capacity=capacity,
        size=int(steps.cursor.size.sum()),
        sizes=steps.cursor.size.copy(),
        drawable=int(steps.drawable.sum()),
        leaves={
            names[i]: _leaf_summary(schema.leaves[i], found, steps.cursor)
            for i, found in leaf_stats(state, list(names)).items()
        },
        **(_episode_summary(steps) if schema.episodic else {}),
        **_priority_summary(steps),
        memory=_memory(state),
        nbytes=total_bytes(state),
        naive_nbytes=capacity * total_bytes(schema.leaves),
        ratios=_ratios(state),
        left_early=int(steps.cursor.left_early.sum()),
        faults=count_faults(state),
    )


def _placement(setup: Setup) -> dict[str, Any]:
    if setup.on_device is not None:
        return {name: x and str(x) for name, x in vars(setup.on_device).items()}
    return {} if setup.mesh_axis is None else {"shards": setup.mesh_axis.size}


def _leaf_summary(leaf: Leaf, found: LeafStats, cursor: Cursor) -> dict[str, Any]:
    low, high = found.low.min().item(), found.high.max().item()
    not_finite = int(found.not_finite.sum(dtype=np.int64))
    return {
        "shape": leaf.shape,
        "dtype": leaf.dtype,
        "min": low if low <= high else None,
        "max": high if low <= high else None,
        "not_finite": not_finite,
        "nans": int(found.nans.sum(dtype=np.int64)),
        "first_not_finite": oldest_step(cursor, found.not_finite_age)[1] if not_finite else None,
    }


def _episode_summary(steps: StepTable) -> dict[str, Any]:
    spans, table = steps.spans, steps.episode_table()
    return {
        "episodes": len(spans.end),
        "terminations": int((spans.end == TERMINATED).sum()),
        "truncations": int((spans.end == TRUNCATED).sum()),
        "cuts": int(steps.cursor.cuts.sum()),
        "returns": steps.returns,
        "lengths": table["length"],
        "episode_table": table,
        "episode_index": Index(table["env"], table["position"]),
    }


def _priority_summary(steps: StepTable) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if steps.mass is not None:
        if not (mass := steps.mass[steps.drawable].astype(float)).any():
            return {}
        found["effective_size"] = float(mass.sum() ** 2 / (mass**2).sum())
    if steps.priority is not None and steps.drawable.any():
        quantiles = np.quantile(steps.priority[steps.drawable].astype(float), [0, 0.5, 0.99, 1])
        names = "min", "median", "p99", "max"
        found["priorities"] = dict(zip(names, quantiles.tolist(), strict=True))
    return found


def _ratios(state: State) -> dict[str, float]:
    layout = state.store.layout
    if not layout.tile_plans or not (usage := FrameUsage.of(state)).frames.any():
        return {}
    return {layout.schema.leaves[i].path: usage.ratio(i) for i in usage.tiles}


def _memory(state: State) -> dict[str, int]:
    store, layout, schema = state.store, state.store.layout, state.store.layout.schema
    frames = dict(zip(schema.under("obs"), store.frames, strict=True))
    flags = schema.under("terminated") + schema.under("truncated")

    def leaf_bytes(number: int, leaf: Leaf) -> int:
        if number in layout.tile_plans:
            return total_bytes(frames[number])
        row = layout.packings[number].nbytes if number in layout.packings else total_bytes([leaf])
        return store.num_envs * (layout.frames if number in frames else layout.capacity) * row

    memory = {
        name: leaf_bytes(i, schema.leaves[i])
        for i, name in stored_leaves(schema).items()
        if i not in flags
    }
    if state.sampler_state is not None:
        memory["priorities"] = total_bytes(state.sampler_state)
    return memory | {"bookkeeping": total_bytes(state) - sum(memory.values())}
