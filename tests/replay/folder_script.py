"""A fixed series of calls, which a folder and a buffer in memory must follow bit for bit.

The fixture of each format was written with it, so what it does must not change:
`python -m tests.replay.folder_script` writes the present format's.
"""

import shutil
import tempfile
from pathlib import Path

import jax
import numpy as np

import jaxreplay as rp
from jaxreplay.replay import flusher, folder_files
from jaxreplay.replay.folder import Folder

ENVS, LENGTH = 2, 5
BUFFERS = {
    "plain": rp.Buffer(24, ENVS),
    "stacked": rp.Buffer(
        80,
        ENVS,
        view=rp.Sequences(3, episodes="within"),
        sampler=rp.Prioritized(1.0, 1.0, 0.0, normalize="buffer"),
        frame_stack={"screen": rp.FrameStack(2), "joints": None},
        mean_episode_length=8,
    ),
    "compressed": rp.Buffer(
        24,
        ENVS,
        view=rp.NStep(2),
        sampler=rp.Uniform(),
        compression={"screen": rp.ChangedTiles(2), "joints": None},
    ),
}


def numbers(seed, shape, below):
    """Like random numbers, but the same in every version of NumPy."""
    x = np.arange(np.prod(shape), dtype=np.uint64) * 7919 + (seed * 104729 + 1)
    return (x * x * 2654435761 % 4294967291 % below).astype(np.int32).reshape(shape)


def writable(seed, lead, latent):
    extras = {
        "latent": numbers(seed, (*lead, latent), 97).astype(np.float32),
        "legal": numbers(seed, (*lead, 1100), 2) == 1,
        "tag": numbers(seed, (*lead, 9), 256).astype(np.uint8),
    }
    return {"action": numbers(seed, lead, 1000), "extras": extras}


def records(kind, seed, latent=75):
    """`[LENGTH, ENVS]` steps. Some episodes end, and each block begins with a cut."""
    lead = LENGTH, ENVS
    if kind == "plain":
        return writable(seed, lead, latent)
    frames = np.zeros((LENGTH + 2, ENVS, 8, 48), np.uint8)
    frames[..., :4, :12] = numbers(seed, (LENGTH + 2, ENVS, 1, 12), 256) * (seed > 0)
    joints = numbers(seed, (LENGTH + 1, ENVS, 3), 50).astype(np.float32) * (seed > 0)
    obs = {"screen": np.stack([frames[:-1], frames[1:]], axis=2), "joints": joints}
    return rp.Transition(
        obs=jax.tree.map(lambda x: x[:-1], obs),
        next_obs=jax.tree.map(lambda x: x[1:], obs),
        reward=numbers(seed, lead, 5).astype(np.float32),
        terminated=numbers(seed, lead, 11) == 0,
        truncated=numbers(seed, lead, 13) == 0,
        **writable(seed, lead, latent),
    )


def example(kind, latent=75):
    return jax.tree.map(lambda x: x[0, 0], records(kind, 0, latent))


def call(kind, buffer, state, number, latent=75):
    """Makes the series' call of this number."""
    if number % 41 == 4:
        return buffer.clear(state)
    if number % 4 in (0, 1):
        return buffer.extend(state, records(kind, number, latent))
    position = np.maximum(number // 2 * LENGTH - numbers(number, (6,), 30), 0)
    index = rp.Index(numbers(number + 1, (6,), ENVS), position - number // 164 * LENGTH * 2)
    if number % 4 == 2:
        return buffer.write(state, index, writable(number, (6,), latent))
    return buffer.update_priorities(state, index, numbers(number, (6,), 64) / 4)


def play(kind, buffer, state, start, stop, latent=75):
    for number in range(start, stop):
        state = call(kind, buffer, state, number, latent)
    return state


def in_memory(kind, stop):
    buffer = BUFFERS[kind]
    return play(kind, buffer, buffer.init(example(kind)), 0, stop)


_start_at = jax.jit(lambda starts, env, back: starts.position(env, back))


def assert_same(state, expected):
    """Bit for bit, but for where in its ring the list of starts begins."""

    def with_starts_in_order(x):
        if not isinstance(x, rp.State) or x.starts is None:
            return x
        env, back = np.indices((x.store.num_envs, x.store.layout.capacity))
        listed = back < np.array(x.starts.sizes)[:, None]
        return x.replace(starts=np.where(listed, _start_at(x.starts, env, back + 1), -1))

    state, expected = map(with_starts_in_order, (state, expected))
    assert jax.tree.structure(state) == jax.tree.structure(expected)
    pairs = zip(jax.tree.leaves_with_path(state), jax.tree.leaves(expected), strict=True)
    for (path, x), y in pairs:
        assert np.array(x).tobytes() == np.array(y).tobytes(), jax.tree_util.keystr(path)


FIXTURE_CALLS = 30


def write_fixture():
    """Folders that were left without a flush, so that their undo logs are part of the fixture."""
    flusher._DELAY = 1e6
    with tempfile.TemporaryDirectory() as root:
        for kind, buffer in BUFFERS.items():
            folder = Folder(Path(root, kind), buffer, lambda: None)
            play(kind, folder.buffer, folder.init(example(kind)), 0, FIXTURE_CALLS)
            folder.flush()
            play(kind, folder.buffer, folder.state, FIXTURE_CALLS, FIXTURE_CALLS + 4)
            folder.close()
        name = Path(__file__).with_name(f"folder-format-{folder_files.FORMAT.version}")
        shutil.make_archive(str(name), "zip", root)


if __name__ == "__main__":
    write_fixture()
