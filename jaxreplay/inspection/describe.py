"""`describe`: works out the figures of a `Summary`."""

from typing import Any

import numpy as np

from jaxreplay.backend.memory import total_bytes
from jaxreplay.core.setup import Setup
from jaxreplay.core.state import State
from jaxreplay.inspection.check import count_faults
from jaxreplay.inspection.frame_use import FrameUse
from jaxreplay.inspection.summary import Summary
from jaxreplay.inspection.survey import TERMINATED, TRUNCATED, Survey, survey
from jaxreplay.inspection.values import Values, oldest_step, scan_values, stored_leaves
from jaxreplay.records import Index
from jaxreplay.storage.cursor import Cursor
from jaxreplay.validation.schema import Leaf


def summarize(setup: Setup, state: State, settings: dict[str, Any]) -> Summary:
    """Describes a state. Only each step's reward, flags and priority come to the host."""
    steps, schema = survey("describe", setup, state), state.store.layout.schema
    capacity, names = setup.num_envs * setup.steps_per_env, stored_leaves(schema)
    return Summary(
        settings=settings | _placement(setup),
        capacity=capacity,
        size=int(steps.cursor.size.sum()),
        sizes=steps.cursor.size.copy(),
        drawable=int(steps.drawable.sum()),
        leaves={
            names[i]: _leaf(schema.leaves[i], found, steps.cursor)
            for i, found in scan_values(state, list(names)).items()
        },
        **(_episodes(steps) if schema.episodic else {}),
        **_priorities(steps),
        memory=_memory(state),
        nbytes=total_bytes(state),
        naive_nbytes=capacity * total_bytes(schema.leaves),
        ratios=_ratios(state),
        left_early=int(steps.cursor.left_early.sum()),
        faults=count_faults(state),
    )


def _placement(setup: Setup) -> dict[str, Any]:
    if setup.home is not None:
        return {name: x and str(x) for name, x in vars(setup.home).items()}
    return {} if setup.mesh_axis is None else {"shards": setup.mesh_axis.size}


def _leaf(leaf: Leaf, found: Values, cursor: Cursor) -> dict[str, Any]:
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


def _episodes(steps: Survey) -> dict[str, Any]:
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


def _priorities(steps: Survey) -> dict[str, Any]:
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
    if not layout.tile_plans or not (use := FrameUse.of(state)).frames.any():
        return {}
    return {layout.schema.leaves[i].path: use.ratio(i) for i in use.tiles}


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
