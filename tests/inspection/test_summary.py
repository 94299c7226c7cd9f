"""`describe` and `stats`, against figures worked out by hand from the scene."""

import jax
import numpy as np
import pytest

import jaxreplay as rp
from tests.helpers import starting_at
from tests.inspection.scene import BUFFER, empty, filled, steps
from tests.packages import optional

pandas = optional("pandas")

pytestmark = pytest.mark.usefixtures("quick_compiles")
# The masses of the steps that have a next step in their episode: envs 0, 1 and 3.
MASSES = np.array([4, 5, 7, 9, *range(3, 10), 1], float)


def assert_is_the_scene(summary):
    assert (summary.size, summary.capacity, summary.drawable) == (18, 32, 12)
    assert summary.sizes.tolist() == [8, 8, 0, 2]
    assert (summary.episodes, summary.terminations, summary.truncations) == (6, 1, 1)
    assert summary.cuts == 1
    assert summary.returns.tolist() == [4 + 5 + 6, 7 + 8]
    assert summary.lengths.tolist() == [3, 2]
    assert summary.effective_size == pytest.approx(MASSES.sum() ** 2 / (MASSES**2).sum())
    assert summary.priorities == pytest.approx({"min": 1, "median": 30.5, "p99": 81, "max": 81})
    assert (summary.left_early, summary.faults) == (0, {})
    ranges = {name: (leaf["min"], leaf["max"]) for name, leaf in summary.leaves.items()}
    assert ranges[".obs"] == (0, 310) and ranges[".reward"] == (1, 10)


@pytest.mark.thorough
def test_figures_and_text():
    summary = BUFFER.describe(filled())
    assert_is_the_scene(summary)
    assert summary.settings["view"] == BUFFER.view
    for words in (
        "18 of 32 (56.2%)",
        "8  8  0  2",
        "mean 15, min 15, max 15",
        "1 since init",
        "float32[2, 2], from 0 to 310",
    ):
        assert words in repr(summary)
        assert words in summary._repr_html_()


def test_pandas_takes_the_episodes_and_each_has_its_index():
    state = filled()
    summary = BUFFER.describe(state)
    assert pandas.DataFrame(summary.episode_table).to_dict("records") == [
        {"env": 0, "position": 3, "length": 3, "age": 4, "end": "truncated", "return": 15},
        {"env": 0, "position": 6, "length": 2, "age": 2, "end": "cut", "return": 15},
    ]
    shortest = summary.episode_index[summary.lengths.argmin()]
    assert BUFFER.read(state, shortest, view=rp.Items()).data.reward == 7


def test_in_pieces_and_across_the_wrap_of_positions(shrink):
    shrink(step_table_chunk=12)
    assert_is_the_scene(BUFFER.describe(filled(state=starting_at(empty(), 2**31 - 5))))


@pytest.mark.thorough
def test_sharded():
    buffer = BUFFER.shard(jax.make_mesh((4,), ("envs",)), "envs")
    state = filled(buffer)
    summary = buffer.describe(state)
    assert_is_the_scene(summary)
    assert summary.settings["shards"] == 4
    assert jax.device_get(buffer.stats(state)) == jax.device_get(BUFFER.stats(filled()))


def test_empty():
    summary = BUFFER.describe(empty())
    assert (summary.size, summary.episodes, summary.returns.shape) == (0, 0, (0,))
    assert summary.priorities is summary.effective_size is None
    assert "0 of 32" in repr(summary)
    assert pandas.DataFrame(summary.episode_table).shape == (0, 6)
    assert {leaf[end] for leaf in summary.leaves.values() for end in ("min", "max")} == {None}
    assert "width:0.0%" in summary._repr_html_()


def test_memory_adds_up():
    summary = BUFFER.describe(empty())
    assert list(summary.memory) == [".obs", ".action", ".reward", "priorities", "bookkeeping"]
    assert summary.memory[".reward"] == 32 * 4
    assert min(summary.memory.values()) > 0
    example = jax.tree.map(lambda x: x[0, 0], steps())
    assert sum(summary.memory.values()) == summary.nbytes == BUFFER.nbytes(example)
    assert summary.naive_nbytes == 32 * (16 + 4 + 4 + 1 + 1 + 16)


def test_faults_are_shown():
    priority = np.where(np.arange(10)[:, None] == 9, np.nan, steps().reward)
    state = BUFFER.extend(empty(), steps(), priority=priority)
    summary = BUFFER.describe(state)
    assert summary.faults == {"bad_priorities": 2}
    assert "2 priorities were left out" in repr(summary)
    assert BUFFER.stats(state)["faults"] == 2


def test_agents_and_early_leavers():
    # Unrelated one-step episodes overrun the reserve. The second agent's reward does not count.
    obs, yes = np.arange(64.0)[:, None], np.ones((64, 1), bool)
    reward, active = np.tile([2.0, np.nan], (64, 1, 1)), np.tile([True, False], (64, 1, 1))
    block = rp.Transition(obs, obs, reward, yes, yes, -obs - 1, active=active)
    buffer = rp.Buffer(64, mean_episode_length=64)
    summary = buffer.describe(
        buffer.extend(buffer.init(jax.tree.map(lambda x: x[0, 0], block)), block)
    )
    assert summary.left_early == 64 - summary.size > 0
    assert summary.returns.tolist() == [[2, 0]] * summary.size
    assert (summary.terminations, summary.truncations) == (summary.size, 0)
    assert "return[1]" in repr(summary)
    row = pandas.DataFrame(summary.episode_table).iloc[0]
    assert row[["return", "return[0]", "return[1]"]].tolist() == [1, 2, 0]
    assert summary.leaves[".reward"]["not_finite"] == 0
    assert f"{summary.left_early} steps; check() says" in repr(summary)


def test_plain_records_with_names_that_stay_text():
    buffer = rp.Buffer(8)
    summary = buffer.describe(buffer.init({"<b>&": np.zeros(3, np.uint8)}))
    assert summary.episodes is summary.returns is summary.cuts is None
    assert summary.memory["['<b>&']"] == 24
    assert "Episodes" not in repr(summary)
    assert "<b>" not in summary._repr_html_()
    assert "&lt;b&gt;&amp;" in summary._repr_html_()


def test_describing_does_not_stop_donation():
    state = filled()
    addresses = {x.unsafe_buffer_pointer() for x in jax.tree.leaves(state.store)}
    summary = BUFFER.describe(state)
    state = filled(state=state)
    assert {x.unsafe_buffer_pointer() for x in jax.tree.leaves(state.store)} == addresses
    assert summary.sizes[3] == 2


def test_describe_under_jit_says_where_it_runs():
    with pytest.raises(TypeError, match="runs on the host"):
        jax.jit(BUFFER.describe)(empty())


def test_stats():
    expected = {"size": 18, "fill": 18 / 32, "min_env_size": 0, "cuts": 1, "left_early": 0}
    expected |= {"faults": 0, "largest_priority": 100, "total_mass": MASSES.sum()}
    assert jax.device_get(jax.jit(BUFFER.stats)(filled())) == pytest.approx(expected)


def test_stats_cost_the_same_at_any_capacity():
    def cost(capacity):
        buffer = rp.Buffer(capacity, 4, sampler=rp.Prioritized())
        state = jax.eval_shape(lambda: buffer.init(0.0))
        return jax.jit(buffer.stats).lower(state).compile().cost_analysis()["bytes accessed"]

    # From 2**14 steps an env, the tree's top level has its full 32 nodes.
    assert cost(2**28) <= 1.1 * cost(2**16)
