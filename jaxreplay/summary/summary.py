"""`Summary`, and how its figures are worked out."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxreplay.samplers import Prioritized
from jaxreplay.state import State, host_faults, total_bytes
from jaxreplay.storage.schema import Leaf
from jaxreplay.summary import render
from jaxreplay.summary.survey import OPEN, TERMINATED, TRUNCATED, Survey, survey

if TYPE_CHECKING:
    from jaxreplay.buffer import Buffer


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Summary:
    """What `Buffer.describe` returns. It prints as text, and as a table in a notebook.

    It holds Python and NumPy values only. Those about episodes are `None` for plain records, and
    those about priorities are `None` unless `Prioritized` has something to draw.

    Attributes:
        settings: The buffer's, by name.
        capacity: Steps that fit, over all envs.
        size: Steps held.
        sizes: `[N]`. Steps held by each env.
        drawable: Steps at which the buffer's view can be drawn.
        episodes: Episodes that have a step in the buffer, open ones included.
        terminations: Of those, how many ended with `terminated`.
        truncations: How many ended with `truncated` alone.
        cuts: Episodes that ended with no flag, as at a manual reset. Counted since `init`.
        returns: `[E]`, or with the reward's trailing axes. The undiscounted return of each ended
            episode that is held whole, by env, oldest first.
        lengths: `[E]`. Their steps.
        priorities: The `"min"`, `"median"`, `"p99"` and `"max"` absolute priority of the drawable
            steps. `None` if `alpha` is 0, which keeps no priorities.
        effective_size: `1 / sum(probability**2)`: a uniform buffer of this many steps repeats
            itself as often.
        memory: Bytes by leaf, such as `".extras['logits']"`, then `"priorities"` and
            `"bookkeeping"`. Those of `.obs` cover `next_obs`; the two flags are bookkeeping.
        nbytes: Their sum, over all devices.
        naive_nbytes: What one array per leaf would take, with `obs` and `next_obs` stored whole.
        left_early: Steps that left because the reserve ran out. Counted since `init`.
        faults: What traced calls left out, by cause. Empty if `check` would not raise.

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
    episodes: int | None = None
    terminations: int | None = None
    truncations: int | None = None
    cuts: int | None = None
    returns: np.ndarray | None = None
    lengths: np.ndarray | None = None
    priorities: dict[str, float] | None = None
    effective_size: float | None = None
    memory: dict[str, int]
    nbytes: int
    naive_nbytes: int
    left_early: int
    faults: dict[str, int]

    def __repr__(self) -> str:
        return render.as_text(self)

    def _repr_html_(self) -> str:
        return render.as_html(self)


def summarize(buffer: Buffer, state: State) -> Summary:
    """*Host.* It reads every step's reward, flags and priority, and no observation."""
    steps, schema = survey(buffer, state), state.store.layout.schema
    capacity = buffer.num_envs * buffer.steps_per_env
    return Summary(
        settings=_settings(buffer),
        capacity=capacity,
        size=int(steps.cursor.size.sum()),
        sizes=steps.cursor.size.copy(),
        drawable=int(steps.drawable.sum()),
        **(_episodes(steps) if schema.episodic else {}),
        **(_priorities(steps, buffer.sampler) if isinstance(buffer.sampler, Prioritized) else {}),
        memory=_memory(state),
        nbytes=total_bytes(state),
        naive_nbytes=capacity * total_bytes(schema.leaves),
        left_early=int(steps.cursor.left_early.sum()),
        faults=host_faults(state),
    )


def _settings(buffer: Buffer) -> dict[str, Any]:
    settings = {f.name: getattr(buffer, f.name) for f in dataclasses.fields(buffer) if f.repr}
    if buffer.placement is not None:
        settings["shards"] = buffer.placement.size
    return settings


def _episodes(steps: Survey) -> dict[str, Any]:
    spans = steps.spans
    whole = spans.begun & (spans.end != OPEN)
    return {
        "episodes": len(whole),
        "terminations": int((spans.end == TERMINATED).sum()),
        "truncations": int((spans.end == TRUNCATED).sum()),
        "cuts": int(steps.cursor.cuts.sum()),
        "returns": steps.returns()[whole],
        "lengths": spans.length[whole],
    }


def _priorities(steps: Survey, sampler: Prioritized) -> dict[str, Any]:
    assert steps.mass is not None
    mass = steps.mass[steps.drawable].astype(float)
    if not mass.any():
        return {}
    found: dict[str, Any] = {"effective_size": float(mass.sum() ** 2 / (mass**2).sum())}
    if sampler.alpha:
        quantiles = np.quantile(steps.priorities(sampler), [0, 0.5, 0.99, 1]).tolist()
        found["priorities"] = dict(zip(("min", "median", "p99", "max"), quantiles, strict=True))
    return found


def _memory(state: State) -> dict[str, int]:
    layout, schema = state.store.layout, state.store.layout.schema
    splits = dict(zip(schema.under("obs"), layout.splits, strict=True))
    elsewhere = {i for name in ("next_obs", "terminated", "truncated") for i in schema.under(name)}

    def elements(number: int, leaf: Leaf) -> int:
        if number in splits:
            return layout.frames * splits[number].frame_size
        return layout.capacity * leaf.size

    memory = {
        leaf.path or "record": state.store.num_envs * elements(i, leaf) * leaf.dtype.itemsize
        for i, leaf in enumerate(schema.leaves)
        if i not in elsewhere
    }
    if state.priorities is not None:
        memory["priorities"] = total_bytes(state.priorities)
    return memory | {"bookkeeping": total_bytes(state) - sum(memory.values())}
