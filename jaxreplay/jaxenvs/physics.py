"""The envs of Brax and MuJoCo Playground as parts of a `JaxEnv`.

Both train through Brax's wrappers. Those come off, and their work is done here for one env.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay.jaxenvs.libraries import Parts, import_library, is_exactly, layers, spaces, unwrap
from jaxreplay.jaxenvs.resets import ENV_AXIS, ResetKeeping
from jaxreplay.validation.settings import check_int

_PRESERVED = "AutoResetWrapper_preserve_info"
_DONE_COUNT = "AutoResetWrapper_done_count"


class Running(NamedTuple):
    """One env's state."""

    state: Any
    """The library's."""
    counts: dict[str, Array]
    """What the wrappers would keep in its `info`, where an env may read it."""
    first_info: Any
    """If `info` and `metrics` last from one episode to the next, both as `reset` gave them."""
    model: Array | None
    """Which of the randomised models it has."""


class Models:
    """The models that a domain randomisation wrapper holds."""

    def __init__(self, wrapper: Any, batch: Any):
        self._wrapper, self._batch, self._axes = wrapper, batch, wrapper._in_axes  # noqa: SLF001
        sizes: list[int] = []
        self._map(lambda x, axis: sizes.append(x.shape[axis]))
        self._count = max(sizes, default=0)

    def choose(self, key: Array) -> Array:
        """The number of this env in its rollout. Outside a rollout, any model's."""
        try:
            number, num_envs = jax.lax.axis_index(ENV_AXIS), jax.lax.axis_size(ENV_AXIS)
        except NameError:
            return jax.random.randint(jax.random.fold_in(key, 1), (), 0, self._count, jnp.int32)
        if self._count not in (0, num_envs):
            raise ValueError(
                f"Rollout: num_envs is {num_envs}, but the env's randomization_fn made "
                f"{self._count} models. Make one for each env. Under vmap, pmap or shard_map, "
                "every run or device has the same models, so count the envs of one."
            )
        return number

    def env_with(self, number: Any) -> contextlib.AbstractContextManager[Any]:
        """The bare env, which has this model until the block ends."""
        return self._wrapper.v_env_fn(self._map(lambda x, axis: jnp.take(x, number, axis)))

    def _map(self, function: Callable[[Any, int], Any]) -> Any:
        def part(axis: int | None, tree: Any) -> Any:
            return tree if axis is None else jax.tree.map(lambda x: function(x, axis), tree)

        return jax.tree.map(part, self._axes, self._batch, is_leaf=lambda x: x is None)


def brax(env: Any, episode_length: int | None, trust: bool) -> Parts:
    where = "JaxEnv.from_brax"
    base = import_library(where, "brax.envs", "brax").Env
    chain = layers(where, env, base, "brax.envs.create or get_environment")
    return _adapt(where, chain, episode_length, trust, None)


def playground(env: Any, episode_length: int | None, trust: bool) -> Parts:
    where = "JaxEnv.from_playground"
    own = import_library(where, "mujoco_playground", "playground")
    chain = layers(where, env, own.MjxEnv, "mujoco_playground.registry.load")
    return _adapt(where, chain, episode_length, trust, own.wrapper)


def _adapt(where: str, chain: list[Any], length: int | None, trust: bool, playground: Any) -> Parts:
    """Reads the settings of the wrappers, and takes them off. `playground` has Playground's."""
    training = import_library(where, "brax.envs.wrappers.training", "brax")
    resetters = [training.AutoResetWrapper]
    randomizers = {training.DomainRandomizationVmapWrapper: "_sys_v"}
    if playground:
        resetters.append(playground.BraxAutoResetWrapper)
        randomizers[playground.BraxDomainRandomizationVmapWrapper] = "_mjx_model_v"
    others = training.EpisodeWrapper, training.EvalWrapper, training.VmapWrapper
    packages = "brax.envs.base", "mujoco_playground._src.wrapper"
    stay = unwrap(where, chain, [*resetters, *randomizers, *others], packages, trust)
    off, models = chain[: -len(stay)], None
    for place, layer in enumerate(off):
        if type(layer) in randomizers:
            if len(stay) > 1:
                raise ValueError(
                    f"{where}: {type(layer).__name__} steps the bare env, and so would skip "
                    f"{type(stay[0]).__name__}. Put that change in a subclass of the env."
                )
            off, models = off[:place], Models(layer, vars(layer)[randomizers[type(layer)]])
            break

    timers = [vars(layer) for layer in off if is_exactly(layer, [training.EpisodeWrapper])]
    claimed = {"steps", "episode_done", _DONE_COUNT} if timers else set()
    timers = timers or [chain[-1]._config if playground else {}]  # noqa: SLF001
    repeat = math.prod(timer.get("action_repeat", 1) for timer in timers)
    if length is None:
        length = min(timer.get("episode_length", 1000) for timer in timers)
    length = check_int(where, "episode_length", length)
    keeps_info = any(type(x) in resetters and not vars(x).get("_full_reset") for x in off)
    return _parts(stay[0], models, length, repeat, keeps_info, claimed)


