"""The score that each example must reach."""

from typing import Any, NamedTuple


class Goal(NamedTuple):
    """`needed` of `seeds` runs must score `target`, on top of their baseline if they give one."""

    command: str
    task: str
    target: float
    seeds: int = 3
    needed: int = 2
    control: bool = False  # Its runs must stay below the target instead.

    def bar(self, run: dict[str, Any]) -> float:
        return self.target + (run["baseline"] or 0)

    def reached(self, runs: list[dict[str, Any]]) -> int:
        return sum((run["score"] >= self.bar(run)) != self.control for run in runs)


OWN_GOALS = {
    "dqn": Goal("dqn", "CartPole-v1", 475, seeds=5, needed=4),
    "dqn-prioritized": Goal("dqn --prioritized", "CartPole-v1", 475),
    "dqn-host-buffer": Goal("dqn --host-buffer", "CartPole-v1", 475),
    "offline": Goal("offline", "CartPole-v1", 475),
    "imitation": Goal("imitation", "Pendulum-v1, speed unseen", -250),
    "acer": Goal("acer", "CartPole-v1", 475),
    "impala": Goal("impala", "CartPole-v1", 475),
    "ppo": Goal("ppo", "CartPole-v1", 475),
    "ppo-pendulum": Goal("ppo --env Pendulum-v1 --steps 80000", "Pendulum-v1", -250),
    "sac": Goal("sac", "Pendulum-v1", -200),
    "her": Goal("her", "Reach", -10),
    "her-control": Goal("her --ratio 0", "Reach", -10, needed=3, control=True),
    "mappo": Goal("mappo", "simple_spread", 3),
    "pixels": Goal("pixels", "Breakout, held-out accuracy", 0.15),
    "anakin-mesh": Goal("anakin --mode mesh", "Catch", 0.9),
    "anakin-pmap": Goal("anakin --mode pmap", "Catch", 0.9),
    "anakin-seeds": Goal("anakin --mode seeds", "Catch", 0.9),
}
# These need env libraries that have an environment of their own.
ADAPTER_GOALS = {
    "anakin_gymnax": Goal("anakin --env gymnax:CartPole-v1", "gymnax CartPole", 475),
    "sac_brax": Goal("sac_brax", "Brax inverted pendulum", 950),
}
GOALS = OWN_GOALS | ADAPTER_GOALS
