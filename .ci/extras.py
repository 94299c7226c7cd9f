"""Does the job of one extra, given by name. With no name, lists the extras in the README."""

import contextlib
import io
import os
import re
import runpy
import shutil
import sys
from pathlib import Path

import gymnasium
import jax
import numpy as np

import jaxreplay as rp

ROOT = Path(__file__).parents[1]


def first_action(params, obs, key):
    return np.zeros(len(obs), np.int32), None


def filled(envs, policy=first_action, **options):
    with rp.Collector(envs, policy, **options) as collector:
        steps = collector.collect(None, 40)
        buffer = rp.Buffer(256, collector.num_envs, view=rp.NStep(3), sampler=rp.Prioritized())
        state = buffer.extend(buffer.init(collector.example(None)), steps)
    assert buffer.sample(state, jax.random.key(0), 8).valid.all()
    return buffer, state


def cartpole(**options):
    return filled(gymnasium.make_vec("CartPole-v1", 2), seed=0, **options)


def none():
    from jaxreplay import plots

    try:
        plots.ring(*cartpole())
    except ModuleNotFoundError as error:
        assert "'plots' extra" in str(error), error
    else:
        raise AssertionError("a plot was drawn without its extra")


def examples():
    import ale_py

    filled(ale_py.AtariVectorEnv("breakout", 2), seed=0)


def checkpoint():
    buffer, state = cartpole()
    rp.save("replay", buffer, state)
    assert buffer.size(rp.load("replay")[1]) == buffer.size(state)


def datasets():
    import h5py

    os.environ["MINARI_DATASETS_PATH"] = os.path.abspath("minari")
    buffer, state = cartpole()
    rp.export_minari("cartpole/mine-v0", buffer, state, env="CartPole-v1")
    other, loaded = rp.load_dataset("cartpole/mine-v0")
    assert other.size(loaded) == buffer.size(state)

    steps = np.arange(4.0)
    with h5py.File("steps.h5", "w") as file:
        file.update(observations=steps, next_observations=steps + 1, actions=steps, rewards=steps)
        file.update(terminals=steps == 3, timeouts=steps < 0)
    buffer, state = rp.load_dataset("steps.h5")
    assert buffer.size(state) == 4


def lerobot():
    shutil.unpack_archive(ROOT / "tests/io/datasets/lerobot/0.7.1.zip", "robot")
    buffer, state = rp.load_dataset("robot/walks", image_size=(32, 32))
    assert buffer.size(state) == 17


def multiagent():
    from mpe2 import simple_spread_v4

    def policy(params, obs, key):
        return np.zeros(obs["observation"].shape[:2], np.int32), None

    filled(simple_spread_v4.parallel_env(), policy, seed=0)


def dm_env():
    import dm_env

    class Still(dm_env.Environment):
        def reset(self):
            return dm_env.restart(np.float32(0))

        def step(self, action):
            return dm_env.transition(1.0, np.float32(0))

        def observation_spec(self):
            return dm_env.specs.Array((), np.float32)

        def action_spec(self):
            return dm_env.specs.DiscreteArray(2)

    filled(Still())


def envpool():
    import envpool

    filled(envpool.make("CartPole-v1", env_type="gymnasium", num_envs=2, seed=0))


def ray():
    is_isolated = runpy.run_path(str(ROOT / "benchmarks/loopback.py"))["is_isolated"]
    assert is_isolated(), "run this under benchmarks/loopback.py"

    def make_collector(seed):
        return rp.Collector(gymnasium.make_vec("CartPole-v1", 2), first_action, seed=seed)

    with rp.RayCollector(make_collector, 0) as collector:
        assert collector.collect(None, 4).obs.shape == (4, 2, 4)


def plots():
    from jaxreplay import plots

    plots.ring(*cartpole())
    sys.modules["matplotlib.pyplot"].savefig("ring.png")
    assert Path("ring.png").stat().st_size > 1000


def progress():
    with contextlib.redirect_stderr(io.StringIO()) as shown:
        cartpole(progress=True)
    assert "step" in shown.getvalue()


if __name__ == "__main__":
    if sys.argv[1:]:
        globals()[sys.argv[1].replace("-", "_")]()
    else:
        table = (ROOT / "README.md").read_text().split("| Extra")[1]
        cells = re.findall(r"^\| (`.*?) \|", table.split("\n\n")[0], re.MULTILINE)
        print(*re.findall(r"`(.*?)`", " ".join(cells)))
