"""What `describe` and `check` say of the stored values: ranges, NaNs and infinities."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

import jaxreplay as rp
from jaxreplay.inspection import statistics
from tests.helpers import filled, quick_for

pytestmark = pytest.mark.usefixtures("quick_compiles")


def advice(buffer, state):
    with warnings.catch_warnings(record=True, action="always") as caught:
        buffer.check(state)
    return [str(x.message) for x in caught]


def healthy():
    """`[6, 4]`, with masked logits and a ray that hits nothing."""
    obs = np.arange(7 * 4 * 2, dtype=np.float32).reshape(7, 4, 2)
    obs[2, 0, 1] = np.inf
    zeros, no = np.zeros((6, 4), np.float32), np.zeros((6, 4), bool)
    logits = np.tile(np.float32([0.5, -np.inf]), (6, 4, 1))
    return rp.Transition(obs[:-1], zeros, zeros + 1, no, no, obs[1:], {"logits": logits})


def broken():
    steps = healthy()
    steps.reward[[4, 2], [1, 3]] = np.nan, np.inf
    steps.next_obs[3, 2, 0] = np.nan  # It is also the next step's obs.
    return steps


PLACEMENTS = {
    "plain": lambda buffer: buffer,
    "explicit mesh": lambda buffer: buffer.shard(jax.make_mesh((2,), ("x",)), "x"),
    "auto mesh": lambda b: b.shard(Mesh(np.reshape(jax.devices(), (2, 2)), ("y", "x")), "x"),
    "on": lambda buffer: buffer.on(jax.devices()[1], jax.devices()[0]),
}


@pytest.mark.thorough
@pytest.mark.parametrize("placement", quick_for(PLACEMENTS, 0, 1))
def test_nan_rewards_and_observations_are_remarked_until_they_leave(placement):
    buffer = PLACEMENTS[placement](rp.Buffer(24, 4))
    state = filled(buffer, broken())
    obs, reward = advice(buffer, state)
    assert "record.obs (or next_obs) holds 1 NaN value," in obs
    assert "rp.Index(env=2, position=3)" in obs
    assert "record.reward holds 2 NaN or infinite values" in reward
    assert "rp.Index(env=3, position=2). " in reward

    summary = buffer.describe(state)
    assert summary.leaves[".obs"] == {
        "shape": (2,),
        "dtype": np.float32,
        "min": 0,
        "max": 55,
        "not_finite": 2,
        "nans": 1,
        "first_not_finite": rp.Index(0, 1),
    }
    for words in (
        "float32[], from 1 to 1, 1 NaN and 1 infinite, first at env 3, position 2",
        "float32[2], from 0.5 to 0.5, 24 infinite, first at env 0, position 0",
        "in .obs, .reward\n",
    ):
        assert words in repr(summary)

    state = buffer.extend(state, healthy())
    assert not advice(buffer, state)
    assert "NaN" not in repr(buffer.describe(state))


@pytest.mark.parametrize("transform", [jax.vmap, jax.pmap])
def test_check_names_the_state_in_a_batch(transform):
    buffer, x = rp.Buffer(8, 2), np.zeros((3, 4, 2), np.float32)
    x[0, 0, 0], x[2, 1, 1], x[1, 3, 0] = -np.inf, np.nan, np.nan
    states = transform(lambda x: filled(buffer, {"x": x}))(x)
    (message,) = advice(buffer, states)
    assert "record['x'] holds 2 NaN values" in message
    assert "rp.Index(env=1, position=1) of state [2]" in message


def test_ranges_are_exact_in_every_dtype():
    steps = {
        "bool": np.ones((2, 1, 40), bool),
        "float": np.float32([[[-3e38, -0.5, -np.inf]], [[-1e-30, -2, -np.nan]]]),
        "half": jnp.array([[np.nan], [-1.5]], jnp.bfloat16),
        "int": np.int32([[-(2**31)], [2**31 - 1]]),
        "nothing": np.zeros((2, 1, 0), np.float32),
        "only nan": np.full((2, 1), np.nan, np.float32),
        "uint": np.uint32([[2**32 - 1], [2**32 - 2]]),
    }
    buffer = rp.Buffer(5)
    leaves = buffer.describe(filled(buffer, steps)).leaves.values()
    assert [(x["min"], x["max"], x["nans"]) for x in leaves] == [
        (1, 1, 0),
        (np.float32(-3e38), np.float32(-1e-30), 1),
        (-1.5, -1.5, 1),
        (-(2**31), 2**31 - 1, 0),
        (None, None, 0),
        (None, None, 2),
        (2**32 - 2, 2**32 - 1, 0),
    ]


def test_ranges_of_doubles_are_exact():
    with jax.enable_x64(True):
        buffer = rp.Buffer(4)
        state = filled(buffer, np.array([[1e300], [np.nan], [-1 - 1e-15], [-1]]))
        leaf = buffer.describe(state).leaves["record"]
    assert (leaf["min"], leaf["max"], leaf["nans"]) == (-1 - 1e-15, 1e300, 1)


def test_a_nan_return_does_not_hide_the_others():
    buffer, steps = rp.Buffer(24, 4), broken()
    steps.terminated[-1] = True
    assert "mean 6, min 6, max 6; 2 not finite\n" in repr(buffer.describe(filled(buffer, steps)))


def stacked_steps(rng):
    """`[45, 2]` with resets and stacks that jump, and each step's frames that are new."""

    def fresh(frames):
        # Mostly zeros, so that they compress.
        x = np.where(rng.random((frames, 6)) < 0.1, np.nan, rng.normal(size=(frames, 6)))
        return np.pad(x, [(0, 0), (0, 250)])

    rows, new = [], []
    for _ in range(2):
        ended = True
        for _ in range(45):
            obs = fresh(3) if ended else rows[-1].next_obs["stack"]
            added = fresh(3 if rng.random() < 0.2 else 1)
            new.append((ended, added))
            next_obs, ended = np.concatenate([obs, added])[-3:], rng.random() < 0.2
            obs, next_obs = ({"newest": x[-1], "stack": x} for x in (obs, next_obs))
            rows.append(rp.Transition(obs, 0, 0.0, ended, False, next_obs))

    def join(*leaves):
        return np.reshape(leaves, (2, 45, *np.shape(leaves[0]))).swapaxes(0, 1)

    return jax.tree.map(join, *rows), [new[:45], new[45:]]


