"""A `Summary` as text and as HTML, from one list of rows."""

from __future__ import annotations

import html
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxreplay.state import in_units
from jaxreplay.storage.cursor import FAULTS

if TYPE_CHECKING:
    from jaxreplay.summary.summary import Summary

_MOST_LISTED = 8


class _Row(NamedTuple):
    name: str
    value: str
    share: float | None = None
    """Drawn as a bar in HTML."""


def as_text(summary: Summary) -> str:
    sections = _sections(summary)
    width = min(max(len(row.name) for rows in sections.values() for row in rows), 32)
    lines = []
    for title, rows in sections.items():
        lines += [title, *(f"  {row.name:<{width}}  {row.value}" for row in rows)]
    return "\n".join(lines)


def as_html(summary: Summary) -> str:
    left = 'style="text-align:left"'
    lines = []
    for title, rows in _sections(summary).items():
        lines.append(f'<tr><th colspan="2" {left}>{title}</th></tr>')
        for name, value, share in rows:
            bar = "" if share is None else f'<meter value="{share:.3f}"></meter> '
            cells = html.escape(name), bar + html.escape(value)
            lines.append("<tr>" + "".join(f"<td {left}>{cell}</td>" for cell in cells) + "</tr>")
    # The classes keep Jupyter from reading a name between two $ as mathematics.
    return "\n".join(['<table class="tex2jax_ignore mathjax_ignore">', *lines, "</table>"])


def _sections(summary: Summary) -> dict[str, list[_Row]]:
    sections = {
        "Settings": [_Row(k, repr(v)) for k, v in summary.settings.items() if v is not None],
        "Steps": list(_steps(summary)),
        "Episodes": list(_episodes(summary)),
        "Priorities": list(_priorities(summary)),
        "Memory": list(_memory(summary)),
        "Problems": list(_problems(summary)),
    }
    return {title: rows for title, rows in sections.items() if rows}


def _steps(summary: Summary) -> Iterator[_Row]:
    fill, sizes = summary.size / summary.capacity, summary.sizes
    yield _Row("held", f"{summary.size:,} of {summary.capacity:,} ({fill:.1%})", fill)
    if len(sizes) > 1 and sizes.min() == sizes.max():
        yield _Row("per env", f"{sizes[0]:,} each")
    elif 1 < len(sizes) <= _MOST_LISTED:
        yield _Row("per env", "  ".join(f"{size:,}" for size in sizes))
    elif len(sizes) > 1:
        yield _Row("per env", _spread(sizes))
    yield _Row("can be drawn", f"{summary.drawable:,}")


def _episodes(summary: Summary) -> Iterator[_Row]:
    if summary.returns is None or summary.lengths is None:
        return
    count = len(summary.lengths)
    yield _Row("held", f"{summary.episodes:,}, of which {count:,} ended and whole")
    yield _Row("terminated", f"{summary.terminations:,}")
    yield _Row("truncated", f"{summary.truncations:,}")
    yield _Row("ended with no flag", f"{summary.cuts:,} since init")
    if not count:
        return
    yield _Row("length", _spread(summary.lengths))
    parts = list(np.ndindex(summary.returns.shape[1:]))
    if len(parts) > _MOST_LISTED:
        yield _Row(f"return, all {len(parts)} parts", _spread(summary.returns))
        return
    for part in parts:
        yield _Row(f"return{list(part) or ''}", _spread(summary.returns[:, *part]))


def _priorities(summary: Summary) -> Iterator[_Row]:
    if summary.priorities is not None:
        yield _Row("spread", ", ".join(f"{k} {v:.3g}" for k, v in summary.priorities.items()))
    if summary.effective_size is not None:
        share = summary.effective_size / summary.drawable
        value = f"{summary.effective_size:,.0f} of {summary.drawable:,} ({share:.1%})"
        yield _Row("effective sample size", value, share)


def _memory(summary: Summary) -> Iterator[_Row]:
    for name, size in summary.memory.items():
        yield _Row(name, in_units(size), size / summary.nbytes)
    total = in_units(summary.nbytes)
    if summary.naive_nbytes > summary.nbytes:
        total += f" ({in_units(summary.naive_nbytes)} with obs and next_obs stored whole)"
    yield _Row("total", total)


def _problems(summary: Summary) -> Iterator[_Row]:
    advice = " steps; check() gives the mean_episode_length to pass" if summary.left_early else ""
    yield _Row("left early", f"{summary.left_early:,}{advice}")
    for name, number in summary.faults.items():
        yield _Row("fault", f"{number:,} {FAULTS[name]}")
    if not summary.faults:
        yield _Row("faults", "0")


def _spread(values: np.ndarray) -> str:
    with np.errstate(invalid="ignore"):
        figures = {"mean": values.mean(), "min": values.min(), "max": values.max()}
    return ", ".join(
        f"{name} {x:,.0f}" if 1e3 <= abs(x) < 1e10 else f"{name} {x:.4g}"
        for name, x in figures.items()
    )
