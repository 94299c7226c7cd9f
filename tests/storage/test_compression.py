"""`ChangedTiles`: any frames read back exactly, in place, and `check` gives a ratio that works."""

import dataclasses
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

import jaxreplay as rp
from jaxreplay.backend.versions import enable_x64
from jaxreplay.storage import compression
from tests.core.test_model import STACKS
from tests.helpers import KEY, filled, quick_for
from tests.twin import EVERY_CALL, TILES, Twin

pytestmark = pytest.mark.usefixtures("quick_compiles")


def through(frames, ends=False):
    """`[T, N]` steps through the observations `[T + 1, N, ...]`."""
    zero = np.zeros((len(frames) - 1, frames.shape[1]), np.int32)
    return rp.Transition(frames[:-1], zero, zero * 0.0, zero != 0, (zero == 0) & ends, frames[1:])


def screens(steps, shape=(84, 84), dtype=np.uint8, changes=2, envs=1):
    """Frames of random bits, in which `changes` elements change at each step."""
    rng, size = np.random.default_rng(0), int(np.prod(shape))

    def noise(*shape):
        if dtype is bool:
            return rng.random(shape) < 0.5
        each = np.dtype(dtype).itemsize
        return rng.integers(0, 256, (*shape, each), np.uint8).view(dtype)[..., 0]

    frames = np.repeat(noise(1, envs, size), steps + 1, axis=0)
    for t in range(1, steps + 1):
        frames[t] = frames[t - 1]
        frames[t][:, rng.integers(size, size=changes)] = noise(envs, changes)
    return frames.reshape(steps + 1, envs, *shape)


def in_blocks(steps, length):
    starts = range(0, len(steps.action), length)
    return [jax.tree.map(lambda x, t=t: x[t : t + length], steps) for t in starts]


def assert_holds_the_newest(buffer, state, steps):
    """Bit for bit. Returns how many the first env holds."""
    batch = jax.device_get(buffer.read_all(state))
    for env, size in enumerate(batch.valid.sum(axis=1)):
        for name in ("obs", "next_obs"):
            found, added = getattr(batch.data, name)[env], getattr(steps, name)[-size:, env]
            assert found[:size].tobytes() == added.tobytes()
            assert not any(found[size:].tobytes())
    return batch.valid[0].sum()


FRAMES = [
    ((83, 85), np.uint8),
    ((30, 40, 3), np.uint8),
    ((1345,), np.float32),
    ((64, 64, 8), bool),
    ((3, 33, 47), jnp.bfloat16),
    ((5001,), np.int8),
    ((2, 900), np.uint8),
    ((90, 2, 5), np.int16),
    ((512, 512), np.uint8),  # Too many tiles for pointers of two bytes.
]


@pytest.mark.thorough
@pytest.mark.parametrize("frame", quick_for(FRAMES, 0, 2, 3), ids=str)
def test_frames_of_any_shape_and_dtype_read_back(frame):
    buffer = rp.Buffer(40, compression=rp.ChangedTiles(3), mean_episode_length=40)
    steps = through(screens(150, *frame))
    assert assert_holds_the_newest(buffer, filled(buffer, *in_blocks(steps, 10)), steps) == 40


@pytest.mark.slow
def test_64_bit_frames_read_back():
    with enable_x64():
        buffer = rp.Buffer(40, compression=rp.ChangedTiles(3))
        steps = through(screens(150, (700,), np.float64))
        assert assert_holds_the_newest(buffer, filled(buffer, *in_blocks(steps, 10)), steps) == 40


