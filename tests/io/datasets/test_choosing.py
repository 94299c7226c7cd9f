"""`episodes=` gives just those episodes, of any format."""

import itertools

import jax
import numpy as np
import pytest

import jaxreplay as rp
from jaxreplay.io import streams
from tests.io.datasets import writers
from tests.io.datasets.reading import read
from tests.io.scene import assert_same

EPISODES = writers.random_episodes(0)
BY_GROUP = (writers.robomimic, writers.isaac_lab, writers.maniskill)
"""`writers.as_groups` numbers their episodes 0, 5, 10 and so on."""


@pytest.mark.parametrize("writer", writers.WRITERS)
def test_chosen_episodes_are_those_of_the_whole_dataset(tmp_path, shrink, writer):
    shrink(chunk_steps=2)
    data, chosen = writer(EPISODES), [1, 2, 6]
    ends = data.steps.terminated | data.steps.truncated
    numbers = np.cumsum(ends) - ends
    if writer in BY_GROUP:
        chosen = [5 * x for x in chosen]
        numbers = 5 * np.repeat(range(len(EPISODES)), [len(x.action) for x in EPISODES])
    steps = read(data.save(data.tables, tmp_path), episodes=frozenset(chosen), **data.arguments)
    assert_same(steps, jax.tree.map(lambda x: x[np.isin(numbers, chosen)], data.steps))


def test_several_datasets_count_their_episodes_in_order(tmp_path):
    data = writers.robomimic(EPISODES)
    path = data.save(data.tables, tmp_path)
    steps = read([path, path], episodes=frozenset([1, len(EPISODES)]))
    assert_same(steps.action, np.concatenate([EPISODES[1].action, EPISODES[0].action]))


def test_minaris_ids_outlast_its_filters():
    data = writers.minari_dataset(EPISODES)
    later = data.save(data.tables, None).filter_episodes(lambda x: x.id > 2)
    assert_same(read(later, episodes=frozenset([3])), EPISODES[3].steps())


def test_reading_stops_after_the_last_chosen_episode():
    endless = (x.steps() for x in itertools.cycle(EPISODES))
    episodes = rp.export_episodes(*rp.load_dataset(endless, episodes=np.array([4, 0])))
    assert_same(streams.concatenated(list(episodes)), writers.all_steps(EPISODES[:5:4]))


@pytest.mark.parametrize(
    ("episodes", "kind", "message"),
    [
        ([0, 9], ValueError, r"names \[9\], .* It has 9 episodes, numbered from 0 to 8"),
        ([], ValueError, "at least one episode"),
        ([1, 1], ValueError, "none twice"),
        ([-1], ValueError, "must be at least 0"),
        ([True, False], TypeError, "must be an int"),
        (3, TypeError, "must be a list of numbers"),
    ],
)
def test_bad_choices(episodes, kind, message):
    with pytest.raises(kind, match=message):
        rp.load_dataset([x.steps() for x in EPISODES], episodes=episodes)
