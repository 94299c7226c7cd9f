"""The block in which host records wait, so that many adds cost one transfer and one dispatch.

It takes only what it is sure that the buffer would store. The buffer gets the rest, and with it
the job of saying what is wrong.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxreplay.backend.bits import from_words
from jaxreplay.records import PyTree, Trajectory
from jaxreplay.validation.arguments import priority_from_host
from jaxreplay.validation.casting import cast_host_value
from jaxreplay.validation.records import record_leaves
from jaxreplay.validation.schema import Leaf, Schema

_LENGTHS = 1, 4, 16, 64
"""The time steps that are sent at once. Each compiles, so a block is padded to the next."""
BLOCK_BYTES = 2**22
_PACKED_BYTES = 2**10
"""A larger leaf crosses as an array of its own, since unpacking it costs more than a transfer."""

_OPTIONS = {
    name: Leaf((), name, (), np.dtype(dtype), is_flag=dtype == "bool")
    for name, dtype in {
        "mask": "bool",
        "first": "bool",
        "drawable": "bool",
        "priority": "f4",
    }.items()
}
_WITHOUT_NEUTRAL_VALUE = frozenset({"drawable", "priority"})
"""Either all the steps of a block have such an option, or none."""
_SCALARS = bool, int, float


class Steps(NamedTuple):
    """The checked host arrays of one `add` or `extend`."""

    leaves: list[Any]
    options: dict[str, Any]
    length: int
    envs: Any
    """One env's number, several in an array, or None for all."""