def hard_steps(kind):
    noise, still = screens(400, changes=30_000), screens(400, changes=0)
    if kind == "one-step episodes":
        return through(noise, ends=True).replace(next_obs=~noise[1:])
    if kind == "flashes":
        still[5::37] = 255 - still[5::37]
    if kind == "still, then noise":
        still[-21:] = noise[-21:]
    return through(noise if kind == "noise" else still)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("kind", "least"),
    [
        ("noise", 16),
        ("still", 100),
        ("flashes", 100),
        ("still, then noise", 16),
        ("one-step episodes", 8),
    ],
)
@pytest.mark.parametrize("length", quick_for([1, 400], 0))
def test_hard_frames_read_back_and_can_be_drawn(kind, least, length):
    settings = {"view": rp.Sequences(8), "sampler": rp.Prioritized(), "mean_episode_length": 1}
    buffer, steps = rp.Buffer(100, compression=rp.ChangedTiles(12), **settings), hard_steps(kind)
    state = filled(buffer, *in_blocks(steps, length))
    assert least <= assert_holds_the_newest(buffer, state, steps) <= least + 2
    assert buffer.sample(state, KEY, 64).valid.all()


@pytest.mark.slow
def test_a_tile_outlives_the_reach_of_its_pointer():
    """One tile never changes, while several times 65,535 others are written."""
    frames = screens(2000, changes=30_000)
    frames[..., :4, :12] = frames[0, :, :4, :12]
    buffer, steps = rp.Buffer(200_000, compression=rp.ChangedTiles(2)), through(frames)
    state = filled(buffer, *in_blocks(steps, 100))
    assert [x.interval for x in state.store.layout.tile_plans.values()] == [2**15]
    found = buffer.read(state, rp.Index(0, np.arange(2000))).data
    np.testing.assert_array_equal(found.obs, steps.obs[:, 0])


@pytest.mark.thorough
def test_the_clock_goes_round():
    buffer = rp.Buffer(50, compression=rp.ChangedTiles(4))
    steps = through(screens(100, changes=300))
    state = buffer.init(jax.tree.map(lambda x: x[0, 0], steps))
    (frames,) = state.store.frames
    marks = frames.marks.array.at[:, 0].set(2**31 - 2**13)
    frames = frames.replace(marks=frames.marks.replace(array=marks))
    state = state.replace(store=state.store.replace(frames=(frames,)))
    usual = buffer.init(jax.tree.map(lambda x: x[0, 0], steps))
    for block in in_blocks(steps, 5):
        state, usual = buffer.extend(state, block), buffer.extend(usual, block)
        assert buffer.size(state) == buffer.size(usual)
    assert 10 < assert_holds_the_newest(buffer, state, steps) < 50


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("changes", "advice"), [(40, r"rp\.ChangedTiles\(([\d.]+)\)"), (9000, "(None)")]
)
def test_check_gives_the_compression_that_holds_every_step(changes, advice):
    steps = through(screens(1200, changes=changes, envs=2))
    buffer = rp.Buffer(2 * 500, 2, compression=rp.ChangedTiles(10))
    state = filled(buffer, *in_blocks(steps, 50))
    summary, held = buffer.describe(state), assert_holds_the_newest(buffer, state, steps)
    tiles = (steps.obs != steps.next_obs)[-held:].reshape(-1, 21, 4, 7, 12).any(axis=(2, 4))
    reached = 84 * 84 / (147 * 2 + 8 + 48 * tiles.sum() / len(tiles))
    assert held < 500 and summary.ratios == {".obs": pytest.approx(reached, rel=0.01)}
    assert f"ratio reached by .obs  {summary.ratios['.obs']:.3g}" in repr(summary)
    with pytest.warns(UserWarning, match=r"record\.obs compresses less") as caught:
        buffer.check(state)
    with pytest.warns(UserWarning, match=advice):
        buffer.check(jax.tree.map(lambda x: jnp.stack([x, x]), state))

    ratio = re.search(f"Pass {advice}", str(caught[0].message))[1]
    setting = None if ratio == "None" else rp.ChangedTiles(float(ratio))
    buffer = dataclasses.replace(buffer, compression=setting)
    state = filled(buffer, *in_blocks(steps, 50))
    with warnings.catch_warnings(action="error"):
        buffer.check(state)
    assert buffer.size(state) == 1000


