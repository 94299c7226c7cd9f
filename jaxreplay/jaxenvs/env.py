"""`JaxEnv`: one env as two pure functions."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

from jax import Array

from jaxreplay.jaxenvs import adapters, multiagent, physics
from jaxreplay.records import PyTree
from jaxreplay.validation.describing import describe


@dataclasses.dataclass(frozen=True, eq=False)
class JaxEnv:
    """One env, with no batch axis, that does not reset itself. A `Rollout` steps many of them.

    Args:
        reset: `reset(key) -> (state, obs)`. Both are pytrees of arrays.
        step: `step(state, action, key) -> (state, obs, reward, terminated, truncated)`. At an
            episode's end, `obs` is the final observation. A sixth result may be a dict with any of
            `env_discount`, `active` and `extras` (a dict), which go into the `Trajectory`.
        action_space: Any space that `random_policy` takes. If it is given, the policy's actions
            are checked against its shapes. Every adapter sets it.
        reset_from: `reset_from(state, key) -> (state, obs)` begins each episode after an env's
            first, from the state in which the last one ended. So a curriculum can last.
        with_state: The policy and the critic also see the env's state, as `obs["state"]`, for a
            search. It is not stored. `obs` must be a dict.

    Example:
        >>> def reset(key):
        ...     return 0, 0
        >>> def step(count, action, key):
        ...     return count + 1, count + 1, action * 1.0, False, count + 1 == 3
        >>> rp.JaxEnv(reset, step).step(2, 1, jax.random.key(0))
        (3, 3, 1.0, False, True)
    """

    reset: Callable[[Array], tuple[PyTree, PyTree]]
    step: Callable[[PyTree, PyTree, Array], tuple[Any, ...]]
    action_space: Any = None
    reset_from: Callable[[PyTree, Array], tuple[PyTree, PyTree]] | None = None
    with_state: bool = False

    def __post_init__(self) -> None:
        for name in ("reset", "step", *["reset_from"] * (self.reset_from is not None)):
            if not callable(function := getattr(self, name)):
                raise TypeError(
                    f"JaxEnv: {name} is {describe(function)}, but must be a function. For a "
                    "library's env, use its adapter, such as JaxEnv.from_gymnax(env, params)."
                )

    @classmethod
    def from_gymnax(cls, env: Any, params: Any = None) -> Self:
        """Adapts an env of gymnax 1.1 or newer, bare or in gymnax's own wrappers."""
        return cls(*adapters.gymnax(env, params))

    @classmethod
    def from_brax(
        cls, env: Any, *, episode_length: int | None = None, trust_wrappers: bool = False
    ) -> Self:
        """Adapts a Brax env, and takes off the wrappers that batch it and reset it.

        Episodes are truncated at `episode_length`: by default the wrapped env's, or else 1,000.
        With a `randomization_fn`, env `i` keeps model `i`. A wrapper with a `step` of your own is
        refused, unless `trust_wrappers` says that it never resets the env. The same holds for
        Playground, Jumanji and XLand-MiniGrid.
        """
        return cls(*physics.brax(env, episode_length, trust_wrappers))

    @classmethod
    def from_playground(
        cls, env: Any, *, episode_length: int | None = None, trust_wrappers: bool = False
    ) -> Self:
        """Adapts a MuJoCo Playground env, like `from_brax`. The default length is its config's."""
        return cls(*physics.playground(env, episode_length, trust_wrappers))

    @classmethod
    def from_jumanji(cls, env: Any, *, trust_wrappers: bool = False) -> Self:
        """Adapts a Jumanji env. Its `time_limit` truncates, and each agent has its own discount."""
        return cls(*adapters.jumanji(env, trust_wrappers))

    @classmethod
    def from_craftax(cls, env: Any, params: Any = None) -> Self:
        """Adapts a Craftax env, made with either `auto_reset`. `max_timesteps` truncates."""
        return cls(*adapters.craftax(env, params))

    @classmethod
    def from_navix(cls, env: Any) -> Self:
        """Adapts a Navix env."""
        return cls(*adapters.navix(env))

    @classmethod
    def from_xminigrid(cls, env: Any, params: Any, *, trust_wrappers: bool = False) -> Self:
        """Adapts an XLand-MiniGrid env, and takes off the wrappers that reset it."""
        return cls(*adapters.xminigrid(env, params, trust_wrappers))

    @classmethod
    def from_pgx(cls, env: Any, *, with_state: bool = False) -> Self:
        """Adapts a Pgx game, in which the policy makes every player's moves.

        The observation is a dict of `"observation"`, `"action_mask"` and `"player"`, the one to
        move. The reward has an entry for each player. `with_state` adds the game's `"state"` for
        the policy and the critic, and does not store it.
        """
        return dataclasses.replace(cls(*adapters.pgx(env)), with_state=with_state)

    @classmethod
    def from_jaxmarl(cls, env: Any) -> Self:
        """Adapts a JaxMARL env, with `env.agents` along one axis, as `Collector` does PettingZoo's.

        `max_steps` truncates. As in PettingZoo, `action_space` is a method that takes an agent.
        """
        return cls(*multiagent.jaxmarl(env))