def _parts(
    env: Any, models: Models | None, length: int, repeat: int, keeps_info: bool, claimed: set[str]
) -> Parts:
    """`claimed` are the entries of `info` that the wrappers would fill even if the env has them."""

    def env_with(model: Array | None) -> contextlib.AbstractContextManager[Any]:
        return models.env_with(model) if models else contextlib.nullcontext(env)

    def start(key: Array, model: Array | None) -> tuple[Running, Any]:
        with env_with(model) as chosen:
            state = chosen.reset(key)
        counts = dict.fromkeys(["steps", "truncation", "episode_done"], jnp.zeros((), float))
        counts[_DONE_COUNT] = jnp.zeros((), int)
        first_info = (dict(state.info), dict(state.metrics)) if keeps_info else None
        return Running(state, counts, first_info, model), state.obs

    def reset(key: Array) -> tuple[Running, Any]:
        return start(key, models.choose(key) if models else None)

    def reset_from(old: Running, key: Array) -> tuple[Running, Any]:
        fresh, obs = start(key, old.model)
        return _keep(old, fresh), obs

    def step(running: Running, action: Array, key: Array) -> tuple[Any, ...]:
        def once(state: Any, _: None) -> tuple[Any, Array]:
            with env_with(running.model) as chosen:
                state = chosen.step(state, action)
            return state, state.reward

        state, counts, own = running.state, running.counts, running.state.info
        lent = {name: x for name, x in counts.items() if name in claimed or name not in own}
        state, rewards = jax.lax.scan(once, state.replace(info=own | lent), length=repeat)
        # An env may say that its `done` is a time limit of its own.
        done, own_limit = state.done != 0, state.info["truncation"] > lent.get("truncation", 0)
        state = state.replace(info={k: (own if k in lent else state.info)[k] for k in own})
        steps = counts["steps"] + repeat
        terminated, truncated = done & ~own_limit, (done & own_limit) | (steps >= length)
        counts = {
            "steps": steps,
            "truncation": (truncated & ~terminated).astype(float),
            "episode_done": (terminated | truncated).astype(float),
            _DONE_COUNT: counts[_DONE_COUNT] + (terminated | truncated).astype(int),
        }
        running = running._replace(state=state, counts=counts)
        return running, state.obs, rewards.sum(0), terminated, truncated

    space = spaces().Box(-1, 1, (env.action_size,), np.float32)
    return reset, step, space, reset_from if models else ResetKeeping(reset, _keep)


def _keep(old: Running, fresh: Running) -> Running:
    """`fresh`, with what the library's autoreset wrapper keeps of `old`."""
    info, metrics, first = fresh.state.info, fresh.state.metrics, fresh.first_info
    counts = fresh.counts | {_DONE_COUNT: old.counts[_DONE_COUNT]}
    if first is not None:
        # The wrapper goes back to one start for ever. An entry that is still as `reset` made it,
        # such as a goal, belongs to that start, and so must come anew with a fresh one.
        now = old.state.info, old.state.metrics
        is_as_made = jax.tree.map(lambda x, y: jnp.all(x == y), now, old.first_info)
        kept, metrics = jax.tree.map(jnp.where, is_as_made, first, now)
        first = jax.tree.map(jnp.where, is_as_made, first, old.first_info)
        info = kept | {name: info[name] for name in info.keys() & {"steps", "truncation"}}
        counts = old.counts | {"steps": fresh.counts["steps"]}
    if _PRESERVED in info:
        info = info | {_PRESERVED: old.state.info[_PRESERVED]}
    return Running(fresh.state.replace(info=info, metrics=metrics), counts, first, fresh.model)
