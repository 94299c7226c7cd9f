"""`LeRobot`: several recordings as one source, with shared tasks and frame numbers."""

import functools
import hashlib
import itertools
import os
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

from jaxreplay.backend.memory import empty_aligned, fetch
from jaxreplay.io.datasets.lerobot.pixels import Form, Size
from jaxreplay.io.datasets.lerobot.recording import OpenFiles, Recording
from jaxreplay.io.datasets.lerobot.tables import TableReader
from jaxreplay.records import Batch
from jaxreplay.validation.schema import plain_keys
from jaxreplay.validation.settings import check_int

_T = TypeVar("_T")
_PathLike = str | os.PathLike[str]


class LeRobot:
    """*Host.* One or several LeRobot datasets, as a source for `load_dataset`.

    It needs the `lerobot` extra. Making it reads only the `meta/` folders. Threads can share it.

    Args:
        paths: The folder of a dataset of version 2 or 3, or a list of them.
        image_size: The height and width to which every camera is resized.

    Example:
        >>> from jaxreplay.io.datasets.lerobot.toy import write_toy_dataset
        >>> source = rp.LeRobot(write_toy_dataset("toy", episodes=2), image_size=(32, 32))
        >>> source.fps, source.tasks
        (10, ('reach the red dot', 'reach the blue dot'))
        >>> view = rp.Window({"obs": [-1, 0], "action": range(8)})
        >>> buffer, state = rp.load_dataset(source, decode=False, view=view)
        >>> batch = source.decode(buffer.sample(state, jax.random.key(0), 4))
        >>> batch.data["obs"]["observation.images.top"].shape
        (4, 2, 32, 32, 3)
    """

    def __init__(
        self, paths: _PathLike | Iterable[_PathLike], image_size: Size | None = None
    ) -> None:
        paths = [paths] if isinstance(paths, str | os.PathLike) else paths
        self._paths = [Path(x).expanduser().absolute() for x in paths]
        if not self._paths:
            raise ValueError("LeRobot: paths is empty. Pass a dataset's folder, or a list of them.")
        self._size = _checked_size(image_size)
        self._recordings = [Recording(x, self._size) for x in self._paths]
        self._cameras = sorted({name for x in self._recordings for name in x.metadata.cameras})
        self._forms: dict[str, Form] = {}
        self._opened = OpenFiles(self._cameras, in_order=False)
        weakref.finalize(self, self._opened.close)

    @property
    def fps(self) -> float:
        """The rows recorded in a second. It raises if the datasets differ in that."""
        rates: list[float] = [x.metadata.fps for x in self._recordings]
        if len(set(rates)) > 1:
            raise ValueError(f"LeRobot: the datasets have no common fps. Theirs are {rates}.")
        return rates[0]

    @functools.cached_property
    def tasks(self) -> tuple[str, ...]:
        """The instruction that each value of `extras["task_index"]` stands for.

        The first dataset's keep their numbers. Each new text of a later one gets the next number.
        """
        first, *others = (x.metadata.tasks for x in self._recordings)
        texts = [first.get(number, "") for number in range(max(first, default=-1) + 1)]
        known = set(first.values())
        later = (tasks[number] for tasks in others for number in sorted(tasks))
        return (*texts, *(text for text in dict.fromkeys(later) if text not in known))

    def decode(self, batch: _T) -> _T:
        """Replaces the frame numbers that `load_dataset(decode=False)` stores by their pictures.

        A leaf of shape `S` under a camera's name becomes `[*S, H, W, 3]` uint8, or for a depth
        camera `[*S, H, W, 1]` float32 millimetres, on the same devices. The number 0, which is in
        rows that are not `valid` and in zero padding, gives zeros.

        Args:
            batch: A `Batch` of any view, or any pytree that has batches or some of their data.
        """
        if isinstance(batch, Batch):
            return batch.replace(data=self.decode(batch.data))
        pairs, structure = jax.tree.flatten_with_path(batch, lambda x: isinstance(x, Batch))
        leaves = [self.decode(x) if isinstance(x, Batch) else x for _, x in pairs]
        for name in self._cameras:
            places = [i for i, (path, _) in enumerate(pairs) if plain_keys(path[-1:]) == (name,)]
            numbers = [_host_pieces(name, leaves[i]) for i in places]
            # One call for all, since `obs` and `next_obs` are often neighbours in a video.
            pictures = iter(self._pictures(name, [x for pieces in numbers for x in pieces]))
            for i, pieces in zip(places, numbers, strict=True):
                leaves[i] = _placed_like(leaves[i], [next(pictures) for _ in pieces])
        return jax.tree.unflatten(structure, leaves)

    def __repr__(self) -> str:
        return f"LeRobot({list(map(str, self._paths))}, image_size={self._size})"

    def __reduce__(self) -> tuple[Any, ...]:
        return LeRobot, (self._paths, self._size)

    def _task_numbers(self, recording: Recording) -> dict[int, int]:
        if recording is self._recordings[0]:
            return {number: number for number in recording.metadata.tasks}
        numbers = {text: number for number, text in enumerate(self.tasks)}
        return {own: numbers[text] for own, text in recording.metadata.tasks.items()}

    @functools.cached_property
    def _frame_numbers(self) -> dict[str, dict[Recording, range]]:
        """The numbers of each camera's rows.

        They begin at a hash of the recordings, so those of another source are seldom among them.
        """
        count = sum(x.num_rows * len(x.metadata.cameras) for x in self._recordings)
        if count >= 2**31 - 1:
            raise ValueError(f"LeRobot: {count:,} pictures are too many to number in an int32.")
        digest = hashlib.sha256(b"".join(x.metadata.digest() for x in self._recordings)).digest()
        start = 1 + int.from_bytes(digest) % (2**31 - 1 - count)
        numbers: dict[str, dict[Recording, range]] = {name: {} for name in self._cameras}
        for recording in self._recordings:
            for name in sorted(recording.metadata.cameras):
                numbers[name][recording] = range(start, start := start + recording.num_rows)
        return numbers

    def _rows(self, name: str, numbers: np.ndarray) -> dict[Recording, np.ndarray]:
        """Returns the rows that sorted frame numbers stand for."""
        rows, is_known = {}, np.zeros(len(numbers), bool)
        for recording, own in self._frame_numbers[name].items():
            if (inside := (numbers >= own.start) & (numbers < own.stop)).any():
                rows[recording], is_known = numbers[inside] - own.start, is_known | inside
        if not is_known.all():
            raise ValueError(
                f"decode: {name!r} holds {numbers[~is_known][0]}, which is not one of this "
                f"source's frame numbers for it. Use an rp.LeRobot of the same datasets, in the "
                "same order, as load_dataset had. If they have changed since, load them again."
            )
        return rows

    def _form(self, name: str, rows: dict[Recording, np.ndarray]) -> Form:
        """Returns the form of the first of a camera's pictures that was asked for, or is there."""
        if name not in self._forms:
            asked = ((x, own[0]) for x, own in rows.items())
            there = ((x, row) for x in self._frame_numbers[name] for row in x.rows_on_disk(name))
            recording, row = next(itertools.chain(asked, there), (None, 0))
            if recording is None:
                raise FileNotFoundError(f"decode: no episode has its files for {name!r}.")
            self._forms.setdefault(name, recording.form(name, row, self._opened))
        return self._forms[name]

    def _pictures(self, name: str, arrays: list[np.ndarray]) -> list[np.ndarray]:
        """Returns the pictures for arrays of frame numbers. Each frame is decoded once."""
        if not arrays:
            return []
        targets: dict[int, list[tuple[int, int]]] = {0: []}
        for which, array in enumerate(arrays):
            for place, number in enumerate(array.ravel().tolist()):
                targets.setdefault(number, []).append((which, place))
        numbers = sorted(targets.keys() - {0})
        rows = self._rows(name, np.array(numbers, np.int64))
        shape, dtype = form = self._form(name, rows)

        results = [empty_aligned((x.size, *shape), dtype) for x in arrays]
        pictures = (
            picture
            for recording, own in rows.items()
            for picture in recording.pictures(
                name, own, form, recording.converter(name), self._opened
            )
        )
        for which, place in targets[0]:
            results[which][place] = 0
        for number, picture in zip(numbers, pictures, strict=True):
            for which, place in targets[number]:
                results[which][place] = picture
        return [x.reshape(*like.shape, *shape) for x, like in zip(results, arrays, strict=True)]


