"""`write` with a batch, the index of a row that is not valid, and the index of a mixed batch."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxreplay as rp
from tests.helpers import KEY, at, column, episode, filled, held, quick_for

pytestmark = pytest.mark.usefixtures("quick_compiles")
ENVS, STEPS = 2, 11
NUMBERS = 1 + np.arange(STEPS * ENVS, dtype=np.int32).reshape(STEPS, ENVS)


def numbered():
    """Episodes of 2, 5 and 3 steps and an open one. Each step's action is its own number."""
    time = np.broadcast_to(np.arange(STEPS)[:, None], NUMBERS.shape)
    obs, terminated, truncated = NUMBERS.astype(np.float32), np.isin(time, (1, 9)), time == 6
    next_obs = np.where(terminated | truncated, -obs, obs + ENVS)
    return rp.Transition(obs, NUMBERS, obs, terminated, truncated, next_obs)


def actions(data):
    return data["action"] if isinstance(data, dict) else data.action


def assert_writes_what_it_shows(buffer, state, batch, write=None, **options):
    """Negates the numbers in the batch. What is not valid shows 0, and gets a number of no step."""
    shown, before = actions(batch.data), np.array(actions(buffer.read_all(state).data))
    fields = {"action": jnp.where(shown == 0, 999, -shown)}
    state = (write or buffer.write)(state, batch, fields, **options)
    expected = np.where(np.isin(before, shown), -before, before)
    assert (expected < 0).any()
    np.testing.assert_array_equal(actions(buffer.read_all(state).data), expected)
    buffer.check(state)


def test_a_padded_episode_that_is_written_back_unchanged_changes_nothing():
    buffer = rp.Buffer(8, view=rp.Episodes(4))
    episodes = episode(range(3), [1, 2], "terminated"), episode(range(5), [3, 4, 5, 6], "truncated")
    state = filled(buffer, *episodes)
    batch = buffer.read(state, at(0))
    with pytest.raises(ValueError, match=r"write\(state, batch, fields\)"):
        buffer.write(state, batch.index, {"reward": batch.data.reward})
    state = buffer.write(state, batch, {"reward": batch.data.reward})
    assert held(buffer, state).reward == [1, 2, 3, 4, 5, 6]


VIEWS = [
    rp.Sequences(2, episodes="pad", burn_in=1, time_major=True),
    rp.NStep(3, sarsa=True),
    rp.Episodes(3),
    rp.Items(),
    rp.NStep(3, partial=False),
    rp.Sequences(2, burn_in=1),
    rp.Sequences(2, episodes="within", burn_in=1),
    rp.Sequences(3, episodes="pad", stride=2, next_obs=False),
    rp.Episodes(3, time_major=True),
]


@pytest.mark.thorough
@pytest.mark.parametrize("view", quick_for(VIEWS, 0, 1, 2), ids=str)
def test_a_batch_of_any_view_writes_its_valid_steps_and_no_others(view):
    """Every axis has the size 3, so that no shape tells which is time."""
    buffer = rp.Buffer(10 * ENVS, ENVS, view=view, donate=False)
    state = filled(buffer, numbered())
    index = rp.Index(np.array([[0], [1], [1]]), np.array([[1, 6, 2], [0, 7, 10], [11, 6, 1]]))
    stacked = buffer.sample(state, KEY, (3, 3))
    for batch in (
        buffer.sample(state, KEY, 3),
        stacked,
        jax.tree.map(lambda x: x[1], stacked),
        jax.device_get(buffer.read(state, index)),
        buffer.read(state, rp.Index(1, 2)),
    ):
        assert_writes_what_it_shows(buffer, state, batch)
    assert_writes_what_it_shows(buffer, state, stacked, jax.jit(buffer.write))


@pytest.mark.thorough
@pytest.mark.parametrize("time_major", [False, True])
def test_sequences_of_plain_records(time_major):
    view = rp.Sequences(2, burn_in=1, time_major=time_major)
    buffer = rp.Buffer(10 * ENVS, ENVS, view=view, donate=False)
    state = filled(buffer, {"action": NUMBERS})
    for batch in buffer.read(state, at(1, 6, 10)), buffer.sample(state, KEY, (3, 3)):
        assert_writes_what_it_shows(buffer, state, batch)


