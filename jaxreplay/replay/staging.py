"""The block in which a replay's host records wait, so that many adds cost one dispatch.

Only small host data that passes every check is staged, so no error is delayed. All other data goes
straight to `Buffer.add` or `extend`, which stores it or says what is wrong.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay.core.blocks import SEPARATE, Unpacker, as_words, row_dtype, unpacker_for
from jaxreplay.records import PyTree, Trajectory
from jaxreplay.validation.arguments import priority_from_host
from jaxreplay.validation.casting import cast_host_value
from jaxreplay.validation.records import record_leaves
from jaxreplay.validation.schema import Leaf, Schema

_LENGTHS = 1, 4, 16, 64
"""Each length of a block needs its own compilation, so a block is padded up to one of these."""
BLOCK_BYTES = 2**22
_PACKED_BYTES = 2**10
"""A larger leaf is an array of its own, since unpacking it would cost more than its transfer."""

_OPTIONS = {
    name: Leaf((), name, (), np.dtype(dtype), is_flag=dtype == "?")
    for name, dtype in {"mask": "?", "first": "?", "drawable": "?", "priority": "f4"}.items()
}
_SAMPLER_OPTIONS = frozenset({"drawable", "priority"})
"""These have no default that could be filled in, so all steps of a block have the same ones."""
_SCALARS = bool, int, float


class HostSteps(NamedTuple):
    """The checked host arrays of one `add` or `extend`."""

    leaves: list[Any]
    options: dict[str, Any]
    length: int
    envs: Any
    """One env's number, several in an array, or None for all."""

    @property
    def sampler_options(self) -> frozenset[str]:
        return _SAMPLER_OPTIONS.intersection(self.options)