@pytest.mark.thorough
def test_check_tells_a_spent_reserve_from_poor_compression():
    frames = screens(400)
    steps = through(frames[::2], ends=True).replace(next_obs=frames[1::2])
    buffer = rp.Buffer(100, compression=rp.ChangedTiles(4), mean_episode_length=100)
    with pytest.warns(UserWarning, match="mean_episode_length=1"):
        buffer.check(filled(buffer, steps))


@pytest.mark.thorough
@pytest.mark.parametrize("view", [rp.Episodes(30), rp.Sequences(4, stride=50)], ids=str)
def test_noise_leaves_enough_steps_for_any_view(view):
    steps = through(screens(420, (32, 48), changes=9000))
    steps = steps.replace(truncated=np.arange(420)[:, None] % 30 == 29)
    buffer = rp.Buffer(400, view=view, compression=rp.ChangedTiles(8))
    state = filled(buffer, *in_blocks(steps, 10)[:6])
    for block in in_blocks(steps, 10)[6:]:
        state = buffer.extend(state, block)
        assert buffer.can_sample(state)
    assert buffer.size(state) < 200


def test_it_takes_about_one_part_in_ratio():
    obs = jax.ShapeDtypeStruct((4, 84, 84), np.uint8)
    example = rp.Transition(obs, 0, 0.0, False, False, obs)
    plain = rp.Buffer(1_000_000, 8, frame_stack=rp.FrameStack(4))
    for ratio in (1, 3, 8, 15):
        buffer = dataclasses.replace(plain, compression=rp.ChangedTiles(ratio))
        assert plain.nbytes(example) / buffer.nbytes(example) == pytest.approx(ratio, rel=0.06)


def test_mistakes_are_named():
    for ratio in (0.5, 0, float("nan"), float("inf")):
        with pytest.raises(ValueError, match="ChangedTiles: ratio"):
            rp.ChangedTiles(ratio)
    with pytest.raises(TypeError, match=r"compression is 8, but must be a ChangedTiles"):
        rp.Buffer(8, compression=8)
    obs = {"camera": np.zeros((84, 84), np.uint8), "joints": np.zeros(7), "none": np.zeros(0)}
    example, tiles = rp.Transition(obs, 0, 0.0, False, False, obs), rp.ChangedTiles(8)
    rest = {"joints": None, "none": None}
    for setting, message in (
        (tiles, r"example\.obs\['joints'\] cannot reach.*give None for this leaf"),
        (rest | {"camera": None, "none": tiles}, r"example\.obs\['none'\] cannot reach"),
        (rest | {"camera": rp.ChangedTiles(20)}, r"a ratio of at most 15\.8,"),
        ({"camera": tiles}, "compression has the structure"),
    ):
        with pytest.raises(ValueError, match=message):
            rp.Buffer(8, compression=setting).init(example)
    assert rp.Buffer(8, compression=rest | {"camera": rp.ChangedTiles(15.8)}).nbytes(example)
    with pytest.raises((TypeError, ValueError), match=r"init: compression.*Transition"):
        rp.Buffer(8, compression=tiles).init(obs)


@pytest.mark.thorough
@pytest.mark.parametrize("mode", quick_for(["alone", "vmap", "scan"], 0))
def test_it_is_in_place(mode):
    buffer = rp.Buffer(
        20_000,
        2,
        view=rp.NStep(3),
        sampler=rp.Prioritized(),
        frame_stack=rp.FrameStack(4),
        compression=rp.ChangedTiles(4),
    )
    steps = through(np.zeros((4, 2, 4, 84, 84), np.uint8))
    state = jax.eval_shape(buffer.init, jax.tree.map(lambda x: x[0, 0], steps))

    def cycle(state, steps):
        state = buffer.add(buffer.extend(state, steps), jax.tree.map(lambda x: x[0], steps))
        batch = buffer.sample(state, KEY, 8)
        state = buffer.update_priorities(state, batch.index, batch.data.reward)
        return buffer.extend(buffer.after(state, batch), steps), batch

    function = {
        "alone": cycle,
        "vmap": jax.vmap(cycle, (0, None)),
        "scan": lambda state, steps: jax.lax.scan(lambda s, _: cycle(s, steps), state, length=3),
    }[mode]
    if mode == "vmap":
        state = jax.tree.map(lambda x: jax.ShapeDtypeStruct((2, *x.shape), x.dtype), state)
    rp.assert_in_place(jax.jit(function, donate_argnums=0), state, steps)


