"""What `returns`, `top_priorities` and `envs` draw."""

import jax
import numpy as np
import pytest

import jaxreplay as rp
from jaxreplay import plots
from tests import helpers
from tests.inspection.scene import BUFFER, empty, filled, steps
from tests.plots.artists import heights, labelled, texts

pytestmark = [pytest.mark.usefixtures("quick_compiles"), pytest.mark.filterwarnings("error")]
NAN = np.nan
MEAN_PRIORITIES = [(16 + 25 + 49 + 81) / 4, 40, NAN, 1]


def with_a_nan_return():
    block = steps()
    block.reward[6, 0] = NAN
    return BUFFER.extend(empty(), block)


def test_returns_has_the_newest_episode_on_the_right(state, ax):
    drawn = labelled(plots.returns(BUFFER, state, ax=ax))
    assert {name: line.get_xydata().tolist() for name, line in drawn.items()} == {
        "truncated": [[4, 15]],
        "ended with no flag": [[2, 15]],
    }
    left, right = ax.get_xlim()
    assert left > 8 and right < 0


def test_returns_counts_those_that_it_cannot_draw(ax):
    assert list(labelled(plots.returns(BUFFER, with_a_nan_return(), ax=ax))) == ["truncated"]
    assert ax.get_title("left").endswith("mean return 15; 1 more whose return is not finite")


def test_many_returns_become_a_mean_and_a_band(ax, shrink):
    shrink(max_points=21, return_bins=2)
    buffer = rp.Buffer(22, mean_episode_length=1)
    block = helpers.episode(range(23), range(22)).replace(terminated=np.ones((22, 1), bool))
    drawn = labelled(plots.returns(buffer, helpers.filled(buffer, block), ax=ax))
    assert drawn["mean"].get_xydata().tolist() == [[5, 16], [16, 5]]
    corners = set(map(tuple, drawn["10% to 90%"].get_paths()[0].vertices.tolist()))
    assert corners == {(5, 12), (5, 20), (16, 1), (16, 9)}


def test_top_priorities_names_only_steps_that_can_be_drawn(state, ax):
    plots.top_priorities(BUFFER, state, count=3, ax=ax)
    assert [bar.get_width() for bar in ax.patches] == pytest.approx([81, 81, 64])
    names = ["env 0, position 8", "env 1, position 8", "env 1, position 7"]
    assert texts(ax.get_yticklabels()) == names and ax.yaxis_inverted()
    assert texts(ax.texts) == ["reward 9", "reward 9", "reward 8"]
    assert ax.get_title("left") == "the top 3 of 12 steps have 38.2% of the sampler's mass"


def test_top_priorities_notes_an_episodes_end(ax):
    buffer, block = rp.Buffer(8, sampler=rp.Prioritized()), helpers.episode(range(3), end="both")
    plots.top_priorities(buffer, helpers.filled(buffer, block, priority=[[1], [5]]), ax=ax)
    assert texts(ax.texts) == ["reward 1, terminated", "reward 1"]


@pytest.mark.parametrize("priority", [0, 2])
def test_top_priorities_says_how_many_tie(priority, ax):
    state = BUFFER.extend(empty(), steps(), priority=np.full((10, 4), priority, np.float32))
    plots.top_priorities(BUFFER, state, count=2, ax=ax)
    assert texts(ax.get_yticklabels()) == ["env 0, position 3", "env 0, position 4"]
    assert ax.get_title("left").endswith("\n10 more have the same priority as the last")
    assert ax.get_xlim()[0] == 0


def test_envs(state):
    drawn = {ax.get_ylabel(): heights(ax) for ax in plots.envs(BUFFER, state)}
    assert list(drawn) == ["steps stored", "length", "return", "priority"]
    expected = [8, 8, 0, 2], [2.5, NAN, NAN, NAN], [15, NAN, NAN, NAN], MEAN_PRIORITIES
    np.testing.assert_allclose(list(drawn.values()), expected, rtol=1e-5)


def test_many_envs_are_dots_and_a_nan_is_marked(shrink):
    shrink(max_bars=3)
    held, length, total, _ = plots.envs(BUFFER, with_a_nan_return())
    assert held.lines[0].get_ydata().tolist() == [8, 8, 0, 2]
    assert labelled(total)["not finite"].get_xdata().tolist() == [0]
    assert not labelled(length)  # An env with no ended episode is not at fault.


@pytest.mark.thorough
def test_envs_gives_each_shards_mean():
    buffer = BUFFER.shard(jax.make_mesh((2,), ("envs",)), "envs")
    held, *_, priority = plots.envs(buffer, filled(buffer))
    assert held.get_title("left") == "4 envs on 2 shards"
    means = [x.tolist() for x in labelled(held)["shard's mean"].get_segments()]
    assert means == [[[-0.5, 8], [1.5, 8]], [[1.5, 1], [3.5, 1]]]
    means = [x[0, 1] for x in priority.collections[0].get_segments()]
    assert means == pytest.approx([(171 + 280) / 11, 1])
    np.testing.assert_allclose(heights(priority), MEAN_PRIORITIES, rtol=1e-5)


def test_an_empty_buffer_renders():
    held, *others = plots.envs(BUFFER, empty())
    assert heights(held) == [0] * 4 and np.isnan([heights(ax) for ax in others]).all()
    top = plots.top_priorities(BUFFER, empty())
    assert top.get_title("left") == "the top 0 of 0 steps" and not top.patches
    for ax in (held, top):
        ax.figure.canvas.draw()
