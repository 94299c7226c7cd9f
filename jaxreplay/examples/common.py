"""What every example shares: its command line, its envs, its progress bar and its evaluation."""

import argparse
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
from tqdm import tqdm

import jaxreplay as rp
from jaxreplay.validation.settings import require

Argv = Sequence[str] | None
Score = Callable[..., Any]
"""`score(net, episodes=, seed=)` is the mean return of that many new episodes."""

SOLVED = {"CartPole-v1": 500.0, "gymnax:CartPole-v1": 500.0, "brax:inverted_pendulum": 1000.0}
# Env i is seeded with seed + i, so runs and their three sets of envs are kept far apart.
SEED_SPACING, VALIDATION, TEST = 3000, 1000, 2000


def at_least(least: int) -> Callable[[str], int]:
    """An argparse type for whole numbers with a lower bound."""

    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, but is {text}")
        return int(text)

    return integer


def parser(
    doc: str | None, env: str | None, steps: int | None, *, evaluates: bool = True
) -> argparse.ArgumentParser:
    """Returns a parser of the options that the examples share, with this one's defaults."""
    options = argparse.ArgumentParser(description=doc)
    add = options.add_argument
    if env:
        add("--env", default=env, help=f"the env's id (default: {env})")
    add("--steps", type=at_least(1), default=steps, help="the most env steps to take")
    add("--seed", type=at_least(0), default=0, help="seeds the network and the envs")
    if evaluates:
        add("--episodes", type=at_least(1), default=20, help="per evaluation (default: 20)")
        stop = "stop once validation scores this (default: a perfect score, if one is known)"
        add("--stop-at", type=float, metavar="SCORE", help=stop)
    return options


def add_ray_workers(options: argparse.ArgumentParser) -> None:
    """Adds the option that moves the envs to other processes."""
    meaning = "step the envs in N Ray workers (needs the 'ray' extra)"
    options.add_argument("--ray-workers", type=at_least(1), metavar="N", help=meaning)


def make_collector(
    env_id: str, num_envs: int, policy: Any, seed: int, device: Any = None
) -> rp.Collector:
    """Builds envs and their collector, here or in a Ray worker."""
    return rp.Collector(make_envs(env_id, num_envs), policy, seed=seed, device=device)


def env_seed(args: argparse.Namespace) -> int:
    """Returns the first seed of the training envs."""
    return int(args.seed) * SEED_SPACING


def is_atari(env_id: str) -> bool:
    """Returns whether `env_id` names an Atari game. Importing ale-py registers those games."""
    if env_id not in gym.registry and ":" not in env_id:
        require("ale_py", "examples")
    return "ale_py" in str(getattr(gym.registry.get(env_id), "entry_point", ""))


def make_envs(env_id: str, num_envs: int, actions: Any = None, **atari: Any) -> Any:
    """Builds a vector env of flat observations or Atari frames, with a space of kind `actions`."""
    try:
        if is_atari(env_id) and actions is not gym.spaces.Box:
            game = gym.spec(env_id).kwargs
            atari.setdefault("repeat_action_probability", game["repeat_action_probability"])
            return require("ale_py", "examples").AtariVectorEnv(game["game"], num_envs, **atari)
        # Evaluation needs episodes that end.
        endless = env_id in gym.registry and not gym.spec(env_id).max_episode_steps
        limit: dict[str, Any] = {"max_episode_steps": 1000} if endless else {}
        envs = gym.make_vec(env_id, num_envs, **limit)
    except gym.error.Error as error:
        raise SystemExit(f"--env {env_id}: {error}") from error
    space = envs.single_action_space
    kinds = (actions,) if actions else (gym.spaces.Discrete, gym.spaces.Box)
    if not isinstance(space, kinds):
        envs.close()
        names = " or ".join(kind.__name__ for kind in kinds)
        raise SystemExit(f"--env {env_id} has actions {space}, but this example needs {names}.")
    if len(envs.single_observation_space.shape or ()) != 1:
        return gym.wrappers.vector.FlattenObservation(envs)
    return envs


def mean_return(env_id: str, policy: Any, net: Any, *, episodes: int, seed: int) -> float:
    """Plays `episodes` episodes on envs of their own."""
    envs = make_envs(env_id, min(episodes, 20), reward_clipping=False)
    try:
        return float(rp.evaluate(envs, policy, net, episodes, seed=seed).returns.mean())
    finally:
        envs.close()


class TrainingResult(NamedTuple):
    """What an example's `main` returns."""

    score: float
    curve: list[tuple[int, float]]  # Steps so far, and the validation score there.
    baseline: float | None = None  # The score without learning, where the example reports it.


class Progress:
    """Shows a bar, validates now and then, keeps the best network, and says when to stop."""

    def __init__(
        self, args: argparse.Namespace, policy: Any, *, every: int, score: Score | None = None
    ) -> None:
        """Validates `policy` on `args.env` each `every` steps, or else calls `score`."""
        self.args, self.every = args, every
        self.score = score or partial(mean_return, args.env, policy)
        solved = SOLVED.get(getattr(args, "env", ""), math.inf)
        self.stop_at = solved if args.stop_at is None else args.stop_at
        self.curve: list[tuple[int, float]] = []
        self.best: Any = None
        self.bar = tqdm(total=args.steps, unit="step", unit_scale=True, mininterval=0.5)

    def done(self, steps: int, net: Any) -> bool:
        """Takes the steps so far and the current network, and says whether training is over."""
        self.bar.update(min(steps, self.args.steps) - self.bar.n)
        last, due = steps >= self.args.steps, steps >= self.every
        if self.curve:
            previous = self.curve[-1][0]
            due = steps // self.every > previous // self.every or (last and steps > previous)
        if due or (last and not self.curve):
            seed = env_seed(self.args) + VALIDATION
            score = float(self.score(net, episodes=self.args.episodes, seed=seed))
            if all(score >= earlier for _, earlier in self.curve):
                self.best = net
            self.curve.append((steps, score))
            self.bar.set_postfix(validation=f"{score:.4g}")
        return last or (bool(self.curve) and self.curve[-1][1] >= self.stop_at)

    def test(self, net: Any, score: Score | None = None) -> float:
        """Scores `net` on episodes that neither training nor validation has seen."""
        seed = env_seed(self.args) + TEST
        return float((score or self.score)(net, episodes=self.args.episodes, seed=seed))

    def finish(self, baseline: float | None = None) -> TrainingResult:
        """Tests the best network, and prints the result as the last line."""
        self.bar.close()
        score = self.test(self.best)
        if baseline is not None:
            print(f"Mean return of a random policy: {baseline:.2f}")
        print(f"Mean return of {self.args.episodes} evaluation episodes: {score:.2f}")
        return TrainingResult(score, self.curve, baseline)
