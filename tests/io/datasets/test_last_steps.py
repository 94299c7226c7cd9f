"""An episode's last step is kept and is never bootstrapped from wrongly, whatever the file has."""

import math

import jax
import numpy as np
import pytest

import jaxreplay as rp
from tests.io.datasets.reading import advice, read
from tests.io.scene import assert_same

pytestmark = pytest.mark.filterwarnings("error")

ROWS = np.arange(30, dtype=np.float32)
ENDS = ROWS % 3 == 2
PAID_AT_THE_LIMIT = {"observations": ROWS, "actions": ROWS, "rewards": np.float32(ENDS)}
PAID_AT_THE_LIMIT |= {"terminals": ROWS < 0, "timeouts": ENDS}
WITH_FINALS = PAID_AT_THE_LIMIT | {"next_observations": ROWS + 1 - ENDS / 2}
ONLINE = rp.Transition(0.0, 0.0, 0.0, False, False, 0.0)


def test_a_reward_at_a_time_limit_is_kept_and_its_step_is_never_sampled():
    buffer, state = rp.load_dataset(PAID_AT_THE_LIMIT, view=rp.NStep(3))
    episodes = list(rp.export_episodes(buffer, state))
    assert [x.reward.sum() for x in episodes] == [1] * 10
    data = buffer.sample(state, jax.random.key(0), 256).data
    assert set(data.obs.tolist()) == set(ROWS[~ENDS].tolist())
    assert_same(np.asarray(data.next_obs), np.asarray(data.obs) // 3 * 3 + 2)
    assert_same(list(rp.export_episodes(*rp.load_dataset(iter(episodes)))), episodes)


@pytest.mark.parametrize("view", [rp.Items(), rp.NStep(2)])
def test_such_a_dataset_mixes_with_online_steps_that_have_a_next_obs(view):
    offline, dataset = rp.load_dataset(PAID_AT_THE_LIMIT, example=ONLINE, view=view)
    online, state = rp.load_dataset(WITH_FINALS, example=ONLINE, view=view)
    key = jax.random.key(0)
    batch, _ = rp.mix(key, offline.sample(dataset, key, 8), online.sample(state, key, 8))
    assert (batch.data.next_obs > batch.data.obs).all()


def test_a_replay_whose_steps_have_a_next_obs_refuses_such_a_dataset():
    replay = rp.Replay(rp.Buffer(30))
    replay.init(ONLINE)
    with pytest.raises(ValueError, match="next_obs is None, but this buffer stores a next_obs"):
        rp.load_dataset(PAID_AT_THE_LIMIT, replay)
    assert len(rp.load_dataset(WITH_FINALS, replay)) == 30


@pytest.mark.parametrize("order", [1, -1])
def test_tables_with_and_without_final_observations_are_not_joined_unasked(order):
    tables = [PAID_AT_THE_LIMIT, WITH_FINALS][::order]
    with pytest.raises(ValueError, match="in episode 1, the final observations are") as error:
        rp.load_dataset(tables)
    for answer in (*advice(error.value), {"example": ONLINE.replace(next_obs=None)}):
        buffer, state = rp.load_dataset(tables, **answer)
        assert buffer.size(state) == 60 and buffer.read_all(state).data.next_obs is None


@pytest.mark.parametrize("chunk", [1, 64])
def test_the_reserve_fits_stacks_with_no_next_obs_whether_or_not_they_overlap(shrink, chunk):
    shrink(chunk_steps=chunk)
    sliding = np.arange(100)[:, None] + np.arange(4)
    for stacks, length in ((sliding, 100), (7 * sliding % 101 * np.arange(1, 5), 1)):
        table = {"obs": stacks, "action": np.zeros(100), "terminated": np.zeros(100)}
        buffer, state = rp.load_dataset(table, time_limit=math.inf, frame_stack=rp.FrameStack(4))
        assert buffer.mean_episode_length == length
        assert_same(np.asarray(buffer.read_all(state).data.obs[0]), np.int32(stacks))


def test_shards_with_the_same_columns_have_one_structure_whatever_their_masks():
    table = {k: x for k, x in WITH_FINALS.items() if k != "timeouts"} | {"terminals": ENDS}
    replay, batches = rp.Replay(rp.Buffer(30)), []
    for masks in (np.ones(30), np.float32(ROWS != 4)):
        replay.clear()
        rp.load_dataset(table | {"masks": masks}, replay)
        assert replay.read_all().data.env_discount[0].tolist() == masks.tolist()
        batches.append(replay.sample(4))
    assert rp.mix(jax.random.key(0), *batches)[0].valid.all()


def test_an_example_decides_whether_discounts_that_only_repeat_the_flags_are_stored():
    def stored(table, example, **arguments):
        buffer, state = rp.load_dataset(table, example=example, format="columns", **arguments)
        return buffer.read_all(state).data.env_discount

    assert stored(WITH_FINALS | {"x": ROWS >= 0}, ONLINE, columns={"discount": "x"}) is None
    assert stored(WITH_FINALS, ONLINE.replace(env_discount=1.0)).tolist() == [[1] * 30]


@pytest.mark.parametrize("others", [{}, {"timeouts": np.zeros(8)}])
@pytest.mark.parametrize("flag", ["terminals", "dones"])
def test_a_flag_at_the_time_limit_is_the_time_limit(flag, others):
    table = {"obs": ROWS[:8], "action": ROWS[:8], flag: [0, 0, 1, 0, 1, 0, 0, 1]} | others
    steps = read(table, time_limit=3)
    assert steps.truncated.tolist() == [0, 0, 1, 0, 0, 0, 0, 1]
    assert steps.terminated.tolist() == [0, 0, 0, 0, 1, 0, 0, 0]
    assert read(table, time_limit=math.inf).terminated.tolist() == table[flag]


@pytest.mark.parametrize("other", ["timeouts", "dones"])
def test_a_termination_at_the_time_limit_stays_if_another_column_confirms_it(other):
    table = {"obs": ROWS[:3], "action": ROWS[:3], "terminals": ENDS[:3], other: ENDS[:3]}
    assert read(table, time_limit=3).terminated.tolist() == [0, 0, 1]
