"""Checks of the records given to `add`, `extend` and `write`, against the schema.

As in `arguments.py`, `*_from_host` runs on every call and `check_*` while tracing.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay.records import PyTree, Trajectory, Transition
from jaxreplay.validation import arguments
from jaxreplay.validation.casting import cast_device_value, cast_host_value
from jaxreplay.validation.schema import Leaf, Schema, ordered_like, plain_keys

_WRITABLE = ("action", "reward", "extras")


class AddArguments(NamedTuple):
    """The arrays given to `add` or `extend`, with the caller's leading axes."""

    leaves: list[Any]
    """The record's, in the schema's order."""
    env_ids: Any
    masks: dict[str, Any]
    """By the user's name for each. A step is stored if all are true."""
    firsts: dict[str, Any]
    """Likewise. It starts an episode if any is true."""
    priority: Any
    drawable: Any = None


class _PythonScalar(NamedTuple):
    """Stands for every row, which an array of no axes does not."""

    value: Any


def add_arguments_from_host(
    where: str,
    schema: Schema,
    record: PyTree,
    mask: Any = None,
    env_ids: Any = None,
    first: Any = None,
    priority: Any = None,
    drawable: Any = None,
) -> tuple[AddArguments, int | None]:
    """Flattens the record and casts host values. Also returns the time axis: None for `add`."""
    time_axis: int | None = 0 if where == "extend" else None
    masks, firsts = {}, {}
    if mask is not None:
        masks["mask"] = arguments.mask_from_host(where, "mask", mask)
    if first is not None:
        schema.require_episodes(f"{where}: first=")
        firsts["first"] = arguments.mask_from_host(where, "first", first)
    if isinstance(record, Trajectory):
        time_axis = None if time_axis is None else int(not record.time_major)
        for flags, name in ((masks, "valid"), (firsts, "first")):
            if (flag := getattr(record, name)) is not None:
                flags[f"record.{name}"] = arguments.mask_from_host(where, f"record.{name}", flag)
        record = record.transitions()
    leaves = [
        x if isinstance(x, jax.Array) else leaf_from_host(where, "record", leaf, x)
        for leaf, x in zip(schema.leaves, record_leaves(where, schema, record), strict=True)
    ]
    env_ids = arguments.env_ids_from_host(where, env_ids)
    priority = arguments.priority_from_host(priority)
    drawable = arguments.mask_from_host(where, "drawable", drawable)
    return AddArguments(leaves, env_ids, masks, firsts, priority, drawable), time_axis


def fields_from_host(schema: Schema, fields: PyTree) -> dict[int, Any]:
    """The arrays of `write`'s partial record, by leaf number."""
    writable = {
        leaf.keys: number
        for number, leaf in enumerate(schema.leaves)
        if not schema.episodic or leaf.keys[0] in _WRITABLE
    }
    pairs = jax.tree.leaves_with_path(
        fields, is_leaf=lambda path, _: plain_keys(path) in writable, is_leaf_takes_path=True
    )
    values = {}
    for path, value in pairs:
        if (number := writable.get(plain_keys(path))) is None:
            names = ", ".join(f"record{schema.leaves[i].path}" for i in writable.values())
            raise ValueError(
                f"write: fields{jax.tree_util.keystr(path)} is not a leaf that can be written. "
                f"Those are: {names}."
            )
        values[number] = leaf_from_host("write", "fields", schema.leaves[number], value)
    return values


def record_leaves(where: str, schema: Schema, record: PyTree) -> list[Any]:
    """What `record` has at each of the schema's leaves. Dicts are matched by key."""
    if schema.episodic and isinstance(record, Transition):
        _check_next_obs(where, schema, record)
    try:
        return list(schema.structure.flatten_up_to(record))
    except (ValueError, TypeError):
        reordered = ordered_like(schema.example(), record)
    try:
        return list(schema.structure.flatten_up_to(reordered))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{where}: {_describe_mismatch(schema, record)}") from error


def _check_next_obs(where: str, schema: Schema, record: Transition) -> None:
    if record.next_obs is None and not schema.lacks_next_obs:
        raise ValueError(
            f"{where}: record.next_obs is None, but this buffer stores a next_obs with each step. "
            "Give it one, or give init() an example whose next_obs is None."
        )
    if record.next_obs is not None and schema.lacks_next_obs:
        raise ValueError(
            f"{where}: the record has a next_obs, but this buffer's steps have none. Pass "
            "record.replace(next_obs=None), as for what a Collector's collect() gives, or give "
            "init() an example that has one, which fill() needs."
        )


