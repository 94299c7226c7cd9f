"""One kind of record for the checkpoint tests, so that they share their compilations."""

import json
import zlib

import jax
import jax.numpy as jnp
import numpy as np

import jaxreplay as rp

STEPS = 12
"""Per env, in a buffer and in a block."""
STACK = rp.FrameStack(3, axis=-1)


def stream(seed, length):
    """`[length]` steps of stacked frames. Episodes end by either flag or by a silent reset, and
    now and then a stack does not overlap the one before."""
    rng, rows, obs = np.random.default_rng(seed), [], None
    for _ in range(length):
        if obs is None:
            obs = np.repeat(rng.integers(1, 256, (2, 1), np.uint8), 3, axis=1)
        new = rng.integers(1, 256, (2, 3), np.uint8)
        next_obs = new if rng.random() < 0.1 else np.hstack([obs[:, 1:], new[:, :1]])
        end = rng.choice(["", "terminated", "truncated", "reset"], p=[0.82, 0.06, 0.06, 0.06])
        extras = {"z": np.asarray(rng.choice([np.nan, -0.0, 1.5]), jnp.bfloat16)}
        action, reward = rng.integers(2**24, 2**30, dtype=np.int32), rng.random(dtype=np.float32)
        flags = end == "terminated", end == "truncated"
        rows.append(rp.Transition(obs, action, reward, *flags, next_obs, extras))
        obs = None if end else next_obs
    return jax.tree.map(lambda *xs: np.stack(xs), *rows)


EXAMPLE = jax.tree.map(lambda x: x[0], stream(0, 1))


def make(num_envs=2, steps=STEPS, **settings):
    return rp.Buffer(num_envs * steps, num_envs, frame_stack=STACK, **settings)


def fed(buffer, state, env, start, stop):
    """With steps `start` to `stop` of the env's own stream, of which every 11th is `first`."""
    steps = stream(env, stop + STEPS)
    for at in range(start, stop, STEPS):
        time = np.arange(at, at + STEPS)[:, None]
        block = jax.tree.map(lambda x: x[time], steps)  # noqa: B023
        state = buffer.extend(state, block, env_ids=[env], mask=time < stop, first=time % 11 == 10)
    return state


def played(buffer, counts=(31, 7), state=None):
    """A state whose envs have had `counts` steps. By default, one has wrapped and one has not."""
    state = buffer.init(EXAMPLE) if state is None else state
    for env, count in enumerate(counts):
        state = fed(buffer, state, env, 0, count)
    return state


def contents(buffer, state):
    """Every step with its index and `first`, on the host."""
    return jax.device_get(buffer.read_all(state, trajectory=True))


def assert_same(found, expected):
    """Bit for bit."""
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for (path, a), b in zip(
        jax.tree.leaves_with_path(found), jax.tree.leaves(expected), strict=True
    ):
        a, b = np.array(a), np.array(b)
        assert (a.dtype, a.shape) == (b.dtype, b.shape), path
        assert a.tobytes() == b.tobytes(), (path, a, b)


def on_disk(folder):
    """Every name below a folder, with each file's bytes."""
    return {x.relative_to(folder): x.is_file() and x.read_bytes() for x in folder.rglob("*")}


def edit_manifest(folder, change):
    """Applies `change`, and renews the checksum as docs/saving.md specifies it."""
    manifest = json.loads((folder / "manifest.json").read_text())
    del manifest["crc32"]
    change(manifest)
    text = json.dumps(manifest, sort_keys=True, separators=(",", ":"))
    manifest["crc32"] = zlib.crc32(text.encode())
    (folder / "manifest.json").write_text(json.dumps(manifest))
