"""The workloads, and a repeating stream of real-looking steps for each."""

import functools
from dataclasses import dataclass, replace

import numpy as np

import jaxreplay as rp

GAMMA, ALPHA, BETA = 0.99, 0.6, 0.4


@dataclass(frozen=True)
class Workload:
    name: str
    envs: int
    capacity: int
    obs: tuple[int, ...]
    batch: int
    period: int
    """Steps before the stream repeats. Each env ends one episode in that time."""
    pixels: bool = False
    depth: int | None = None
    """Frames stacked on the first axis."""
    game: str | None = None
    """An Atari game whose frames take the place of noise."""

    @property
    def steps_per_env(self) -> int:
        return self.capacity // self.envs

    def sized(self, small: bool) -> "Workload":
        """With `small`, returns the same records at a size that only shows that a suite runs."""
        return replace(self, envs=2, capacity=2**9, batch=4, period=25) if small else self


@dataclass(frozen=True)
class Task:
    """What is sampled: `n`-step transitions, sequences of `length`, or plain records."""

    name: str
    n: int = 1
    prioritized: bool = False
    length: int | None = None
    plain: bool = False

    def batch(self, workload: Workload) -> int:
        return 16 if self.length else workload.batch


VECTOR = Workload("vector", 64, 2**20, (17,), 256, period=200)
ATARI = Workload("Atari", 8, 2**15, (4, 84, 84), 32, period=200, pixels=True, depth=4)
WIDE = Workload("4,096 envs", 4096, 2**20, (17,), 32_768, period=50)
PUBLISHED = Workload("(32, 32, 3), 1 env", 1, 500_000, (32, 32, 3), 256, period=100, pixels=True)
PUBLISHED_WIDE = Workload(
    "(32, 32, 3), 128 envs", 128, 500_096, (32, 32, 3), 256, period=100, pixels=True
)
LARGE_BATCH = replace(ATARI, name="Atari, batch of 1,024", batch=1024, period=20)
# Their envs give the papers' updates for each step: TD3 has one, and DQN one for every four.
TD3 = replace(VECTOR, name="TD3", envs=2)
DQN = replace(ATARI, name="DQN", envs=4)
FAST_TD3 = replace(WIDE, name="FastTD3", envs=1024, period=20)

ONE_STEP = Task("1-step")
THREE_STEP = Task("3-step", n=3)
PRIORITIZED = Task("prioritized 3-step", n=3, prioritized=True)
PRIORITIZED_ONE_STEP = Task("prioritized 1-step", prioritized=True)
SEQUENCES = Task("sequences", length=64)
PLAIN = Task("plain records", plain=True)


def _screens(game: str, steps: int, num_envs: int) -> np.ndarray:
    from jaxreplay.examples.common import make_envs  # It needs the `examples` extra.

    envs, rng = make_envs(f"ALE/{game}-v5", num_envs), np.random.default_rng(0)
    envs.reset(seed=0)
    actions = rng.integers(envs.single_action_space.n, size=(steps, num_envs))
    return np.stack([envs.step(action)[0][:, -1].copy() for action in actions])


@functools.lru_cache(maxsize=1)
def stream(workload: Workload) -> rp.Transition:
    """`[period, envs, ...]` NumPy steps, whose first continues from the last."""
    rng, shape = np.random.default_rng(0), (workload.period, workload.envs)
    depth = workload.depth or 1
    frame = workload.obs[1:] if workload.depth else workload.obs
    size = (workload.period + depth, workload.envs, *frame)
    if workload.pixels:
        game = workload.game
        frames = _screens(game, *size[:2]) if game else rng.integers(0, 256, size, np.uint8)
        action = rng.integers(0, 6, shape, np.int32)
    else:
        frames = rng.standard_normal(size, np.float32)
        action = rng.standard_normal((*shape, 6), np.float32)
    obs = np.stack([frames[k : k + workload.period + 1] for k in range(depth)], axis=2)
    obs = obs.reshape(workload.period + 1, workload.envs, *workload.obs)
    last = np.broadcast_to((np.arange(workload.period) == workload.period - 1)[:, None], shape)
    dies = np.arange(workload.envs) % 2 == 0
    reward = rng.standard_normal(shape, np.float32)
    fields = obs[:-1], action, reward, last & dies, last & ~dies, obs[1:]
    # Each env is at another point of its episode.
    time = np.arange(workload.period)[:, None] + rng.integers(0, workload.period, shape[1])
    return rp.Transition(*(x[time % workload.period, np.arange(workload.envs)] for x in fields))