class Staging:
    """Steps `[T, N]`, each a row of 32-bit words, with a mask of those that were given.

    Attributes:
        used: The time steps in which any env has a step.
        extra_options: The options that these steps have beside `mask` and `first`.
    """

    def __init__(self, schema: Schema, num_envs: int) -> None:
        self._schema, self._num_envs = schema, num_envs
        row_bytes = num_envs * sum(map(_bytes, schema.leaves))
        self._length = max(x for x in _LENGTHS if x == 1 or x * row_bytes <= BLOCK_BYTES)
        """At 1 nothing waits: there is no transfer to share, and one env would send all."""
        lead, columns = (self._length, num_envs), _columns(schema)
        offsets, size = _offsets(columns)
        self._words = np.zeros((*lead, size // 4), np.uint32)

        def array(leaf: Leaf, offset: int | None) -> np.ndarray:
            if offset is None:
                return np.zeros(lead + leaf.shape, leaf.dtype)
            part = self._words.view(np.uint8)[..., offset : offset + _bytes(leaf)]
            return part.view(leaf.dtype).reshape(lead + leaf.shape, copy=False)

        arrays = list(map(array, columns, offsets))
        self._large = [x for x, offset in zip(arrays, offsets, strict=True) if offset is None]
        self._leaves = arrays[: len(schema.leaves)]
        self._options = dict(zip(_OPTIONS, arrays[len(schema.leaves) :], strict=True))
        self._rows = [[x[t] for x in self._leaves] for t in range(self._length)]
        self._mask, self._first = self._options["mask"], self._options["first"]
        self._as_trajectory: Any = schema.episodic and jax.tree.structure(
            Trajectory(**vars(schema.example()), valid=True, first=True)
        )
        self._free_for_all = 0
        self._free: dict[int, int] = {}
        """An env's next time step, where that is later than `_free_for_all`."""
        self.used = 0
        self.extra_options: frozenset[str] = frozenset()

    def put_if_exact(self, record: PyTree) -> bool:
        """Does `checked` and `put` in a third of their time, for the commonest `add`.

        That has no options, and NumPy arrays of the stored shapes and dtypes for every env.
        """
        if (t := self.used) == self._length or self._length == 1 or self.extra_options:
            return False
        valid, first = True, None
        try:
            if type(record) is Trajectory and self._as_trajectory:
                *leaves, valid, first = self._as_trajectory.flatten_up_to(record)
                if not (_is_like(valid, self._mask[t]) and _is_like(first, self._first[t])):
                    return False
            else:
                leaves = self._schema.structure.flatten_up_to(record)
        except (ValueError, TypeError):
            return False
        for row, x in zip(self._rows[t], leaves, strict=True):
            if not _is_like(x, row):
                return False
            row[...] = x
        self.used = self._free_for_all = t + 1
        if first is not None:
            self._first[t] = first
        self._mask[t] = valid
        return True

    def checked(
        self, where: str, record: PyTree, env: int | None, options: dict[str, Any]
    ) -> Steps | None:
        """The arguments of `add` or `extend` as host arrays, or None if they cannot wait here."""
        schema, given = self._schema, list(options.items())
        if isinstance(record, Trajectory):
            if where == "extend" and not record.time_major:
                return None
            given += ("mask", record.valid), ("first", record.first)
            record = record.transitions()
        leaves = record_leaves(where, schema, record)
        envs: Any = env
        rows: tuple[int, ...] = () if env is not None else (self._num_envs,)
        if (ids := options.get("env_ids")) is not None:
            if (envs := self._distinct_envs(ids)) is None:
                return None
            rows = envs.shape
        length = 1
        if where == "extend":
            length = (getattr(leaves[0], "shape", None) or (0,))[0]
            rows = (length, *rows)
        if not 0 < length <= self._length or self._length == 1:
            return None

        for k, leaf in enumerate(schema.leaves):
            x = leaves[k]
            if type(x) is np.ndarray and x.dtype == leaf.dtype and x.shape == rows + leaf.shape:
                continue
            leaves[k] = _on_host(where, f"record{leaf.path}", leaf, x, rows)
            if leaves[k] is None:
                return None
        found: dict[str, Any] = {}
        for name, x in given:
            if x is None or name == "env_ids":
                continue
            if name not in _OPTIONS or (name == "first" and not schema.episodic):
                return None
            x = priority_from_host(x) if name == "priority" else x
            if (x := _on_host(where, name, _OPTIONS[name], x, rows)) is None:
                return None
            if name in found:
                x = x & found[name] if name == "mask" else x | found[name]
            found[name] = x
        return Steps(leaves, found, length, envs)

    def fits(self, steps: Steps) -> bool:
        """Whether the steps can join those that wait."""
        return (
            self._start(steps) + steps.length <= self._length
            and extra_options(steps) == self.extra_options
        )

    def put(self, steps: Steps) -> None:
        """Copies steps in. The mask is set last, so an interrupt leaves all of them or none."""
        start, envs = self._start(steps), steps.envs
        end = start + steps.length
        at = slice(start, end) if envs is None else (slice(start, end), envs)
        for array, x in zip(self._leaves, steps.leaves, strict=True):
            array[at] = x
        self.used = max(self.used, end)
        if type(envs) is int:
            self._free[envs] = end
        else:
            self._free_for_all = end
        for name, x in steps.options.items():
            if name != "mask":
                self._options[name][at] = x
        self._mask[at] = steps.options.get("mask", True)

    def arrays(self) -> list[np.ndarray]:
        """What `unpack` takes. They are copies, since a device may read them at any later time."""
        length = 1 if self.used <= 1 else min(x for x in _LENGTHS if x >= self.used)
        return [x[:length].copy() for x in (self._words, *self._large)]

    def clear(self) -> None:
        self._mask[: self.used] = self._first[: self.used] = False
        self.used = self._free_for_all = 0
        self._free.clear()

    def _start(self, steps: Steps) -> int:
        if type(steps.envs) is int:
            return max(self._free_for_all, self._free.get(steps.envs, 0))
        return self.used

    def _distinct_envs(self, ids: Any) -> np.ndarray | None:
        if not isinstance(ids, np.ndarray | list | tuple) or np.ndim(ids) != 1:
            return None
        ids = np.asarray(ids)
        known = {x for x in ids.tolist() if type(x) is int and 0 <= x < self._num_envs}
        return ids if 0 < len(known) == len(ids) else None


def extra_options(steps: Steps) -> frozenset[str]:
    return _WITHOUT_NEUTRAL_VALUE.intersection(steps.options)


def unpack(
    schema: Schema, extra: frozenset[str], arrays: list[Array]
) -> tuple[PyTree, dict[str, Any]]:
    """The records and the options for `Buffer.extend`, from `Staging.arrays` on a device."""
    columns, large = _columns(schema), iter(arrays[1:])
    values = [
        next(large) if offset is None else from_words(arrays[0], leaf.dtype, leaf.shape, offset)
        for leaf, offset in zip(columns, _offsets(columns)[0], strict=True)
    ]
    options = dict(zip(_OPTIONS, values[len(schema.leaves) :], strict=True))
    names = {"mask", *extra, *["first"] * schema.episodic}
    return schema.structure.unflatten(values[: len(schema.leaves)]), {x: options[x] for x in names}


def _is_like(x: Any, row: np.ndarray) -> bool:
    return type(x) is np.ndarray and x.dtype == row.dtype and x.shape == row.shape


def _on_host(where: str, name: str, leaf: Leaf, value: Any, rows: tuple[int, ...]) -> Any:
    """`value` in the leaf's dtype, or None if it has another shape or is better left on a device.

    With no `rows` it is one env's, and so is worth fetching from anywhere.
    """
    kind = type(value)
    if kind is bool and leaf.dtype == bool:
        return None if leaf.shape else value
    if isinstance(value, jax.Array):
        near = getattr(value.device, "platform", None) == "cpu" and _bytes(leaf) <= _PACKED_BYTES
        if value.dtype != leaf.dtype or (rows and not near):
            return None
        value.block_until_ready()  # Without it, a failed computation hangs the fetch.
        value = np.asarray(value) if near else jax.device_get(value)
    elif not (isinstance(value, np.ndarray | np.generic) and value.dtype == leaf.dtype):
        value = cast_host_value(where, name, value, leaf.dtype, leaf.is_flag)
        if isinstance(value, jax.Array):  # It was a list of them.
            return None
    for_every_row = kind in _SCALARS and not leaf.shape
    return value if for_every_row or value.shape == rows + leaf.shape else None


def _columns(schema: Schema) -> list[Leaf]:
    return [*schema.leaves, *_OPTIONS.values()]


def _offsets(columns: list[Leaf]) -> tuple[list[int | None], int]:
    """The byte of a step's row at which each small leaf begins, and the bytes of a row."""
    offsets: list[int | None] = []
    size = 0
    for leaf in columns:
        packed = _bytes(leaf) <= _PACKED_BYTES
        offsets.append(size if packed else None)
        size += packed * -(-_bytes(leaf) // 4) * 4
    return offsets, size


def _bytes(leaf: Leaf) -> int:
    return leaf.size * leaf.dtype.itemsize