@pytest.mark.thorough
@pytest.mark.parametrize("compression", quick_for([None, rp.ChangedTiles(1)], 0))
def test_each_held_frame_counts_once(compression, shrink):
    shrink(statistics_chunk=34_000)  # Several chunks, of several stacks.
    steps, new = stacked_steps(np.random.default_rng(0))
    stacks = {"newest": None, "stack": rp.FrameStack(3)}
    buffer = rp.Buffer(80, 2, frame_stack=stacks, compression=compression, mean_episode_length=1)
    summary = buffer.describe(filled(buffer, steps))
    assert summary.size == 80
    expected = {"newest": [], "stack": []}
    for env in range(2):
        for time in range(5, 45):
            begins, added = new[env][time]
            whole = [steps.obs["stack"][time, env]] * (begins or time == 5)
            expected["stack"] += [(time, env, x) for x in (*whole, added)]
            expected["newest"] += [(time, env, x[-1:]) for x in (*whole, added)]
    for name, frames in expected.items():
        x, found = np.concatenate([x for *_, x in frames]), summary.leaves[f".obs['{name}']"]
        assert (found["min"], found["max"]) == (np.float32(np.nanmin(x)), np.float32(np.nanmax(x)))
        assert found["nans"] == np.isnan(x).sum() > 0
        time, env = min((time, env) for time, env, x in frames if np.isnan(x).any())
        assert found["first_not_finite"] == rp.Index(env, time)


def test_a_scan_needs_little_memory_beside_a_large_buffer():
    buffer, obs = rp.Buffer(10**6, 16, frame_stack=rp.FrameStack(4)), np.zeros((4, 84, 84), "uint8")
    state = jax.eval_shape(lambda: buffer.init(rp.Transition(obs, 0, 0.0, False, False, obs)))
    leaves = tuple(statistics.stored_leaves(state.store.layout.schema))
    scan = statistics._on_devices.lower(state.store, statistics._scan_envs, (leaves,), None)
    memory = scan.compile().memory_analysis()
    assert memory.temp_size_in_bytes < 30e6 and memory.output_size_in_bytes < 1e4