@pytest.mark.thorough
@pytest.mark.parametrize("options", [{}, {"time_major": True, "trajectory": True}], ids=str)
def test_what_read_all_gave_is_written_back_after_more_steps_came(options):
    buffer = rp.Buffer(24 * ENVS, ENVS, view=rp.Sequences(2))
    state = filled(buffer, numbered())
    batch = buffer.read_all(state, **options)
    state = buffer.extend(state, numbered().replace(action=NUMBERS + 100))
    assert_writes_what_it_shows(buffer, state, batch)


def test_padding_does_not_reach_the_steps_that_came_since():
    buffer = rp.Buffer(24 * ENVS, ENVS, view=rp.Sequences(3, episodes="pad"))
    state = filled(buffer, numbered())
    batch = buffer.read(state, at(10, 6))
    state = buffer.extend(state, numbered().replace(action=NUMBERS + 100))
    turned = batch.replace(data=batch.data.with_time_major(True))
    assert_writes_what_it_shows(buffer, state, turned)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", quick_for([AxisType.Explicit, AxisType.Auto], 0), ids=str)
@pytest.mark.parametrize("view", quick_for(VIEWS[:3], 0), ids=str)
def test_a_sharded_buffer(view, kind):
    mesh = jax.make_mesh((2,), ("envs",), (kind,), devices=jax.devices()[:2])
    buffer = rp.Buffer(10 * ENVS, ENVS, view=view, donate=False).shard(mesh, "envs")
    state = filled(buffer, numbered())
    batch = buffer.sample(state, KEY, 4)
    assert_writes_what_it_shows(buffer, state, batch, local=True)
    assert_writes_what_it_shows(buffer, state, batch, mask=np.ones(4, bool))
    assert_writes_what_it_shows(buffer, state, buffer.sample(state, KEY, (2, 2)))
    assert_writes_what_it_shows(buffer, state, buffer.read_all(state), local=True)
    index = rp.Index(np.array([[0], [1]]), np.array([[2, 11]]))
    assert_writes_what_it_shows(buffer, state, buffer.read(state, index, local=True), local=True)
    unread = buffer.read(state, index).index[:, 1]
    assert not buffer.read(buffer.extend(state, numbered()), unread).valid.any()


@pytest.mark.thorough
@pytest.mark.parametrize("in_folder", [False, True])
def test_a_replay_takes_a_batch(in_folder, tmp_path):
    buffer = rp.Buffer(8, view=rp.Episodes(4))
    latents = np.ones((6, 1, 2048), np.float32) * np.arange(1, 7)[:, None, None]
    steps = episode(range(7), end="truncated")
    steps = steps.replace(terminated=column(np.arange(6) == 1, bool), extras={"z": latents})
    options = {"folder": tmp_path / "replay"} if in_folder else {}

    def assert_written(replay):
        data = jax.tree.map(lambda x: x[0, :6], jax.device_get(replay.read_all().data))
        assert data.action.tolist() == [-1, -2, 3, 4, 5, 6]
        assert (data.extras["z"] == np.array([11, 12, 3, 4, 5, 6])[:, None]).all()

    with rp.Replay(buffer, seed=0, **options) as replay:
        replay.extend(steps)
        batch = replay.read(at(0))
        fields = {"action": -batch.data.action, "extras": {"z": batch.data.extras["z"] + 10}}
        with pytest.raises(ValueError, match="mask has shape"):
            replay.write(batch, fields, mask=np.ones(3, bool))
        replay.write(batch, fields)
        assert_written(replay)
    if in_folder:
        with rp.Replay(buffer, **options) as replay:
            assert_written(replay)


def test_a_mask_is_by_row_or_by_step():
    buffer = rp.Buffer(8, view=rp.Sequences(2, time_major=True), donate=False)
    state = filled(buffer, column([1, 2, 3, 4]))
    batch = buffer.read(state, at(0, 2))
    for mask, expected in [
        ([False, True], [1, 2, 0, 0]),
        ([[False], [True]], [1, 0, 3, 0]),
        ([[False, True], [True, False]], [1, 0, 0, 4]),
        (False, [1, 2, 3, 4]),
    ]:
        assert held(buffer, buffer.write(state, batch, 0, mask=np.array(mask))) == expected
    assert held(buffer, buffer.write(state, batch.replace(valid=~batch.valid), 0)) == [1, 2, 3, 4]


def test_writing_a_batch_copies_nothing():
    buffer = rp.Buffer(2**16, view=rp.Sequences(4, episodes="pad", burn_in=2))
    state = buffer.init(rp.Transition(0.0, 0, 0.0, False, False, 0.0, np.zeros(64, np.float32)))

    def step(state, key):
        batch = buffer.sample(state, key, 8)
        return buffer.write(state, batch, {"action": 1, "extras": jnp.ones((8, 6, 64))}), batch

    rp.assert_in_place(jax.jit(step, donate_argnums=0), state, KEY)