@pytest.mark.slow
def test_a_sharded_one_agrees_with_the_list_model():
    buffer = rp.Buffer(4 * 21, 4, view=rp.NStep(3, 0.5), frame_stack=STACKS, compression=TILES)
    twin = Twin(buffer.shard(Mesh(jax.devices()[:2], "data"), "data"), seed=0)
    twin.play(EVERY_CALL)
    one = buffer.describe(jax.device_put(twin.state, jax.devices()[0]))
    assert twin.buffer.describe(twin.state).ratios == one.ratios != {}


@pytest.mark.thorough
def test_a_frame_pushes_out_no_more_than_its_share(monkeypatch):
    monkeypatch.setattr(compression, "_MOST_PUSHED_OUT", 4)
    buffer = rp.Buffer(
        301, compression=rp.ChangedTiles(3.35), mean_episode_length=300, sampler=rp.Prioritized()
    )
    steps = hard_steps("still, then noise")
    state = filled(buffer, *in_blocks(steps, 1))
    assert state.store.layout.most_evicted_early(1) == 8
    held = assert_holds_the_newest(buffer, state, steps)
    assert held < 301 and buffer.stats(state)["total_mass"] == pytest.approx(held, rel=1e-4)


def breakout(steps):
    from ale_py import AtariVectorEnv

    envs = AtariVectorEnv("breakout", 2, num_threads=1)
    with rp.Collector(envs, lambda _, obs, key: (jax.random.randint(key, (2,), 0, 4), None)) as env:
        return env.example(None), [env.collect(None, 50) for _ in range(steps // 50)]


@pytest.mark.thorough
def test_atari_reads_back_through_checkpoints_to_a_plain_buffer_and_back(tmp_path):
    plain = rp.Buffer(2 * 300, 2, frame_stack=rp.FrameStack(4))
    small = dataclasses.replace(plain, compression=rp.ChangedTiles(8))
    example, blocks = breakout(700)
    states = {buffer: buffer.init(example) for buffer in (plain, small)}
    for block in blocks:
        states = {buffer: buffer.extend(state, block) for buffer, state in states.items()}
    expected = jax.device_get(plain.read_all(states[plain], trajectory=True))
    assert expected.valid.all() and expected.data.terminated.any()

    buffer, state = small, states[small]
    assert buffer.describe(state).ratios[".obs"] > 10
    for into in (None, plain, small):
        rp.save(tmp_path, buffer, state)
        buffer, state = rp.load(tmp_path, into)
        assert buffer == (into or small)
        found = buffer.read_all(state, trajectory=True)
        jax.tree.map(np.testing.assert_array_equal, found, expected)


@pytest.mark.thorough
@pytest.mark.parametrize("view", [rp.Items(), rp.Sequences(40)], ids=str)
def test_a_buffer_that_ran_short_loads_whole(tmp_path, view):
    buffer = rp.Buffer(200, view=view, compression=rp.ChangedTiles(10))
    steps = through(screens(500, changes=200))
    state = filled(buffer, *in_blocks(steps, 50))
    # It is saved through a buffer with other settings, which takes the same state.
    rp.save(tmp_path, rp.Buffer(200), state)
    with warnings.catch_warnings(action="error"):
        loaded = rp.load(tmp_path)
    assert loaded[0].compression is not None
    assert assert_holds_the_newest(*loaded, steps) == buffer.size(state) < 200
