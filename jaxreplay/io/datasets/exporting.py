"""`export_episodes` and `export_minari`: a buffer's steps as whole episodes."""

import itertools
import shutil
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxreplay.backend.versions import no_mesh
from jaxreplay.buffer import Buffer
from jaxreplay.core.base import setup_of
from jaxreplay.core.setup import Setup
from jaxreplay.core.state import State, host_cursor
from jaxreplay.io import splitting, streams
from jaxreplay.io.datasets import minari_format
from jaxreplay.queue import Queue
from jaxreplay.records import PyTree
from jaxreplay.validation.schema import Schema
from jaxreplay.validation.settings import require


def export_episodes(buffer: Buffer | Queue, state: State) -> Iterator[PyTree]:
    """*Host.* Yields every episode as a `Transition` of NumPy arrays `[T, ...]`, bit for bit.

    They come env after env, oldest first. An episode that is only partly stored gives that part.
    Plain records come as one run per env. Of a mesh that spans processes, each process gets its
    own envs. The state is read as you iterate, so do not donate it meanwhile.

    Example:
        >>> buffer = rp.Buffer(4)
        >>> state = buffer.extend(buffer.init(0), np.arange(6)[:, None])
        >>> [run.tolist() for run in rp.export_episodes(buffer, state)]
        [[2, 3, 4, 5]]
    """
    setup = setup_of("export_episodes", buffer)
    return _episodes(setup, state, setup.check_state_on_host("export_episodes", state))


def _episodes(setup: Setup, state: State, schema: Schema) -> Iterator[PyTree]:
    for shard in splitting.local_shards(setup):
        if not shard.primary:
            continue
        part = splitting.state_of_shard(state, shard)
        with no_mesh():
            ends, done = np.cumsum(host_cursor(part).size), 0
        pending: list[list[np.ndarray]] = []
        shard_setup = splitting.setup_of_shard(setup, shard)
        for chunk in streams.read_chunks("export_episodes", shard_setup, part):
            steps = len(chunk.leaves[0])
            starts_episode = np.zeros(steps, bool) if chunk.first is None else np.array(chunk.first)
            starts_episode[ends[slice(*np.searchsorted(ends, [done, done + steps]))] - done] = True
            for start, stop in itertools.pairwise(
                sorted({0, *np.flatnonzero(starts_episode).tolist(), steps})
            ):
                if starts_episode[start] and pending:
                    yield _joined(schema, pending)
                    pending = []
                pending.append([x[start:stop] for x in chunk.leaves])
            done += steps
            setup.check_state("export_episodes", state)  # Raises if it has been donated.
        if pending:
            yield _joined(schema, pending)


def _joined(schema: Schema, chunks: list[list[np.ndarray]]) -> PyTree:
    return schema.structure.unflatten(map(np.concatenate, zip(*chunks, strict=True)))


def export_minari(
    dataset_id: str, buffer: Buffer | Queue, state: State, *, env: Any = None, **metadata: Any
) -> Any:
    """*Host.* Writes every episode to a new local Minari dataset. It needs the `datasets` extra.

    Images are not compressed. `extras`, `env_discount` and `active` go in the `infos`, from where
    `load_dataset` restores them. An episode that stops with no flag is marked as truncated.

    Args:
        dataset_id: Such as `"cartpole/mine-v0"`. Minari keeps it under `MINARI_DATASETS_PATH`.
        buffer: Of `Transition`s with their `next_obs`.
        state: Not changed.
        env: A Gymnasium env or its id, for the spaces and `recover_environment`. By default the
            spaces are the widest boxes of the stored dtypes.
        **metadata: For `minari.create_dataset_from_buffers`: `author`, `action_space` and so on.

    Returns:
        The `minari.MinariDataset`.

    Example:
        >>> x, ends = np.arange(4.0)[:, None], np.arange(4)[:, None] == 3  # One episode.
        >>> buffer = rp.Buffer(8)
        >>> state = buffer.init(rp.Transition(0.0, 0.0, 0.0, False, False, 0.0))
        >>> state = buffer.extend(state, rp.Transition(x, x, x, ends, False, x + 1))
        >>> rp.export_minari("counting/mine-v0", buffer, state).total_steps
        4
    """
    minari = minari_format.import_minari()
    setup = setup_of("export_minari", buffer)
    schema = setup.check_state_on_host("export_minari", state)
    schema.require_episodes("export_minari")
    schema.require_next_obs("export_minari", "Use export_episodes(), or save().")
    example = schema.example()
    for name, field in (("observation_space", "obs"), ("action_space", "action")):
        space = minari_format.space_of(field, getattr(example, field))
        if env is None:
            metadata.setdefault(name, space)
    require("minari.dataset.minari_dataset", "datasets").parse_dataset_id(dataset_id)
    folder = require("minari.storage", "datasets").get_dataset_path(dataset_id)
    if folder.exists():
        raise FileExistsError(
            f"export_minari: '{folder}' exists already. Use another dataset_id or version, or "
            f"call minari.delete_dataset({dataset_id!r})."
        )
    episodes = map(minari_format.episode_buffer, _episodes(setup, state, schema))
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"`\w+` is set to None|env_spec is None")
            dataset = minari.create_dataset_from_buffers(
                dataset_id, episodes, env=env, jpeg_encoding=False, **metadata
            )
        note = {minari_format.METADATA_KEY: minari_format.metadata(example)}
        dataset.storage.update_metadata(note)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return dataset