def test_a_summed_reward_is_refused_and_a_single_one_written():
    buffer = rp.Buffer(8, view=rp.NStep(2))
    state = filled(buffer, episode(range(4)))
    summed, single = (buffer.read(state, at(0), view=rp.NStep(n)) for n in (2, 1))
    for batch in summed, rp.mix(KEY, single, summed)[0]:
        with pytest.raises(ValueError, match="n-step sums"):
            buffer.write(state, batch, {"reward": batch.data.reward}, mask=True)
    assert held(buffer, buffer.write(state, single, {"reward": 5.0})).reward == [5, 1, 1]


def goal_steps():
    steps = episode(range(3), [0, 1], "terminated")
    obs, next_obs = (
        {"achieved_goal": x, "desired_goal": 0 * x} for x in (steps.obs, steps.obs + 1)
    )
    return steps.replace(obs=obs, next_obs=next_obs)


@pytest.mark.thorough
def test_a_relabelled_batch_keeps_its_structure_and_can_be_written_back():
    buffer = rp.Buffer(8, view=rp.Sequences(2))
    state = filled(buffer, goal_steps())
    options = {"reward_fn": jnp.subtract, "terminated_fn": jnp.less_equal, "ratio": 1.0}
    plain = buffer.read(state, at(0))
    batch = rp.hindsight(buffer, state, KEY, plain, **options)
    assert jax.tree.structure(batch) == jax.tree.structure(plain)
    assert held(buffer, buffer.write(state, batch, {"action": 7})).action == [7, 2]


@pytest.mark.thorough
def test_a_row_that_relabelling_voids_has_a_stale_index():
    buffer = rp.Buffer(8, view=rp.NStep(1, sarsa=True))
    state = filled(buffer, goal_steps())
    options = {"reward_fn": jnp.subtract, "terminated_fn": jnp.greater, "ratio": 1.0}
    batch = rp.hindsight(buffer, state, KEY, buffer.read(state, at(0, 1, 2)), **options)
    assert batch.valid.tolist() == [True, False, False]
    assert buffer.read(state, batch.index, view=rp.Items()).valid.tolist() == [True, False, False]


