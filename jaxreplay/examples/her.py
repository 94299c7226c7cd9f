"""Soft actor-critic with hindsight relabelling, on a goal env that rewards only the goal."""

from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

import jaxreplay as rp
from jaxreplay.examples import common, networks, sac
from jaxreplay.examples.networks import Learner

NUM_ENVS, ROLLOUT, UPDATES, BATCH_SIZE, WARM_UP = 8, 16, 64, 128, 1_000
GAMMA, RATE = 0.95, 3e-3
TOLERANCE = 0.05  # As in Gymnasium-Robotics' Fetch tasks.


def reward_fn(achieved: Any, goal: Any) -> Any:
    """0 at the goal and -1 elsewhere. It takes NumPy's arrays and JAX's."""
    return (((achieved - goal) ** 2).sum(-1) <= TOLERANCE**2) - 1.0


class Reach(gym.Env):
    """A point in a unit cube, which moves up to 0.1 along each axis, and a goal to stay at.

    With six axes, a random point is at the goal about once in 12 million tries.
    """

    AXES = 6

    def __init__(self) -> None:
        cube = gym.spaces.Box(-0.5, 0.5, (self.AXES,))
        self.action_space = gym.spaces.Box(-1, 1, (self.AXES,))
        self.observation_space = gym.spaces.Dict(
            {"achieved_goal": cube, "desired_goal": cube, "observation": cube}
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.point, self.goal = self.np_random.uniform(-0.5, 0.5, (2, self.AXES)).astype(np.float32)
        return self.observe(), {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict]:
        self.point = np.clip(self.point + 0.1 * action, -0.5, 0.5)
        return self.observe(), self.compute_reward(self.point, self.goal, {}), False, False, {}

    def compute_reward(self, achieved: np.ndarray, goal: np.ndarray, info: Any) -> Any:
        return reward_fn(achieved, goal)

    def observe(self) -> dict[str, np.ndarray]:
        return {"achieved_goal": self.point, "desired_goal": self.goal, "observation": self.point}


gym.register(
    "jaxreplay/Reach-v0", lambda **_: Reach(), max_episode_steps=50, disable_env_checker=True
)


class FlatGoals(NamedTuple):
    """Reads the vector that `common.make_envs` makes of a goal dict, whose goals have `size`."""

    size: int

    def achieved(self, obs: jax.Array) -> jax.Array:
        return obs[: self.size]

    def with_goal(self, obs: jax.Array, goal: jax.Array) -> jax.Array:
        return obs.at[self.size : 2 * self.size].set(goal)

    def features(self, obs: jax.Array) -> jax.Array:
        """What the networks see: the way to the goal, magnified, and the env's observation."""
        achieved, desired, rest = jnp.split(obs, [self.size, 2 * self.size], axis=-1)
        return jnp.concatenate([10 * (desired - achieved), rest], axis=-1)


def explore(goals: FlatGoals, net: sac.Agent, obs: jax.Array, key: jax.Array) -> tuple[Any, None]:
    return net.act(goals.features(obs), key)[0], None


def exploit(goals: FlatGoals, net: sac.Agent, obs: jax.Array, key: jax.Array) -> tuple[Any, None]:
    return networks.exploit(net, goals.features(obs), key)


def make_goal_envs(env_id: str) -> tuple[Any, FlatGoals]:
    """Makes the envs, and exits unless `reward_fn` is their own reward."""
    envs = common.make_envs(env_id, NUM_ENVS, gym.spaces.Box)
    space = envs.unwrapped.single_observation_space
    if list(getattr(space, "spaces", ())) == ["achieved_goal", "desired_goal", "observation"]:
        size = gym.spaces.flatdim(space["desired_goal"])
        goals = np.linspace(0, 2 * TOLERANCE, 200)[:, None] * np.ones(size) / np.sqrt(size)
        rewards = envs.unwrapped.call("compute_reward", 0 * goals, goals, {})[0]
        if np.array_equal(rewards, reward_fn(0 * goals, goals)):
            return envs, FlatGoals(size)
    envs.close()
    raise SystemExit(
        f"--env {env_id}: this example needs a goal env like Fetch's, which gives 0 within "
        f"{TOLERANCE} of the goal and -1 elsewhere. For another, copy it and change reward_fn."
    )


def main(argv: common.Argv = None) -> common.TrainingResult:
    options = common.parser(__doc__, "jaxreplay/Reach-v0", 20_000)
    add = options.add_argument
    add("--strategy", choices=["future", "final", "episode"], default="future", help="of new goals")
    add("--ratio", type=float, default=0.8, help="the share of rows to relabel (default: 0.8)")
    args = options.parse_args(argv)
    if not 0 <= args.ratio <= 1:
        options.error(f"--ratio must be from 0 to 1, but is {args.ratio}")
    envs, goals = make_goal_envs(args.env)
    inputs = envs.single_observation_space.shape[0] - goals.size
    key, init_key = jax.random.split(jax.random.key(args.seed))
    learner = Learner.create(partial(sac.Agent, inputs, envs.single_action_space), init_key, RATE)
    buffer = rp.Buffer(200_000, num_envs=NUM_ENVS, view=rp.NStep(1, GAMMA))

    @jax.jit
    def learn(state: rp.State, learner: Learner, key: jax.Array) -> Learner:
        def update(learner: Learner, keys: jax.Array) -> tuple[Learner, None]:
            batch = rp.hindsight(
                buffer,
                state,
                keys[0],
                buffer.sample(state, keys[1], BATCH_SIZE),
                reward_fn=reward_fn,
                strategy=args.strategy,
                ratio=args.ratio,
                achieved_fn=goals.achieved,
                with_goal_fn=goals.with_goal,
            )
            obs, next_obs = map(goals.features, (batch.data.obs, batch.data.next_obs))
            batch = batch.replace(data=batch.data.replace(obs=obs, next_obs=next_obs))
            grads = jax.grad(sac.loss)(learner.net, learner.target, batch, keys[2])
            return learner.apply(grads), None

        return jax.lax.scan(update, learner, jax.random.split(key, (UPDATES, 3)))[0]

    progress = common.Progress(args, jax.jit(partial(exploit, goals)), every=2_000)
    policy = jax.jit(partial(explore, goals))
    with rp.Collector(envs, policy, seed=common.env_seed(args)) as collector:
        state = buffer.init(collector.example(learner.net))
        while not progress.done(collector.num_steps, learner.net):
            state = collector.fill(buffer, state, learner.net, ROLLOUT)
            if buffer.can_sample(state, WARM_UP):
                key, learn_key = jax.random.split(key)
                learner = learn(state, learner, learn_key)
    return progress.finish()


if __name__ == "__main__":
    main()
