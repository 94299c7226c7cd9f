"""What `timeline` draws."""

import numpy as np
import pytest

import jaxreplay as rp
from jaxreplay import plots
from tests import helpers
from tests.helpers import at, episode, starting_at
from tests.inspection.scene import BUFFER, empty, filled
from tests.plots.artists import labelled

pytestmark = [pytest.mark.usefixtures("quick_compiles"), pytest.mark.filterwarnings("error")]


def test_an_episode_ends_with_its_final_observation(state):
    obs, action, reward = plots.timeline(BUFFER, state, at(4))
    assert list(labelled(obs)) == ["[0, 0]", "[0, 1]", "[1, 0]", "[1, 1]", "index"]
    assert obs.lines[0].get_xydata().tolist() == [[3, 103], [4, 104], [5, 105], [6, 106]]
    assert action.lines[0].get_xydata().tolist() == [[3, 0], [4, 0], [5, 0]]
    assert reward.lines[0].get_ydata().tolist() == [4, 5, 6]
    assert reward.lines[1].get_xdata() == [4, 4]
    assert obs.get_title("left") == "env 0: 3 steps, truncated"


def test_across_the_wrap_of_positions():
    state = filled(state=starting_at(empty(), 2**31 - 4))
    (reward,) = plots.timeline(BUFFER, state, at(1), leaves=[".reward"])
    assert reward.lines[0].get_ydata().tolist() == [4, 5, 6]


@pytest.mark.parametrize(("position", "first"), [(0, 0), (150, 50), (299, 100)])
def test_a_long_episode_is_shown_around_the_index(position, first):
    buffer = rp.Buffer(300)
    state = helpers.filled(buffer, episode(range(301), range(300)))
    (ax,) = plots.timeline(buffer, state, at(position), leaves=[".reward"], max_steps=200)
    assert ax.lines[0].get_xydata().tolist() == [[t, t] for t in range(first, first + 200)]
    assert ax.get_title("left") == "env 0: 300 steps, open; 200 steps shown"


def test_each_size_of_leaf_has_its_picture_and_its_marks():
    rng, buffer = np.random.default_rng(0), rp.Buffer(8)
    extras = {k: rng.random((4, 1, n), np.float32) for k, n in zip("abc", (2, 7, 300), strict=True)}
    for x in extras.values():
        x[1, 0, 0], x[3, 0, 1] = np.nan, -np.inf
    state = helpers.filled(buffer, episode(range(5)).replace(extras=extras))
    few, more, many = axes = plots.timeline(buffer, state, at(0), leaves=[".extras"])
    a, b, c = (np.where(np.isfinite(x), x, np.nan)[:, 0] for x in extras.values())
    np.testing.assert_array_equal([line.get_ydata() for line in few.lines[:2]], a.T)
    np.testing.assert_array_equal(more.images[0].get_array().filled(np.nan), b.T)
    np.testing.assert_allclose(labelled(many)["mean"].get_ydata(), np.nanmean(c, 1), rtol=1e-5)
    band = labelled(many)["range"].get_paths()[0].vertices[:, 1]
    assert set(band.tolist()) == {*np.nanmin(c, 1).tolist(), *np.nanmax(c, 1).tolist()}
    for drawn in map(labelled, axes):
        assert [drawn[name].get_xdata().tolist() for name in ("NaN", "infinite")] == [[1], [3]]


def test_plain_records_with_many_leaves_and_awkward_names(shrink):
    shrink(max_panels=2)
    buffer, x = rp.Buffer(8), helpers.column([7, 8])
    state = helpers.filled(buffer, {"$^$": x, "policy": {"old_value": -x}, "z": x})
    first, second = plots.timeline(buffer, state, at(0))
    assert first.get_title("left") == "env 0: 2 steps; 2 of 3 leaves shown"
    assert first.get_ylabel() == "['$^$']"
    assert second.get_ylabel() == "['policy']\n['old_value']"
    assert second.lines[0].get_ydata().tolist() == [-7, -8]
    first.figure.canvas.draw()