def test_a_batch_whose_steps_are_unknown_is_refused():
    @dataclasses.dataclass(frozen=True)
    class Before(rp.Items):
        def read(self, steps):
            return super().read(steps.shift(-1))

    buffer = rp.Buffer(8, view=rp.Sequences(3))
    state = filled(buffer, episode(range(6)))
    batch, early = (buffer.read(state, at(1), view=rp.Sequences(3 - k, burn_in=k)) for k in (0, 1))
    for wrong, message in [
        (buffer.read(state, at(1), view=Before()), "view of your own"),
        (rp.mix(KEY, batch, early)[0], "different offsets"),
        (batch.replace(data=jax.tree.map(lambda x: x[:, 1:], batch.data)), "uncut"),
        (batch.replace(data=batch.data.transitions()), "must be a Trajectory"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            buffer.write(state, wrong, {"action": 0}, mask=True)
    with pytest.raises(ValueError, match=r"must have shape \(1, 3\): as in batch.data"):
        buffer.write(state, batch, {"action": np.zeros((1, 2), int)})
    assert held(buffer, state).action == [1, 2, 3, 4, 5]


def test_a_row_with_no_next_action_is_not_written_through_its_index():
    buffer = rp.Buffer(8, view=rp.NStep(2, sarsa=True))
    state = filled(buffer, episode(range(4), end="truncated"))
    for batch in buffer.sample(state, KEY, 32), buffer.read(state, at(0, 1, 2)):
        assert not batch.valid.all()
        state = buffer.write(state, batch.index, {"action": batch.data.action})
        assert held(buffer, state).action == [1, 2, 3]


@pytest.mark.thorough
def test_the_index_of_a_row_that_is_not_valid_stays_stale():
    buffer, queue = rp.Buffer(16), rp.Queue(16)
    state = filled(buffer, episode(range(3), end="truncated"), episode(range(3)))
    unread = buffer.read(state, at(4, -1))
    batches = [
        unread,
        buffer.read(state, unread.index),
        buffer.read(state, at(2), same_episode_as=at(1)),
        buffer.read(state, at(1), view=rp.Sequences(2, episodes="within")),
        buffer.read_all(state),
        jax.jit(lambda x: buffer.sample(x, KEY, 2))(filled(buffer, episode([0, 1]), mask=False)),
        jax.jit(lambda x: queue.pop(x, 3))(filled(queue, episode(range(3))))[1],
    ]
    state = buffer.extend(state, episode(range(9)))
    for batch in batches:
        around = batch.index[~batch.valid][:, None].shift(np.arange(-20, 20))
        assert len(around) and not buffer.read(state, around).valid.any()


@pytest.mark.thorough
def test_an_archive_takes_a_batch_and_its_other_rows_stay_stale():
    archive = rp.Archive(4, "best")
    state = archive.init(0)
    empty = jax.jit(lambda x: archive.sample(x, KEY, 2))(state), archive.read_all(state)
    early = archive.read(state, rp.Index(np.arange(2), np.arange(2)))
    state = archive.add(state, np.array([1, 2]), score=0.0)
    batch = archive.read_all(state)
    state = archive.add(state, np.array([3, 4]), score=0.0)
    for unread in *empty, early:
        assert not archive.read(state, unread.index[:, None].shift(np.arange(5))).valid.any()
    state = archive.write(state, batch, -batch.data)
    state = archive.write(state, batch.replace(valid=batch.data == 2), 7)
    assert archive.read_all(state).data.tolist() == [-1, 7, 3, 4]


@pytest.mark.thorough
def test_rows_from_mix_change_a_state_only_with_a_mask():
    buffer = rp.Buffer(8, view=rp.Sequences(2, episodes="pad"), sampler=rp.Prioritized())
    online, offline = (filled(buffer, episode(range(7))) for _ in range(2))
    batch, source = jax.jit(rp.mix)(KEY, buffer.read(online, at(0)), buffer.read(offline, at(3)))
    index = batch.index
    for change in (
        lambda: buffer.update_priorities(online, index, 9.0),
        lambda: buffer.update_priorities(online, jax.device_get(index), 9.0),
        lambda: jax.jit(buffer.update_priorities)(online, index[:1], 9.0),
        lambda: buffer.update_priorities(online, buffer.future(online, KEY, index), 9.0),
        lambda: buffer.set_drawable(online, index[:, None].shift(np.arange(2)), False),
        lambda: buffer.set_drawable(online, buffer.episode_bounds(online, index)[0], False),
        lambda: buffer.write(online, index, {"action": 0}),
        lambda: buffer.write(online, batch, {"action": 0}),
        lambda: buffer.write(online, buffer.read(online, index), {"action": 0}),
    ):
        with pytest.raises(ValueError, match="mask=source == i"):
            change()
    with pytest.raises(TypeError, match="structure"):  # It would drop the need for a mask.
        jax.lax.cond(False, lambda: rp.Index(index.env, index.position), lambda: index)
    online = buffer.write(online, batch, {"action": 0}, mask=source == 0)
    online = buffer.update_priorities(online, index, 9.0, mask=source == 0)
    assert held(buffer, online).action == [0, 0, 3, 4, 5, 6]
    assert buffer.priorities(online, at(0, 3)).tolist() == pytest.approx([9, 1], rel=1e-4)
    assert len(rp.mix(KEY, batch, buffer.read(online, at(0)))[1]) == 3


def test_an_archive_needs_a_mask_for_mixed_rows_too():
    archive = rp.Archive(2, "best", sampler=rp.Prioritized())
    state = archive.add(archive.init(0), np.array([1, 2]), score=0.0)
    batch, _ = rp.mix(KEY, archive.read_all(state), archive.read_all(state))
    for change in archive.write, archive.update_scores, archive.update_priorities:
        with pytest.raises(ValueError, match="mask=source == i"):
            change(state, archive.read(state, batch.index).index, 1)
    assert archive.read_all(archive.write(state, batch, 5, mask=True)).data.tolist() == [5, 5]


@pytest.mark.parametrize("rows", [1024, 1025])
def test_the_last_duplicate_wins_whether_rows_are_compared_in_pairs_or_sorted(rows):
    buffer, expected = rp.Buffer(600, 2), np.full((2, 300), -1)
    env, position = np.random.default_rng(0).integers([[2], [300]], size=(2, rows))
    for row in range(rows):
        expected[env[row], position[row]] = row
    state = filled(buffer, np.full((300, 2), -1))
    state = buffer.write(state, rp.Index(env, position), np.arange(rows))
    np.testing.assert_array_equal(buffer.read_all(state).data, expected)
