"""The envs of Brax and MuJoCo Playground as parts of a `JaxEnv`.

Both train through Brax's wrappers. Those come off, and their work is done here for one env.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay.jaxenvs.flow import InfoFlow, info_flow
from jaxreplay.jaxenvs.libraries import Parts, import_library, is_exactly, layers, spaces, unwrap
from jaxreplay.jaxenvs.resets import ENV_AXIS, ResetKeeping
from jaxreplay.validation.settings import check_int

_PRESERVED = "AutoResetWrapper_preserve_info"
_DONE_COUNT = "AutoResetWrapper_done_count"


Running: TypeAlias = tuple[Any, ...]
"""One env's state: the library's, the episode's steps and, only if there is more to keep, a dict.

That holds the wrappers' counts that the env reads, and which of the randomised `"model"`s it has.
Users save this, so its structure must stay.
"""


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

    flows: list[InfoFlow] = []

    def lent(state: Any, counts: dict[str, Array]) -> dict[str, Array]:
        counts = {name: counts.get(name, zero) for name, zero in _no_counts().items()}
        return {name: x for name, x in counts.items() if name in claimed or name not in state.info}

    def advance(state: Any, action: Array, model: Any) -> Any:
        with env_with(model) as chosen:
            return chosen.step(state, action)

    def start(key: Array, model: Array | None) -> tuple[Running, Any]:
        with env_with(model) as chosen:
            state = chosen.reset(key)
        if not flows:
            any_step = lambda state: advance(state, jnp.zeros(env.action_size), 0)  # noqa: E731
            flows.append(info_flow(any_step, state, lent(state, {})))
        more = {name: x for name, x in _no_counts().items() if name in flows[0].read - {"steps"}}
        more |= {} if model is None else {"model": model}
        return _packed(state, jnp.int32(0), more), state.obs

    def reset(key: Array) -> tuple[Running, Any]:
        return start(key, models.choose(key) if models else None)

    def reset_from(old: Running, key: Array) -> tuple[Running, Any]:
        fresh, obs = start(key, _unpacked(old)[2]["model"])
        return keep(old, fresh), obs

    def keep(old: Running, fresh: Running) -> Running:
        """`fresh`, with what the library's autoreset wrapper keeps of `old`."""
        (before, _, kept), (state, time, more) = _unpacked(old), _unpacked(fresh)
        info, metrics = state.info, state.metrics
        if keeps_info:
            # An entry that `step` never writes, such as a goal, is part of the start.
            lasting, metrics = jax.tree.map_with_path(
                lambda path, last, new: new if path in flows[0].unwritten else last,
                (before.info, before.metrics),
                (info, metrics),
            )
            info = lasting | {name: info[name] for name in info.keys() & {"steps", "truncation"}}
        if _PRESERVED in info:
            info = info | {_PRESERVED: before.info[_PRESERVED]}
        more = more | {name: x for name, x in kept.items() if keeps_info or name == _DONE_COUNT}
        return _packed(state.replace(info=info, metrics=metrics), time, more)

    def step(running: Running, action: Array, key: Array) -> tuple[Any, ...]:
        def once(state: Any, _: None) -> tuple[Any, Array]:
            state = advance(state, action, more.get("model"))
            return state, state.reward

        state, time, more = _unpacked(running)
        own, counts = state.info, lent(state, more | {"steps": time.astype(float)})
        state, rewards = jax.lax.scan(once, state.replace(info=own | counts), length=repeat)
        # An env may say that its `done` is a time limit of its own.
        done, own_limit = state.done != 0, state.info["truncation"] > counts.get("truncation", 0)
        state = state.replace(info={k: (own if k in counts else state.info)[k] for k in own})
        time = time + repeat
        terminated, truncated = done & ~own_limit, (done & own_limit) | (time >= length)
        counts = {
            "truncation": (truncated & ~terminated).astype(float),
            "episode_done": (terminated | truncated).astype(float),
            _DONE_COUNT: more.get(_DONE_COUNT, 0) + (terminated | truncated).astype(int),
        }
        more = {name: counts.get(name, x) for name, x in more.items()}
        return _packed(state, time, more), state.obs, rewards.sum(0), terminated, truncated

    space = spaces().Box(-1, 1, (env.action_size,), np.float32)
    return reset, step, space, reset_from if models else ResetKeeping(reset, keep)


def _no_counts() -> dict[str, Array]:
    """What the wrappers put in `info` at a reset."""
    counts = dict.fromkeys(["steps", "truncation", "episode_done"], jnp.zeros((), float))
    return counts | {_DONE_COUNT: jnp.zeros((), int)}


def _packed(state: Any, time: Array, more: dict[str, Array]) -> Running:
    return (state, time, more) if more else (state, time)


def _unpacked(running: Running) -> Running:
    return (*running, {})[:3]
