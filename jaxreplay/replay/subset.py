"""`Subset`: the steps of each batch of `Replay.batches`, with `among` or `epochs`."""

import functools
import math
from typing import Any

import numpy as np
from jax.sharding import Sharding

from jaxreplay.backend.memory import fetch
from jaxreplay.buffer import Buffer
from jaxreplay.core import subsets
from jaxreplay.core.base import setup_of
from jaxreplay.core.sampling import Request
from jaxreplay.core.scanning import index_of_numbers
from jaxreplay.core.state import State, host_cursor
from jaxreplay.records import Batch, Index, MixedIndex
from jaxreplay.samplers.uniform import Uniform
from jaxreplay.validation.arguments import index_from_host
from jaxreplay.validation.settings import check_hashable_instance, check_int
from jaxreplay.views.base import View
from jaxreplay.views.nstep import read_options

_CHECKED_AT_ONCE = 2**16
_OPTIONS = "view", "gamma", "horizon", "sampler"


class Subset:
    """Batch number k depends on k and `seed` alone, so any can be made first, or made again.

    Attributes:
        length: The number of batches, which without `epochs` is infinite.
    """

    def __init__(
        self,
        buffer: Buffer,
        state: State,
        shape: tuple[int, ...],
        among: Index | None,
        epochs: int | None,
        seed: int,
        options: dict[str, Any],
    ) -> None:
        self._setup, self._seed, self._epochs = setup_of("batches", buffer), seed, epochs
        self._request, self._options = _checked_options(buffer, shape, epochs, options)
        self._setup.per_shard("batches", "batch_size", shape[-1])
        self._steps = self._that_can_be_sampled(state, among)
        self._per_epoch = -(-self._steps.shape[1] // math.prod(shape))
        self._order = functools.lru_cache(1)(self._shuffle)
        self.length = math.inf
        if epochs is not None:
            self.length = check_int("batches", "epochs", epochs) * self._per_epoch

    def read(self, state: State, number: int) -> Batch:
        """Returns the batch of this number."""
        shape, count = self._request.shape, self._steps.shape[1]
        if self._epochs is None:
            steps = self._steps[:, self._generator(number).integers(count, size=shape)]
        else:
            epoch, within = divmod(number, self._per_epoch)
            size = math.prod(shape)
            steps = self._steps[:, self._order(epoch)[within * size :][:size]]
            if self._must_be_full:
                steps = _padded(steps, size).reshape(2, *shape)
        given = Index(*steps), self._options, np.float32(1 / count)
        batch = subsets.read_as_sampled(self._setup, state, *given, like=self._request)
        return self._setup.deliver("batches", batch)

    @property
    def _must_be_full(self) -> bool:
        """Whether a shorter batch could not be stacked, or split among devices."""
        target = self._setup.on_device and self._setup.on_device.batches_to
        is_split = self._setup.mesh_axis is not None or isinstance(target, Sharding)
        return len(self._request.shape) > 1 or is_split

    def _shuffle(self, epoch: int) -> np.ndarray:
        return self._generator(epoch).permutation(self._steps.shape[1])

    def _generator(self, number: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=(number,)))

    def _that_can_be_sampled(self, state: State, among: Index | None) -> np.ndarray:
        """`[2, S]`: the envs and the positions."""
        if isinstance(among, MixedIndex):
            raise ValueError(
                "batches: among comes from mix(), so some rows may name steps of another buffer. "
                "Pass an rp.Index of this replay's steps."
            )
        if among is None:
            cursor = host_cursor(state)
            index = index_of_numbers(cursor, np.arange(int(cursor.size.sum())))
        else:
            index = fetch(index_from_host("batches", "among", among))
        steps = np.stack(np.broadcast_arrays(index.env, index.position)).reshape(2, -1)
        size, found = min(_CHECKED_AT_ONCE, 1 << steps.shape[1].bit_length()), [np.zeros(0, bool)]
        for start in range(0, steps.shape[1], size):
            given = Index(*_padded(steps[:, start : start + size], size)), self._options
            can = subsets.can_be_sampled(
                self._setup, state, *given, like=self._request, where="batches"
            )
            found.append(fetch(can))
        if not (allowed := np.concatenate(found)[: steps.shape[1]]).any():
            source = "the replay holds" if among is None else "among names"
            raise ValueError(
                f"batches: {source} {steps.shape[1]} steps, and none can be sampled. Each is not "
                f"stored, is hidden, or is one at which {self._request.view} cannot start. To get "
                "hidden steps, use read()."
            )
        return steps[:, allowed]


def _padded(steps: np.ndarray, size: int) -> np.ndarray:
    """Appends steps of the env -1, which read as rows that are not valid."""
    return np.pad(steps, ((0, 0), (0, size - steps.shape[1])), constant_values=-1)


def _checked_options(
    buffer: Buffer, shape: tuple[int, ...], epochs: int | None, options: dict[str, Any]
) -> tuple[Request, dict[str, Any]]:
    """Returns what `sample` would be asked, and the keywords of `view.read`."""
    if unknown := options.keys() - set(_OPTIONS):
        raise ValueError(
            f"batches: {min(unknown)}= does not go with among= or epochs=. Only view=, gamma= and "
            "horizon= do. Choose the steps with among."
        )
    view, gamma, horizon, sampler = map(options.get, _OPTIONS)
    sampler = sampler or (buffer.sampler if epochs is None else Uniform())
    if type(sampler) is not Uniform:
        raise ValueError(
            f"batches: among= and epochs= give each step the same chance, which {sampler} would "
            "not. Pass sampler=rp.Uniform(), or hide the other steps with set_drawable()."
        )
    view = buffer.view if view is None else view
    check_hashable_instance("batches", "view", view, View, "rp.NStep(3)")
    request = Request(shape, view, Uniform(), True, False, buffer.skip_oldest)
    return request, read_options("batches", view, gamma, horizon)
