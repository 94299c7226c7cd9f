"""Joins the files or dicts that their format declares to be parts of one stream.

DreamerV3's chunks name their successors. V-D4RL's shards follow each other in order.
"""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxreplay.io import streams
from jaxreplay.io.datasets import formats
from jaxreplay.io.datasets.columns import (
    Options,
    as_array,
    concatenate_rows,
    dataset_error,
    node_at,
)

Opener = Callable[[Any], contextlib.AbstractContextManager[Mapping[str, Any]]]

_DREAMER_CHUNK = re.compile(r"\d{8}T\d{6}F\d+-(?P<id>\w{22})-(?P<next>\w{22})-(?P<rows>\d+)\.npz")


def group_into_streams(parts: Sequence[Any], opener: Opener, options: Options) -> list[list[Any]]:
    """Groups the files or dicts so that each group is one continuous stream."""
    if len(parts) < 2:
        return [list(parts)][: len(parts)]
    if all(isinstance(x, Path) and _DREAMER_CHUNK.fullmatch(x.name) for x in parts):
        return _chain_dreamer_chunks(parts)
    found: list[list[Any]] = []
    is_mid_episode = False
    for number, part in enumerate(parts):
        with opener(part) as arrays:
            kinds = _step_types(arrays, options)
        if kinds is None and not number:
            return [[x] for x in parts]
        if not (is_mid_episode and kinds and kinds[0] != 0):
            found.append([])
        found[-1].append(part)
        is_mid_episode = bool(kinds and kinds[-1] != 2)
    return found


def _step_types(arrays: Mapping[str, Any], options: Options) -> list[Any] | None:
    outline = formats.Outline.of(arrays, options)
    fits = [x.name for x in formats.FORMATS if x.fits(outline)]
    if outline.has("step_type") and ([options.format] if options.format else fits) == ["v-d4rl"]:
        return list(np.ravel(arrays["step_type"][:]))
    return None


def _chain_dreamer_chunks(files: Sequence[Path]) -> list[list[Path]]:
    """Orders DreamerV3's chunks into streams, by the successors in their names.

    A chunk that was saved before it was full is saved again, so only its last copy counts.
    """
    names = {file: name for file in files if (name := _DREAMER_CHUNK.fullmatch(file.name))}
    by_age = sorted(files, key=lambda x: (int(names[x]["rows"]), names[x]["next"]))
    chunks = {names[file]["id"]: file for file in by_age}
    successors = {names[file]["next"] for file in chunks.values()}
    chains = []
    for key in sorted((names[file]["id"] for file in files), key=successors.__contains__):
        chain = []
        while key in chunks:
            chain.append(chunks.pop(key))
            key = names[chain[-1]]["next"]
        chains += [chain] if chain else []
    return chains


def without_unwritten_rows(file: Path, arrays: Mapping[str, Any]) -> Mapping[str, Any]:
    """Drops the uninitialised rows that DreamerV3's first release saves."""
    if name := _DREAMER_CHUNK.fullmatch(file.name):
        rows = int(name["rows"])
        return jax.tree.map(lambda x: x[:rows] if x.shape[:1] > (rows,) else x, arrays)
    return arrays


@contextlib.contextmanager
def open_stream(label: str, run: Sequence[Any], opener: Opener) -> Iterator[Mapping[str, Any]]:
    """Yields one stream's parts as a single table. Only one of them is open at a time."""
    with contextlib.ExitStack() as stack:
        stream = _Stream(label, run, opener, stack)

        def group(node: Any, path: str) -> Any:
            if isinstance(node, Mapping):
                return {key: group(x, f"{path}{key}/") for key, x in node.items()}
            return _JoinedColumn(stream, path[:-1], as_array(label, path[:-1], node))

        yield group(stream.part(0), "") if len(run) > 1 else stream.part(0)


class _Stream:
    """The parts of one stream, which are opened on demand."""

    def __init__(
        self, label: str, run: Sequence[Any], opener: Opener, stack: contextlib.ExitStack
    ) -> None:
        self.label, self._run, self._opener, self._stack = label, run, opener, stack
        self._number, self._arrays = -1, None
        if len(run) > 1:
            marker = "step_type" if "step_type" in self.part(0) else "is_first"
            self.sizes = np.array([self.column(i, marker).shape[0] for i in range(len(run))])

    def part(self, number: int) -> Any:
        if number != self._number:
            self._stack.close()
            self._arrays = self._stack.enter_context(self._opener(self._run[number]))  # type: ignore[assignment]
            self._number = number
        return self._arrays

    def column(self, number: int, name: str) -> Any:
        if (node := node_at(self.part(number), name)) is None:
            raise dataset_error(self.label, f"part {number} of the stream has no column {name!r}.")
        return as_array(self.label, name, node)


class _JoinedColumn:
    """One column, over all the parts."""

    def __init__(self, stream: _Stream, name: str, like: Any) -> None:
        self._stream, self._name, self.dtype = stream, name, like.dtype
        self.shape = like.shape and (int(stream.sizes.sum()), *like.shape[1:])

    def __getitem__(self, rows: slice) -> np.ndarray:
        sizes, pieces = self._stream.sizes, []
        for number, start, stop in streams.ranges_within(sizes, *rows.indices(self.shape[0])[:2]):
            column, offset = self._stream.column(number, self._name), int(sizes[:number].sum())
            if column.shape != (expected := (int(sizes[number]), *self.shape[1:])):
                text = f"{self._name!r} has shape {column.shape} in part {number}, not {expected}."
                raise dataset_error(self._stream.label, text)
            pieces.append(column[start - offset : stop - offset])
        return concatenate_rows(pieces)
