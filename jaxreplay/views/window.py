"""`Window`: each field at offsets of its own."""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay.records import FieldOffsets, Offsets, PyTree
from jaxreplay.storage.starts import Starts
from jaxreplay.storage.steps import (
    Steps,
    at_offsets,
    held_around_in_episode,
    read_leaf_of_columns,
    schema_of,
)
from jaxreplay.validation.schema import Schema
from jaxreplay.validation.settings import check_choice, check_int, set_frozen_fields
from jaxreplay.views.base import View


@dataclasses.dataclass(frozen=True)
class Window(View):
    """Reads each field at its own offsets from the sampled step, and reads no other field.

    `batch.data` is a dict of those fields, and `batch.is_pad` says which entries are padding: those
    outside the stored steps of the sampled step's episode. Plain records count as one episode.

    Args:
        offsets: For each field of a `Transition`, or key of a plain record: an int, which gives
            `[B, ...]`, a sequence of `K` ints, which gives `[B, K, ...]`, or a dict of those for
            the entries under it.
        pad: `"edge"` repeats the episode's nearest stored step, and `"zeros"` gives zeros.
        min_ahead: Sample only steps that have this many of their episode from themselves on.

    Example:
        >>> x, ends = np.arange(4.0)[:, None], np.arange(4)[:, None] == 3  # One episode.
        >>> buffer = rp.Buffer(8, view=rp.Window({"obs": [-1, 0], "action": range(3)}))
        >>> state = buffer.init(rp.Transition(0.0, 0.0, 0.0, False, False))
        >>> state = buffer.extend(state, rp.Transition(x, 10 * x, x, ends, False))
        >>> batch = buffer.read(state, rp.Index(0, 2))
        >>> batch.data["obs"].tolist(), batch.data["action"].tolist()
        ([1.0, 2.0], [20.0, 30.0, 30.0])
        >>> batch.is_pad["action"].tolist()
        [False, False, True]
    """

    offsets: Mapping[Any, Any] = dataclasses.field(compare=False)
    _: dataclasses.KW_ONLY
    pad: Literal["edge", "zeros"] = "edge"
    min_ahead: int = 1
    _fields: FieldOffsets = dataclasses.field(init=False, repr=False)
    """`offsets`, in a form that hashes."""

    def __post_init__(self) -> None:
        if not isinstance(self.offsets, Mapping):
            raise TypeError(
                f"Window: offsets is {self.offsets!r}, but must be a dict from fields to their "
                'offsets, such as {"obs": [-1, 0], "action": range(16)}.'
            )
        check_choice("Window", "pad", self.pad, ("edge", "zeros"))
        offsets = _checked("offsets", self.offsets)
        set_frozen_fields(
            self,
            offsets=offsets,
            min_ahead=check_int("Window", "min_ahead", self.min_ahead),
            _fields=tuple(_flattened((), offsets)),
        )

    @property
    def starts(self) -> Starts:
        return Starts(self.min_ahead, within=True)

    @property
    def needs_episodes(self) -> bool:
        return False

    def read(self, steps: Steps) -> tuple[PyTree, Array]:
        valid, found, _ = _find(self, steps)
        return _by_field(self, steps, functools.partial(read_leaf_of_columns, found)), valid

    @property
    def _farthest_offset(self) -> int:
        ends = ((x[0], x[-1]) if isinstance(x, range) else np.ravel(x) for _, x in self._fields)
        return max(abs(int(offset)) for offsets in ends for offset in offsets)

    def _check_schema(self, where: str, schema: Schema) -> None:
        for keys, _ in self._fields:
            schema.field(f"{where}: Window", keys)


def field_offsets(view: Window) -> FieldOffsets:
    return view._fields


def find_padding(view: Window, steps: Steps) -> PyTree:
    """`Batch.is_pad` for what `view` reads at `steps`."""
    is_pad = _find(view, steps)[2]
    return _by_field(view, steps, lambda _, columns: is_pad[..., columns])


def _find(view: Window, steps: Steps) -> tuple[Array, Steps, Array]:
    """Returns the valid rows, the steps at all `_columns`, and which of those are padding."""
    offsets = np.hstack(list(_columns(view)), dtype=np.int32)
    earlier, later = held_around_in_episode(steps, max(int(offsets.max()), view.min_ahead - 1))
    if view.min_ahead > 1:
        steps = steps.where(later >= view.min_ahead - 1)
    wanted = jnp.broadcast_to(offsets, later.shape + offsets.shape)
    nearest = jnp.clip(wanted, -earlier[..., None], later[..., None])
    is_pad, found = (nearest != wanted) | ~steps.held[..., None], at_offsets(steps, nearest)
    return steps.held, found.where(~is_pad) if view.pad == "zeros" else found, is_pad


def _columns(view: Window) -> dict[Offsets, int | slice]:
    """Where each field's offsets lie, when the distinct ones are laid end to end."""
    columns: dict[Offsets, int | slice] = {}
    start = 0
    for offsets in dict.fromkeys(offsets for _, offsets in view._fields):
        stop = start + np.size(offsets)
        columns[offsets], start = start if isinstance(offsets, int) else slice(start, stop), stop
    return columns


def _by_field(view: Window, steps: Steps, of_leaf: Callable[[int, int | slice], Array]) -> PyTree:
    """A dict shaped like `batch.data`, of `of_leaf(the leaf's number, its columns)`."""
    data: dict[Any, Any] = {}
    for keys, offsets in view._fields:
        parent, columns = data, _columns(view)[offsets]
        for key in keys[:-1]:
            parent = parent.setdefault(key, {})
        leaves = schema_of(steps).field("Window", keys)
        parent[keys[-1]] = jax.tree.map(lambda leaf, x=columns: of_leaf(leaf, x), leaves)
    return data


def _checked(name: str, offsets: Any) -> Any:
    """Returns dicts with sorted keys, and in them ints, ranges and tuples of ints."""
    if isinstance(offsets, np.ndarray | jax.Array):
        offsets = offsets.tolist()
    if isinstance(offsets, Mapping | range | list | tuple) and not offsets:
        raise ValueError(f"Window: {name} is empty. Give it an offset, or leave it out.")
    if isinstance(offsets, Mapping):
        return {k: _checked(f"{name}[{k!r}]", offsets[k]) for k in sorted(offsets, key=str)}
    if isinstance(offsets, range) and len(offsets) > 2:
        return offsets
    is_sequence = isinstance(offsets, range | list | tuple)
    values = list(offsets) if is_sequence else [offsets]
    if not all(isinstance(x, numbers.Integral) and not isinstance(x, bool) for x in values):
        raise TypeError(
            f"Window: {name} is {offsets!r}, but must be an int, a sequence of ints, or a dict of "
            "those."
        )
    if not is_sequence:
        return int(offsets)
    if len(values) > 2 and (step := values[1] - values[0]):
        evenly = range(values[0], values[0] + step * len(values), step)
        if list(evenly) == values:
            return evenly
    return tuple(map(int, values))


def _flattened(keys: tuple[Any, ...], offsets: Any) -> Iterator[tuple[tuple[Any, ...], Offsets]]:
    if isinstance(offsets, dict):
        for key, entry in offsets.items():
            yield from _flattened((*keys, key), entry)
    else:
        yield keys, offsets
