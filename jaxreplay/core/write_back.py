"""`write` with a `Batch`: finds the steps that its data are of, and writes the valid ones."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxreplay.core import calls, sizing
from jaxreplay.core.call import call
from jaxreplay.core.kinds import FLAGS, INDEX, MASK, WHOLE, Result
from jaxreplay.core.setup import Setup
from jaxreplay.core.state import State
from jaxreplay.records import Batch, Index, Span, Trajectory, span_of
from jaxreplay.validation.records import check_fields


def write_batch(
    setup: Setup, state: State, batch: Batch, values: dict[int, Any], mask: Any, *, local: bool
) -> State:
    """Writes `values`, which are shaped like `batch.data`, or raises if they have no place."""
    schema, span, data = state.store.layout.schema, span_of(batch), batch.data
    if span is None:
        raise ValueError(
            "write: this batch does not say which steps its data are of. It comes from a view of "
            "your own, or from a mix() of sequences with different burn-ins. Pass an Index with "
            "one step for each value in fields, such as batch.index."
        )
    if not span.stored_rewards and values.keys() & schema.under("reward"):
        raise ValueError(
            "write: fields has a reward, but this batch's rewards are not those of its stored "
            "steps: NStep summed them, or hindsight() gave them another goal. Leave it out. To "
            "change stored rewards, write back read(state, batch.index, view=rp.Items())."
        )
    valid_steps = None
    if schema.episodic and span.length is not None:
        if not isinstance(data, Trajectory) or data.valid is None:
            raise TypeError(
                "write: batch.data must be a Trajectory with its `valid`, which tells steps from "
                "padding. Pass the batch as sample() or read() gave it."
            )
        valid_steps = data.valid
        if data.time_major != (span.axes_after_time > 0):  # As after `with_time_major`.
            span = span._replace(axes_after_time=int(data.time_major))
    given = batch.index, values, mask, batch.valid, valid_steps
    return _write_steps(setup, state, *given, span=span, local=local, where="write")


@call(
    index=INDEX,
    values=WHOLE,
    mask=FLAGS,
    valid=MASK,
    valid_steps=FLAGS,
    returns=Result.GLOBAL,
    donates=True,
    size=sizing.at_index,
)
def _write_steps(
    setup: Setup,
    state: State,
    index: Index,
    values: dict[int, Any],
    mask: Array | None,
    valid: Array,
    valid_steps: Array | None,
    *,
    span: Span,
    local: bool,
) -> State:
    rows, time = index.shape, None
    if span.length is not None:
        time = max(len(rows) - span.axes_after_time, 0)
        offsets = jnp.arange(span.start, span.start + span.length, dtype=jnp.int32)
        offsets = jnp.expand_dims(offsets, [k for k in range(len(rows) + 1) if k != time])
        index = index[(*[slice(None)] * time, None)].shift(offsets)
    steps = index.shape

    def of_each_step(flags: Array) -> Array:
        flags = flags.astype(bool)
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

    wanted = of_each_step(valid)
    if valid_steps is not None:
        if valid_steps.shape != steps:
            raise ValueError(
                f"write: batch.data.valid has shape {valid_steps.shape}, but the batch was read "
                f"as sequences of {steps}. Pass it uncut, and skip steps with mask=."
            )
        wanted &= of_each_step(valid_steps)
    if mask is not None:
        wanted &= of_each_step(mask)
    values = check_fields(state.store.layout.schema, values, steps, "as in batch.data, steps")
    wanted = wanted & jnp.ones_like(index.env, bool)
    local_axis = int(time == 0 and bool(rows))
    return calls.write(setup, state, index, values, wanted, local=local, local_axis=local_axis)
