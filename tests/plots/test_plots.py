"""What each plot draws, read back from its artists."""

import sys

import jax
import numpy as np
import pytest

import jaxreplay as rp
from jaxreplay import plots
from jaxreplay.plots import closeups
from tests import helpers
from tests.helpers import at, episode
from tests.inspection.scene import BUFFER, empty, filled, steps
from tests.plots.artists import labelled

pytestmark = pytest.mark.usefixtures("quick_compiles")


def test_ring_marks_ends_and_heads_at_their_slots(state, ax):
    assert plots.ring(BUFFER, state, ax=ax) is ax
    drawn = labelled(ax)
    assert drawn["terminated"].get_xydata().tolist() == [[2.5, 0]]
    assert drawn["truncated"].get_xydata().tolist() == [[5.5, 0]]
    assert drawn["ended with no flag"].get_xydata().tolist() == [[7.5, 0]]
    assert [line[0, 0] for line in drawn["write head"].get_segments()] == [2, 2, 0, 2]


def test_a_crowded_ring_shows_episode_lengths(state, ax, shrink):
    shrink(max_episodes=2)
    plots.ring(BUFFER, state, env_ids=[0, 3, 2], ax=ax)
    lengths = ax.images[0].get_array().filled(0)
    np.testing.assert_allclose(lengths, [[2, 2, 1, 3, 3, 3, 2, 2], [2, 2] + [0] * 6, [0] * 8])


def test_priorities(state, ax):
    drawn = labelled(plots.priorities(BUFFER, state, ax=ax))
    steps, draws = (drawn[name].get_data().values for name in ("steps", "samples"))
    assert steps[steps > 0][[0, -1]] == pytest.approx([1 / 12, 2 / 12])
    assert draws[draws > 0][[0, -1]] == pytest.approx([1 / 68, 18 / 68])


@pytest.mark.parametrize("priority", [0, 1e-8, 1, 3])
def test_equal_priorities_fill_one_bin_and_keep_the_tick_labels_apart(priority, ax):
    state = BUFFER.extend(empty(), steps(), priority=np.full((10, 4), priority, np.float32))
    shares, edges, _ = labelled(plots.priorities(BUFFER, state, ax=ax))["steps"].get_data()
    (full,) = np.flatnonzero(shares)
    assert edges[full] * 0.999 <= priority <= edges[full + 1] * 1.001 if priority else full == 0
    ax.figure.draw_without_rendering()
    low, high = ax.get_xlim()
    labels = [x for x in ax.get_xticklabels(which="both") if low <= x.get_position()[0] <= high]
    boxes = [x.get_window_extent() for x in labels if x.get_text()]
    assert len(boxes) >= 2 and [box.count_overlaps(boxes) for box in boxes] == [1] * len(boxes)


def test_ages(state, ax):
    ones = np.ones(4)
    batch = rp.Batch(None, at(8, 8, 3, 0), ones, ones, np.array([True, True, True, False]))
    drawn = labelled(plots.ages(BUFFER, state, batch, ax=ax))
    assert drawn["samples"].get_data().values * 3 == pytest.approx([0, 2, 0, 0, 0, 0, 1, 0])
    assert drawn["steps"].get_data().values * 12 == pytest.approx([0, 3, 1, 2, 1, 2, 2, 1])
    with pytest.raises(ValueError, match="never stored"):
        plots.ages(BUFFER, empty(), batch, ax=ax)


def test_episode(state, ax):
    plots.episode(BUFFER, state, at(4), ax=ax)
    assert ax.lines[0].get_ydata().tolist() == [4, 5, 6]
    assert ax.get_title("left") == "env 0: 3 steps, truncated, return 15"


def test_episode_marks_rewards_that_are_not_finite(ax):
    buffer = rp.Buffer(8)
    state = helpers.filled(buffer, episode(range(5), [1, np.nan, 1, -np.inf]))
    drawn = labelled(plots.episode(buffer, state, at(0), ax=ax))
    assert drawn["not finite"].get_xdata().tolist() == [1, 3]


@pytest.mark.thorough
@pytest.mark.parametrize("compression", [None, rp.ChangedTiles(1)])
def test_frames_picks_the_pixels_among_other_sensors(compression, ax):
    pixels = np.random.default_rng(0).integers(0, 256, (6, 1, 16, 16), np.uint8)
    stacks = np.stack([pixels[:-1], pixels[1:]], axis=2)
    obs = {"lidar": np.ones((5, 1, 5, 2)), "pixels": stacks, "sonar": np.ones((5, 1, 360, 2))}
    block = episode(range(5)).replace(
        obs=jax.tree.map(lambda x: x[:-1], obs), next_obs=jax.tree.map(lambda x: x[1:], obs)
    )
    others = {"lidar": None, "sonar": None}
    buffer = rp.Buffer(
        16,
        frame_stack=others | {"pixels": rp.FrameStack(2)},
        compression=others | {"pixels": compression},
    )
    state = helpers.filled(buffer, block)
    drawn = [x.get_array() for x in plots.frames(buffer, state, at(2), ax=ax).images]
    np.testing.assert_allclose(drawn, pixels[1:, 0] / 255, atol=1e-6)
    (panel,) = plots.timeline(buffer, state, at(2), leaves=[".obs['pixels']"])
    np.testing.assert_allclose(panel.lines[0].get_ydata(), stacks.mean((1, 2, 3, 4)), rtol=1e-5)


