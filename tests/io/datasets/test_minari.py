"""Minari's datasets read as Minari reads them, and ours open in Minari."""

import gymnasium as gym
import jax
import jax.numpy as jnp
import minari
import numpy as np
import pytest

import jaxreplay as rp
from tests import helpers
from tests.io.datasets import writers
from tests.io.datasets.reading import advice, read
from tests.io.scene import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:.* is set to None")


def recorded(name, limit):
    env = minari.DataCollector(gym.make(name, max_episode_steps=limit))
    env.action_space.seed(0)
    for seed in range(4):
        env.reset(seed=seed)
        while not any(env.step(env.action_space.sample())[2:4]):
            pass
    return env.create_dataset("test/recorded-v0")


def as_transition(episode):
    seen = episode.observations
    steps = rp.Transition(
        jax.tree.map(lambda x: x[:-1], seen),
        episode.actions,
        episode.rewards,
        episode.terminations,
        episode.truncations,
        jax.tree.map(lambda x: x[1:], seen),
    )
    return jax.tree.map(lambda x: x.astype(jax.dtypes.canonicalize_dtype(x.dtype)), steps)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "limit"), [("CartPole-v1", 18), ("Pendulum-v1", 3), ("Blackjack-v1", 9)]
)
def test_minaris_own_recording_comes_in_and_goes_out(root, name, limit):
    dataset = recorded(name, limit)
    expected = [as_transition(episode) for episode in dataset]
    folder = root / "test/recorded-v0"
    for source in (dataset, dataset.id, folder, folder / "data/main_data.hdf5", iter(dataset)):
        buffer, state = rp.load_dataset(source)
        assert buffer.capacity == dataset.total_steps
        assert_same(list(rp.export_episodes(buffer, state)), expected)

    rp.export_minari("test/ours-v0", buffer, state, env=name, author="someone")
    ours = minari.load_dataset("test/ours-v0")
    assert_same([as_transition(episode) for episode in ours], expected)
    assert (ours.total_steps, ours.recover_environment().spec.id) == (dataset.total_steps, name)


@pytest.mark.thorough
def test_images_and_our_other_fields_go_through_without_loss(root):
    rng = np.random.default_rng(0)
    images = rng.integers(0, 256, (4, 1, 32, 32, 3), np.uint8)
    seen = {"image": images, "parts": (images[..., 0, 0, 0] > 99, np.float32(images[..., 0, 0, :]))}
    steps = helpers.episode(range(4)).replace(
        obs=jax.tree.map(lambda x: x[:-1], seen),
        next_obs=jax.tree.map(lambda x: x[1:], seen),
        extras={"a/b": (rng.random((3, 1, 2)).astype(jnp.bfloat16), helpers.column([1, 2, 3]))},
        env_discount=helpers.column([1, 0.5, 1], np.float32),
        active=helpers.column([1, 0, 1], bool),
    )
    buffer = rp.Buffer(3)
    state = helpers.filled(buffer, steps)
    (episode,) = rp.export_minari("ours-v0", buffer, state)
    assert_same(episode.observations["image"], images[:, 0])
    assert episode.infos["env_discount"].tolist() == [0, 1, 0.5, 1]
    expected = steps.replace(truncated=helpers.column([0, 0, 1], bool))
    (found,) = rp.export_episodes(*rp.load_dataset("ours-v0"))
    assert_same(found, jax.tree.map(lambda x: x[:, 0], expected))

    with pytest.raises(FileExistsError, match="exists already"):
        rp.export_minari("ours-v0", buffer, state)
    with pytest.raises(ValueError, match="Malformed dataset ID"):
        rp.export_minari("../outside-v0", buffer, state)
    with pytest.raises(gym.error.NameNotFound):
        rp.export_minari("failed-v0", buffer, state, env="NoSuchEnv-v0")
    assert [x.name for x in root.iterdir()] == ["ours-v0"]


def test_a_dataset_that_is_absent_or_truncated(root):
    with pytest.raises(FileNotFoundError, match="minari download test/recorded-v0"):
        rp.load_dataset("test/recorded-v0")
    recorded("Pendulum-v1", 3)
    file = root / "test/recorded-v0/data/main_data.hdf5"
    file.write_bytes(file.read_bytes()[:3000])
    with pytest.raises(ValueError, match="Minari cannot read an episode"):
        rp.load_dataset("test/recorded-v0")


def one_episode(**changes):
    flags = {"terminations": np.arange(3) == 2, "truncations": np.zeros(3, bool)}
    seen = np.zeros((4, 2), np.float32)
    return [{"observations": seen, "actions": seen[1:], "rewards": np.ones(3)} | flags | changes]


def test_text_in_an_observation_must_be_ignored():
    space = gym.spaces.Dict(mission=gym.spaces.Text(9), n=gym.spaces.Discrete(9))
    tables = one_episode(observations={"mission": ["go"] * 4, "n": np.arange(4)})
    dataset = writers.as_minari(tables, None, observation_space=space)
    with pytest.raises(ValueError, match="holds only rows of numbers") as error:
        rp.load_dataset(dataset)
    assert advice(error.value) == [{"ignore": ["observations/mission"]}]
    (episode,) = rp.export_episodes(*rp.load_dataset(dataset, ignore=["observations/mission"]))
    assert_same(episode.next_obs, {"n": np.int32([1, 2, 3])})


def test_infos_go_with_either_observation():
    dataset = writers.as_minari(one_episode(infos={"success": np.arange(4) == 3}), None)
    name = "infos/success"
    for extras, expected in [([name], 0), ({name: "obs"}, 0), ({name: "next_obs"}, 1)]:
        (episode,) = rp.export_episodes(*rp.load_dataset(dataset, extras=extras))
        assert episode.extras[name].tolist() == [0, 0, expected]


def test_exported_extras_outlast_combining():
    extras = {"z": (helpers.column([1, 2, 3], jnp.bfloat16),)}
    steps = helpers.episode(range(4), end="terminated")
    buffer = rp.Buffer(3)
    state = helpers.filled(buffer, steps.replace(extras=extras))
    parts = [rp.export_minari(f"part{i}-v0", buffer, state) for i in range(2)]
    both = minari.combine_datasets(parts, "both-v0")
    twice = np.array([1, 2, 3] * 2)
    assert_same(read(both).extras, {"z": (twice.astype(jnp.bfloat16),)})

    with pytest.raises(ValueError, match=r"infos \['extras.z.0'\] cannot be restored") as error:
        read(both, columns={"done": None})
    assert read(both, columns={"done": None}, **advice(error.value)[0]).extras is None

    plain = rp.export_minari("plain-v0", buffer, helpers.filled(buffer, steps))
    mixed = minari.combine_datasets([parts[0], plain], "mixed-v0")
    with pytest.raises(ValueError, match="missing or differ") as error:
        read(mixed)
    assert len(read(mixed, **advice(error.value)[0]).obs) == 6

    minari.delete_dataset("part0-v0")
    with pytest.raises(ValueError, match="cannot be restored") as error:
        read(both)
    found = read(both, **advice(error.value)[1])
    assert_same(found.extras, {"infos/extras.z.0": np.float32(twice)})