def check_add_arguments(
    schema: Schema, num_envs: int, given: AddArguments, time_axis: int | None
) -> AddArguments:
    """Returns the arguments with scalars broadcast, or raises for a wrong shape."""
    where = "add" if time_axis is None else "extend"
    env_ids = arguments.check_env_ids(where, given.env_ids)
    width = num_envs if env_ids is None else len(env_ids)
    length = steps_per_call(schema, given, time_axis)
    rows, axes = {
        None: ((width,), f"{width} envs"),
        0: ((length, width), f"{length} steps of {width} envs"),
        1: ((width, length), f"{width} envs of {length} steps"),
    }[time_axis]
    leaves = [
        check_leaf(where, "record", leaf, x, rows, axes)
        for leaf, x in zip(schema.leaves, given.leaves, strict=True)
    ]
    masks, firsts = (
        {name: arguments.check_per_row(where, name, x, rows) for name, x in flags.items()}
        for flags in (given.masks, given.firsts)
    )
    priority = arguments.check_per_row(where, "priority", given.priority, rows)
    drawable = arguments.check_per_row(where, "drawable", given.drawable, rows)
    return AddArguments(leaves, env_ids, masks, firsts, priority, drawable)


def check_fields(
    schema: Schema, values: dict[int, Any], rows: tuple[int, ...], axes: str = "a row per index"
) -> dict[int, Any]:
    """Returns `write`'s arrays in the stored dtypes, or raises for a wrong shape or dtype."""
    checked = {}
    for number, value in values.items():
        leaf = schema.leaves[number]
        value = check_leaf("write", "fields", leaf, value, rows, axes)
        checked[number] = cast_device_value("write", f"fields{leaf.path}", value, leaf.dtype)
    return checked


def steps_per_call(schema: Schema, given: AddArguments, time_axis: int | None) -> int:
    """`T`, as the first leaf with the right number of axes has it."""
    if time_axis is not None:
        for leaf, x in zip(schema.leaves, given.leaves, strict=True):
            if getattr(x, "ndim", 0) == len(leaf.shape) + 2:
                return int(x.shape[time_axis])
    return 1


def count_steps_by_env(
    where: str, num_envs: int, checked: AddArguments, time_axis: int | None
) -> np.ndarray:
    """`[N]`: the steps that an eager call brings. It raises for unknown or repeated `env_ids`."""
    used = np.ones(checked.leaves[0].shape[: 1 if time_axis is None else 2], bool)
    for mask in checked.masks.values():
        used &= np.array(mask) != 0
    steps = used.astype(int) if time_axis is None else used.sum(time_axis)
    if checked.env_ids is None:
        return steps
    ids = np.array(checked.env_ids)[steps > 0]
    if (unknown := ids[(ids < 0) | (ids >= num_envs)]).size:
        raise ValueError(
            f"{where}: env_ids holds {unknown[0]}, but the envs are 0 to {num_envs - 1}. "
            "Correct it, or skip that row with mask=."
        )
    if (repeated := np.flatnonzero(np.bincount(ids) > 1)).size:
        raise ValueError(
            f"{where}: env_ids holds {repeated[0]} more than once, which leaves the order of its "
            "steps unknown. Give an env's steps along the time axis of extend()."
        )
    return np.bincount(ids, steps[steps > 0], num_envs).astype(int)


def leaf_from_host(where: str, root: str, leaf: Leaf, value: Any) -> Any:
    array = cast_host_value(where, root + leaf.path, value, leaf.dtype, leaf.is_flag)
    return _PythonScalar(array) if type(value) in (bool, int, float) else array


def check_leaf(
    where: str, root: str, leaf: Leaf, value: Any, rows: tuple[int, ...], axes: str
) -> Any:
    if for_every_row := isinstance(value, _PythonScalar):
        value = value.value
    elif isinstance(value, jax.Array):  # It may have been a Python scalar before the user's jit.
        for_every_row = value.ndim == 0 and (value.weak_type or value.dtype == bool)  # type: ignore[attr-defined]
    if for_every_row and leaf.shape == ():
        return arguments.broadcast(value, rows)
    arguments.check_shape(where, root + leaf.path, value, rows, leaf.shape, axes)
    return value


def _describe_mismatch(schema: Schema, record: PyTree) -> str:
    stored = [leaf.path for leaf in schema.leaves]
    given = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(record)]
    kind = type(schema.example())
    if type(record) is not kind and len(stored) > 1:
        problem = f"the record is a {type(record).__name__}, but this buffer stores {kind.__name__}"
    else:
        parts = [f"record{path} is missing" for path in stored if path not in given]
        parts += [f"record{path} is not stored" for path in given if path not in stored]
        problem = "; ".join(parts) or (
            f"the record's structure is {jax.tree.structure(record)}, not {schema.structure}"
        )
    return f"{problem}. Match the structure of the example given to init(), or change that."