class Staging:
    """A block of steps `[T, N]`, with a mask of those that were given.

    Attributes:
        used: The number of time steps in which any env has a step.
    """

    def __init__(self, schema: Schema, num_envs: int) -> None:
        self._schema, self._num_envs = schema, num_envs
        step_bytes = num_envs * schema.nbytes
        self._length = max(x for x in _LENGTHS if x == 1 or x * step_bytes <= BLOCK_BYTES)
        columns = [*schema.leaves, *_OPTIONS.values()]
        self._row = row_dtype([(x.dtype, (num_envs, *x.shape)) for x in columns if _is_small(x)])
        block = np.zeros(self._length, self._row)
        free_names = iter(self._row.names or ())
        self._names = [next(free_names) if _is_small(x) else SEPARATE for x in columns]
        arrays = [
            block[name] if name else np.zeros((self._length, num_envs, *x.shape), x.dtype)
            for name, x in zip(self._names, columns, strict=True)
        ]
        self._words = as_words(block)
        self._large = [x for name, x in zip(self._names, arrays, strict=True) if not name]
        self._leaves = arrays[: len(schema.leaves)]
        self._options = dict(zip(_OPTIONS, arrays[len(schema.leaves) :], strict=True))
        self._mask, self._first = self._options["mask"], self._options["first"]
        self._next_time = 0
        """The first time step that no add for all envs has used."""
        self._next_time_of_env: dict[int, int] = {}
        """An env's next time step, where that is later than `_next_time`."""
        self.used = 0

    def unpacker(self, sampler_options: frozenset[str]) -> Unpacker:
        """Turns `arrays` into the records and the options of an `extend`."""
        count, wanted = len(self._leaves), {"mask", *sampler_options}
        wanted |= {"first"} if self._schema.episodic else set()
        options = {x: y for x, y in zip(_OPTIONS, self._names[count:], strict=True) if x in wanted}
        names, structure = jax.tree.flatten(options)
        both = jax.tree_util.treedef_tuple([self._schema.structure, structure])
        return unpacker_for(self._row, (*self._names[:count], *names), both)

    def checked(
        self, where: str, record: PyTree, env: int | None, options: dict[str, Any]
    ) -> HostSteps | None:
        """The arguments of `add` or `extend` as host arrays, or None if they cannot wait here."""
        if self._length == 1:  # With one-step blocks, batching gains nothing.
            return None
        schema, given = self._schema, [*options.items()]
        if isinstance(record, Trajectory):
            if where == "extend" and not record.time_major:
                return None
            given += ("mask", record.valid), ("first", record.first)
            record = record.transitions()
        leaves = record_leaves(where, schema, record)
        envs: Any = env
        lead: tuple[int, ...] = () if env is not None else (self._num_envs,)
        if (ids := options.get("env_ids")) is not None:
            if (envs := self._checked_env_ids(ids)) is None:
                return None
            lead = envs.shape
        length = 1
        if where == "extend":
            length = (getattr(leaves[0], "shape", None) or (0,))[0]
            lead = (length, *lead)
            if not 0 < length <= self._length:
                return None

        for k, leaf in enumerate(schema.leaves):
            x = leaves[k]
            if type(x) is np.ndarray and x.dtype == leaf.dtype and x.shape == lead + leaf.shape:
                continue
            leaves[k] = _on_host(where, f"record{leaf.path}", leaf, x, lead)
            if leaves[k] is None:
                return None
        found: dict[str, Any] = {}
        for name, x in given:
            if x is None or name == "env_ids":
                continue
            if name not in _OPTIONS or (name == "first" and not schema.episodic):
                return None
            x = priority_from_host(x) if name == "priority" else x
            if (x := _on_host(where, name, _OPTIONS[name], x, lead)) is None:
                return None
            if name in found:
                x = x & found[name] if name == "mask" else x | found[name]
            found[name] = x
        return HostSteps(leaves, found, length, envs)

    def has_room_for(self, steps: HostSteps) -> bool:
        return self._start(steps) + steps.length <= self._length

    def put(self, steps: HostSteps) -> None:
        """Copies steps in. The mask is set last, so an interrupt leaves all of them or none."""
        leaves, options, length, envs = steps
        end = (start := self._start(steps)) + length
        time = start if length == 1 else slice(start, end)  # An int is twice as quick.
        at = time if envs is None else (time, envs)
        for array, x in zip(self._leaves, leaves, strict=True):
            array[at] = x
        self.used = max(self.used, end)
        if type(envs) is int:
            self._next_time_of_env[envs] = end
        else:
            self._next_time = end
        for name, x in options.items():
            if name != "mask":
                self._options[name][at] = x
        self._mask[at] = options.get("mask", True)

    def arrays(self) -> tuple[np.ndarray, list[np.ndarray]]:
        """Copies of the words and the large leaves, since a device may read them much later."""
        length = 1 if self.used <= 1 else min(x for x in _LENGTHS if x >= self.used)
        return self._words[:length].copy(), [x[:length].copy() for x in self._large]

    def clear(self) -> None:
        self._mask[: self.used] = self._first[: self.used] = False
        self.used = self._next_time = 0
        self._next_time_of_env.clear()

    def _start(self, steps: HostSteps) -> int:
        if type(steps.envs) is int:
            return max(self._next_time, self._next_time_of_env.get(steps.envs, 0))
        return self.used

    def _checked_env_ids(self, ids: Any) -> np.ndarray | None:
        """`ids` as an array, or None unless they are distinct envs that exist."""
        if not isinstance(ids, np.ndarray | list | tuple) or np.ndim(ids) != 1:
            return None
        ids = np.asarray(ids)
        known = {x for x in ids.tolist() if type(x) is int and 0 <= x < self._num_envs}
        return ids if 0 < len(known) == len(ids) else None


def _on_host(where: str, name: str, leaf: Leaf, value: Any, lead: tuple[int, ...]) -> Any:
    """`value` in the leaf's dtype, or None if it has another shape or is better left on a device.

    `lead` is the shape of its leading axes. With `lead == ()` the value is one step of one env, and
    so is small enough to copy from any device.
    """
    kind = type(value)
    if kind is bool and leaf.dtype == bool:
        return None if leaf.shape else value
    if isinstance(value, jax.Array):
        is_cheap = getattr(value.device, "platform", None) == "cpu" and _is_small(leaf)
        if value.dtype != leaf.dtype or (lead and not is_cheap):
            return None
        value.block_until_ready()  # Without it, a failed computation hangs the fetch.
        value = np.asarray(value) if is_cheap else jax.device_get(value)
    elif not (isinstance(value, np.ndarray | np.generic) and value.dtype == leaf.dtype):
        value = cast_host_value(where, name, value, leaf.dtype, leaf.is_flag)
        if isinstance(value, jax.Array):  # It was a list of them.
            return None
    for_every_row = kind in _SCALARS and not leaf.shape
    return value if for_every_row or value.shape == lead + leaf.shape else None


def _is_small(leaf: Leaf) -> bool:
    return leaf.size * leaf.dtype.itemsize <= _PACKED_BYTES
