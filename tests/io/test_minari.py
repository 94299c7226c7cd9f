"""Minari's datasets read as Minari reads them, and ours open in Minari."""

import gymnasium as gym
import jax
import jax.numpy as jnp
import minari
import numpy as np
import pytest

import jaxreplay as rp
from tests import helpers
from tests.io.scene import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:.* is set to None")


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "jeux de données"))
    return tmp_path / "jeux de données"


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
