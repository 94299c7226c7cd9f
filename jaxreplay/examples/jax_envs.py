"""For the examples on pure-JAX envs: an env from its id, and a policy's mean return in it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jaxreplay as rp
from jaxreplay.jaxenvs.libraries import ResetAndMerge
from jaxreplay.validation.settings import require

LONGEST = 10_000  # An evaluation counts no more of an episode's steps.

# Each library's module, and the line that adapts its env of a given name.
LIBRARIES: dict[str, tuple[str, Callable[[Any, str], rp.JaxEnv]]] = {
    "gymnax": ("gymnax", lambda x, name: rp.JaxEnv.from_gymnax(*x.make(name))),
    "brax": ("brax.envs", lambda x, name: rp.JaxEnv.from_brax(x.create(name))),
    "playground": (
        "mujoco_playground",
        lambda x, name: rp.JaxEnv.from_playground(x.registry.load(name, None, {"impl": "jax"})),
    ),
    "jumanji": ("jumanji", lambda x, name: rp.JaxEnv.from_jumanji(x.make(name))),
    "craftax": (
        "craftax.craftax_env",
        lambda x, name: rp.JaxEnv.from_craftax(x.make_craftax_env_from_name(name, False)),
    ),
    "navix": ("navix", lambda x, name: rp.JaxEnv.from_navix(x.make(name))),
    "xminigrid": ("xminigrid", lambda x, name: rp.JaxEnv.from_xminigrid(*x.make(name))),
}


def make_env(env_id: str, *, discrete: bool) -> rp.JaxEnv:
    """The env `library:name`, or gymnax's `name`, with each observation as one vector."""
    library, name = env_id.split(":", 1) if ":" in env_id else ("gymnax", env_id)
    if library not in LIBRARIES:
        raise SystemExit(f"--env {env_id}: the library must be one of {', '.join(LIBRARIES)}.")
    module, make = LIBRARIES[library]
    try:
        env = make(require(module, package=library, where=f"--env {env_id}"), name)
    except ModuleNotFoundError as error:
        raise SystemExit(str(error)) from error
    except (KeyError, ValueError, NotImplementedError) as error:
        raise SystemExit(f"--env {env_id}: {library} cannot make it: {error}") from error
    space = env.action_space
    kind = "i" if discrete else "f"
    if jnp.dtype(space.dtype).kind != kind or len(space.shape) != (0 if discrete else 1):
        wanted = "one discrete action" if discrete else "a vector of continuous actions"
        raise SystemExit(f"--env {env_id} has actions {space}, but this example needs {wanted}.")

    def flat(state: Any, obs: Any, *rest: Any) -> Any:
        return state, jnp.concatenate([jnp.ravel(x) for x in jax.tree.leaves(obs)]), *rest

    def reset(key: jax.Array) -> Any:
        return flat(*env.reset(key))

    # State that persists between episodes still does, and `reset_pool` is still supported.
    lasting = env.reset_from
    reset_from = None
    if isinstance(lasting, ResetAndMerge):
        reset_from = ResetAndMerge(reset, lambda *args: flat(*lasting.keep(*args)))
    return rp.JaxEnv(reset, lambda *x: flat(*env.step(*x)), space, reset_from)


def obs_size(env: rp.JaxEnv) -> int:
    return jax.eval_shape(env.reset, jax.random.key(0))[1].size


def mean_return(env: rp.JaxEnv, policy: Any, net: Any, *, episodes: int, seed: Any) -> jax.Array:
    """Plays one episode in each of `episodes` envs. Counting more would favour short ones."""
    rollout = rp.Rollout(env, policy, episodes, reset_pool=1)

    def play(carry: Any) -> Any:
        envs, total, playing = carry
        envs, steps = rollout.collect(envs, net, 1)
        total += jnp.where(playing, steps.reward[0], 0)
        return envs, total, playing & ~(steps.terminated | steps.truncated)[0]

    start = rollout.init(jax.random.key(seed)), jnp.zeros(episodes), jnp.ones(episodes, bool)
    goes_on = lambda carry: carry[2].any() & (carry[0].num_steps[0] < LONGEST)  # noqa: E731
    return jax.lax.while_loop(goes_on, play, start)[1].mean()