def table_readers(source: LeRobot) -> Iterator[TableReader]:
    """Yields a reader for each of the source's datasets."""
    for recording in source._recordings:  # noqa: SLF001
        numbers = source._frame_numbers  # noqa: SLF001
        first_numbers = {x: numbers[x][recording].start for x in recording.metadata.cameras}
        task_numbers = functools.partial(source._task_numbers, recording)  # noqa: SLF001
        yield TableReader(recording, first_numbers, functools.cache(task_numbers))


def _checked_size(size: Any) -> Size | None:
    if size is None:
        return None
    if not isinstance(size, tuple | list) or len(size) != 2:
        raise TypeError(f"LeRobot: image_size is {size!r}, but must be (height, width).")
    height, width = (check_int("LeRobot", "each side of image_size", x) for x in size)
    return height, width


def _host_pieces(name: str, numbers: Any) -> list[np.ndarray]:
    """Returns a leaf's frame numbers, as an array for each of this process's devices."""
    if isinstance(numbers, jax.core.Tracer):
        raise TypeError(
            "decode: it runs on the host, outside jit. Decode the batch first, and pass the result "
            "to your jitted function."
        )
    numbers = numbers if isinstance(numbers, jax.Array) else np.asarray(numbers)
    if (dtype := numbers.dtype) not in (np.int32, np.int64):
        raise TypeError(
            f"decode: {name!r} is {dtype}{list(np.shape(numbers))}, but must be int32 frame "
            "numbers. Load with decode=False, and decode a batch once, before you normalise it."
        )
    if isinstance(numbers, jax.Array):
        return list(fetch([shard.data for shard in numbers.addressable_shards]))
    return [numbers]


def _placed_like(numbers: Any, pieces: list[np.ndarray]) -> Any:
    """Puts the pictures of each of `_host_pieces` where its numbers are."""
    if not isinstance(numbers, jax.Array):
        return pieces[0]
    devices = [shard.device for shard in numbers.addressable_shards]
    if not numbers.committed:
        with jax.default_device(devices[0]):
            return jax.device_put(pieces[0])
    shape = (*numbers.shape, *pieces[0].shape[numbers.ndim :])
    on_devices = jax.device_put(pieces, devices)
    return jax.make_array_from_single_device_arrays(shape, numbers.sharding, on_devices)
