"""One of two processes with one device each. Its argument is a folder."""

import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxreplay as rp
from jaxreplay.io.checkpoints import arrays, reading
from tests.processes import join_pair

RECORDS = np.arange(24, dtype=np.int32).reshape(6, 4)


def main(process, folder):
    mesh = jax.make_mesh((2,), ("envs",))
    buffer = rp.Buffer(16, 4).shard(mesh, "envs")
    records = jax.make_array_from_process_local_data(
        NamedSharding(mesh, P(None, "envs")), RECORDS[:, 2 * process : 2 * process + 2]
    )
    empty = buffer.init(0)
    rp.save(folder, buffer, empty)
    state = buffer.extend(empty, records)

    touched, read, write = [], arrays.start_reading, arrays.Writer.write

    def noted(function):
        return lambda x, path, *rest: touched.append(Path(path).name) or function(x, path, *rest)

    arrays.start_reading, arrays.Writer.write = noted(read), noted(write)
    for background in (False, True):
        rp.save(folder, buffer, state, background=background)
        _, restored = rp.load(folder, buffer)
        held = multihost_utils.process_allgather(buffer.read_all(restored).data, tiled=True)
        np.testing.assert_array_equal(held, RECORDS[2:].T)
    assert touched == [f"part-{2 * process}-0"] * 4

    # If a save replaces the checkpoint under one process, both read it again.
    def replaced_once(*_):
        arrays.start_reading = read
        raise reading.ReplacedError

    arrays.start_reading = replaced_once if process else read
    assert buffer.size(rp.load(folder, buffer)[1]) == 16

    # Shards of two saves are never put together.
    rp.save(other := folder.with_name("other"), buffer, state)
    with pytest.raises(OSError, match="not the same in every process"):
        rp.load(other if process else folder, buffer)

    def broken(*_):
        raise OSError("No space left on device")

    # What fails in either process fails in both, and keeps the checkpoint.
    for unlucky in range(2):
        both = (broken, broken) if process == unlucky else (read, write)
        arrays.start_reading, arrays.Writer.write = both
        with pytest.raises(OSError, match="intact one still is"):
            rp.save(folder, buffer, state)
        with pytest.raises(OSError if process == unlucky else RuntimeError):
            rp.load(folder, buffer)
    with pytest.raises(RuntimeError if process else FileExistsError):
        rp.save(folder.parent, buffer, state)


if __name__ == "__main__":
    join_pair(devices=1)
    main(jax.process_index(), Path(sys.argv[1]))
