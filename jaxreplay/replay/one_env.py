"""Records with and without an env axis: the example for `init`, and the record of `add(env=)`."""

from typing import Any

import jax
import numpy as np

from jaxreplay.buffer import Buffer
from jaxreplay.core.base import setup_of
from jaxreplay.records import PyTree, Trajectory, Transition
from jaxreplay.replay.in_memory import unplaced
from jaxreplay.validation.records import record_leaves
from jaxreplay.validation.schema import Schema


def example_from(
    buffer: Buffer, where: str, record: PyTree, env: int | None, options: dict[str, Any]
) -> PyTree:
    """One step of one env of a first record. It raises if the buffer would refuse that call."""
    ids = options.get("env_ids")
    num_envs = buffer.num_envs if ids is None else np.size(ids)
    axes = 0 if env is not None else 1 + (where == "extend")
    env_axis = axes - 1 if getattr(record, "time_major", True) else 0

    def one(path: Any, x: Any) -> Any:
        if not hasattr(x, "shape"):
            return x  # A Python scalar stands for every row.
        if axes and (x.ndim < axes or x.shape[env_axis] != num_envs):
            raise ValueError(
                f"{where}: record{jax.tree_util.keystr(path)} has shape {x.shape}, but must have "
                f"{num_envs} envs along axis {env_axis}. For one step of one env, with no env "
                "axis, use add(record, env=i)."
            )
        return np.broadcast_to(np.zeros((), x.dtype), x.shape[axes:]) if axes else x

    steps = record.transitions() if isinstance(record, Trajectory) else record
    if isinstance(steps, Transition) and type(steps.reward) is int:
        steps = steps.replace(reward=0.0)  # An env may give 0 now, and 0.5 later.
    example = jax.tree.map_with_path(one, steps)
    if env is not None:
        record, options = with_env_axis(Schema.of(example), record, env, options)
    traceable = unplaced(buffer)
    with setup_of(where, buffer).outside_any_mesh():
        jax.eval_shape(
            lambda: getattr(traceable, where)(traceable.init(example), record, **options)
        )
    return example


def with_env_axis(
    schema: Schema, record: PyTree, env: int, options: dict[str, Any]
) -> tuple[PyTree, dict[str, Any]]:
    """Turns the arguments of `Replay.add(env=)` into those of `Buffer.add`."""

    def one_row(name: str, x: Any, shape: tuple[int, ...] = ()) -> Any:
        if x is None or (type(x) in (bool, int, float) and not shape):
            return x
        array = x if hasattr(x, "shape") else np.asarray(x)
        if array.shape != shape:
            raise ValueError(
                f"add: {name} has shape {array.shape}, but with env= it must have shape {shape}: "
                "one step of one env, with no env axis. Reshape it, or leave env= out."
            )
        return array[None] if array is x else [x]

    options = {name: one_row(name, x) for name, x in options.items()} | {"env_ids": [env]}
    steps = record.transitions() if isinstance(record, Trajectory) else record
    pairs = zip(schema.leaves, record_leaves("add", schema, steps), strict=True)
    steps = schema.structure.unflatten(one_row(f"record{x.path}", y, x.shape) for x, y in pairs)
    if isinstance(record, Trajectory):
        flags = {x: one_row(f"record.{x}", getattr(record, x)) for x in ("valid", "first")}
        steps = Trajectory(**vars(steps), **flags)
    return steps, options