@pytest.mark.thorough
def test_frames_end_with_the_final_observation(state, ax):
    seen = []
    plots.frames(BUFFER, state, at(4), image=lambda obs: seen.append(obs[0, 0]) or obs, ax=ax)
    assert seen == [103, 104, 105, 106]
    assert [x.get_array()[0, 0] for x in ax.images] == pytest.approx([0, 1 / 3, 2 / 3, 1])
    with pytest.raises(ValueError, match="Pass image="):
        plots.frames(BUFFER, state, at(4), image=np.ravel, ax=ax)


@pytest.mark.parametrize(
    ("shape", "stack", "newest"),
    [
        ((4, 5, 6), rp.FrameStack(4), lambda x: x[-1]),
        ((5, 6, 3), rp.FrameStack(3, -1), lambda x: x[..., -1]),
        ((9, 5, 6), rp.FrameStack(3), lambda x: x[-3:].transpose(1, 2, 0)),
        ((5, 6, 3), None, lambda x: x),
        ((4, 5, 6), None, lambda x: x[-1]),
    ],
)
def test_the_default_picture_is_the_newest_frame(shape, stack, newest):
    pixels = np.arange(np.prod(shape)).reshape(shape)
    buffer = rp.Buffer(8, frame_stack={"joints": None, "pixels": stack})
    frame = closeups._newest_frame(buffer, {"joints": np.zeros(3), "pixels": pixels})
    np.testing.assert_array_equal(frame, newest(pixels))


def test_window_stops_at_the_time_limit(state, ax):
    drawn = labelled(plots.window(BUFFER, state, at(4), view=rp.NStep(3, 0.5), ax=ax))
    assert [bar.get_height() for bar in drawn["summed"]] == [5, 6]
    assert drawn["truncated"].get_xdata().tolist() == [1.5]
    assert ax.get_title("left") == "target = 8 + 0.25 * V(next_obs), after 2 of 3 steps"


@pytest.mark.filterwarnings("error")
def test_empty_buffers_and_plain_records_render():
    plain = rp.Buffer(8)
    for plot, buffer, state in [
        (plots.ring, BUFFER, empty()),
        (plots.priorities, BUFFER, empty()),
        (plots.returns, BUFFER, empty()),
        (plots.ring, plain, plain.init({"<b>&": np.zeros(3, np.uint8)})),
    ]:
        ax = plot(buffer, state)
        ax.figure.canvas.draw()
        assert ax.get_title("left").startswith("0 ")


def test_a_sharded_buffer(ax):
    buffer = BUFFER.shard(jax.make_mesh((4,), ("envs",)), "envs")
    plots.window(buffer, filled(buffer), at(3, env=1), ax=ax)
    assert ax.get_title("left").startswith("target = 6.5 + 0.25")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: plots.ring(s, BUFFER), "must be an rp.Buffer"),
        (lambda s: plots.ring(rp.Buffer(8), s), "whose init"),
        (lambda s: plots.ring(BUFFER, s, env_ids=[4]), "from 0 to 3"),
        (lambda s: plots.ring(BUFFER, s, env_ids=[]), "must list envs"),
        (lambda s: plots.ages(BUFFER, s, at(3)), "what sample"),
        (lambda s: plots.top_priorities(BUFFER, s, count=0), "count"),
        (lambda s: plots.envs(BUFFER, s, axes=[None]), "there are 4 panels"),
        (lambda s: plots.timeline(BUFFER, s, at(3), leaves=".obs"), "must be a list"),
        (lambda s: plots.timeline(BUFFER, s, at(3), leaves=["obs"]), r"They are \['.obs'"),
        (lambda s: plots.timeline(BUFFER, s, at(3), max_steps=0), "max_steps"),
        (lambda s: plots.timeline(BUFFER, empty(), at(0)), "holds 0 steps"),
        (lambda s: plots.episode(BUFFER, s, at(3, 4)), "must name one step"),
        (lambda s: plots.episode(BUFFER, s, at(1)), "none at 1"),
        (lambda s: plots.window(BUFFER, s, at(3), view=rp.Items()), "no n-step window"),
    ],
)
def test_bad_input(state, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(state)


def test_plain_uniform_buffers_say_what_they_lack():
    buffer = rp.Buffer(8)
    state = buffer.init({"<b>&": np.zeros(3, np.uint8)})
    for plot in (plots.priorities, plots.top_priorities):
        with pytest.raises(ValueError, match="keeps no priorities"):
            plot(buffer, state)
    with pytest.raises(ValueError, match="needs episodes"):
        plots.returns(buffer, state)
    with pytest.raises(ValueError, match="needs episodes"):
        plots.episode(buffer, state, at(0))


def test_a_missing_matplotlib_names_the_extra(state, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ModuleNotFoundError, match="'plots' extra"):
        plots.ring(BUFFER, state)


@pytest.mark.parametrize("plot", [plots.episode, plots.window, plots.timeline])
def test_each_vertical_line_is_in_a_legend_beside_the_data(plot, state):
    options = {"view": rp.NStep(3)} if plot is plots.window else {}
    ax = np.ravel(plot(BUFFER, state, at(4), **options))[0]
    ax.figure.canvas.draw()
    assert ("episode's end" if plot is plots.window else "index") in labelled(ax)
    assert not ax.get_legend().get_window_extent().overlaps(ax.get_window_extent())
