"""Writes values that are shaped like a batch's data back to the steps that it was read from."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay.core import calls
from jaxreplay.core.call import KEEPS_STEPS, call
from jaxreplay.core.setup import Setup
from jaxreplay.core.sharding import FLAGS, INDEX, MASK, WHOLE, Result
from jaxreplay.core.state import State
from jaxreplay.records import Batch, Index, Offsets, Span, Trajectory, span_of
from jaxreplay.validation.records import check_fields
from jaxreplay.validation.schema import Schema, plain_keys


def write_batch(
    setup: Setup, state: State, batch: Batch, values: dict[int, Any], mask: Any, *, local: bool
) -> State:
    """Writes `values`, which are shaped like `batch.data`, or raises if they have no place."""
    schema, span, data = state.store.layout.schema, span_of(batch), batch.data
    if span is None:
        raise ValueError(
            "write: this batch does not say which steps its data are of. It comes from a view of "
            "your own, or from a mix() of views with different offsets. Pass an Index with one "
            "step for each value in fields, such as batch.index."
        )
    if not span.stored_rewards and values.keys() & schema.under("reward"):
        raise ValueError(
            "write: fields has a reward, but this batch's rewards are n-step sums, not those of "
            "single steps. Leave it out. To change stored rewards, write back the batch from "
            "read(state, batch.index, view=rp.Items())."
        )
    valid_steps, is_pad = None, {}
    if span.by_field:
        pads = {plain_keys(path): x for path, x in jax.tree.leaves_with_path(batch.is_pad)}
        for leaf in (schema.leaves[i] for i in values):
            if leaf.keys not in pads:
                raise ValueError(
                    f"write: fields{leaf.path} is not in this batch's Window, so its offsets are "
                    "unknown. Add it to the Window, or pass an Index, such as batch.index."
                )
        is_pad = {i: pads[schema.leaves[i].keys] for i in values}
    elif schema.episodic and span.offsets != 0:
        if not isinstance(data, Trajectory) or data.valid is None:
            raise TypeError(
                "write: batch.data must be a Trajectory with its `valid`, which tells steps from "
                "padding. Pass the batch as sample() or read() gave it."
            )
        valid_steps = data.valid
        if data.time_major != (span.axes_after_time > 0):  # As after `with_time_major`.
            span = span._replace(axes_after_time=int(data.time_major))
    given = batch.index, values, is_pad, batch.valid, mask, valid_steps
    return _write_steps(setup, state, *given, span=span, local=local, where="write")


def _steps_written(schema: Schema, given: list[Any], static: dict[str, Any]) -> float:
    offsets = (static["span"].offsets_of(schema.leaves[i].keys) for i in given[1])
    return np.prod(given[0].shape) * max(map(np.size, offsets), default=1)  # type: ignore[no-any-return]


@call(
    index=INDEX,
    values=WHOLE,
    is_pad=WHOLE,
    valid=MASK,
    mask=FLAGS,
    valid_steps=FLAGS,
    returns=Result.GLOBAL,
    changes=KEEPS_STEPS,
    size=_steps_written,
)
def _write_steps(
    setup: Setup,
    state: State,
    index: Index,
    values: dict[int, Any],
    is_pad: dict[int, Array],
    valid: Array,
    mask: Array | None = None,
    valid_steps: Array | None = None,
    *,
    span: Span,
    local: bool,
) -> State:
    schema, rows = state.store.layout.schema, index.shape
    by_offsets: dict[Offsets, dict[int, Any]] = {}
    for i, x in values.items():
        by_offsets.setdefault(span.offsets_of(schema.leaves[i].keys), {})[i] = x
    for offsets, leaves in by_offsets.items():
        time = None if isinstance(offsets, int) else max(len(rows) - span.axes_after_time, 0)
        steps = _at_offsets(index, offsets, time)
        real = ~is_pad[min(leaves)] if is_pad else valid_steps
        if real is not None and real.shape != steps.shape:
            raise ValueError(
                f"write: batch.{'is_pad' if is_pad else 'data.valid'} has shape {real.shape}, but "
                f"the batch was read as sequences of {steps.shape}. Pass it uncut, and skip steps "
                "with mask=."
            )
        wanted = jnp.ones_like(steps.env, bool)
        for flags in (valid, real, mask):
            if flags is not None:
                wanted &= _for_each_step(flags.astype(bool), rows, steps.shape, time)
        leaves = check_fields(schema, leaves, steps.shape, "as in batch.data, steps")
        local_axis = int(time == 0 and bool(rows))
        state = calls.write(setup, state, steps, leaves, wanted, local=local, local_axis=local_axis)
    return state


def _at_offsets(index: Index, offsets: int | Sequence[int], time: int | None) -> Index:
    """The steps at `offsets` from each of `index`, which run along a new axis `time`."""
    if time is None:
        return index.shift(np.int32(offsets)) if offsets else index  # type: ignore[arg-type]
    others = [k for k in range(len(index.shape) + 1) if k != time]
    shifts = np.expand_dims(np.array(offsets, np.int32), others)
    return index[(*[slice(None)] * time, None)].shift(shifts)


def _for_each_step(
    flags: Array, rows: tuple[int, ...], steps: tuple[int, ...], time: int | None
) -> Array:
    """Bools for each row, or for each step, in a shape that broadcasts to `steps`."""
    if time is not None and flags.shape == rows:
        return jnp.expand_dims(flags, time)
    fits = all(n in (1, size) for n, size in zip(flags.shape, steps, strict=False))
    if flags.ndim not in (0, len(steps)) or not fits:
        per_step = "" if time is None else f", or one per step with shape {steps}"
        raise ValueError(
            f"write: mask has shape {flags.shape}, but must have one bool per row with shape "
            f"{rows}{per_step}. Reshape it."
        )
    return flags
