"""Adapters from Brax and MuJoCo Playground to `JaxEnv`.

Both libraries train through Brax's wrappers. The adapters remove those wrappers, and reproduce
their behaviour for one env.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay.jaxenvs.libraries import (
    ENV_AXIS,
    JaxEnvArgs,
    ResetAndMerge,
    gymnasium_spaces,
    is_exactly,
    unwrap,
    wrapper_layers,
)
from jaxreplay.validation.settings import check_int, require

_PRESERVED = "AutoResetWrapper_preserve_info"
_DONE_COUNT = "AutoResetWrapper_done_count"
_TIME_OUT = "time_out"
"""A flag that Brax's PPO reads from `info`. Like the wrappers' counters, it is not the env's."""


PhysicsState: TypeAlias = tuple[Any, ...]
"""One env's state: `(the library's state, steps in the episode)`, and a third entry if needed.

That is a dict of the wrappers' counters that the env reads, the index of its randomised `"model"`,
and the `"first"` state if episodes restart from it. Users save this, so its structure must stay.
"""


class RandomizedModels:
    """The physics models of a domain randomisation wrapper, one for each env."""

    def __init__(self, wrapper: Any, batch: Any):
        self._wrapper, self._batch, self._axes = wrapper, batch, wrapper._in_axes  # noqa: SLF001
        sizes: list[int] = []
        self._map(lambda x, axis: sizes.append(x.shape[axis]))
        self._count = max(sizes, default=0)

    def choose(self, key: Array) -> Array:
        """Returns this env's index in its rollout. Outside a rollout, it picks a random model."""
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
        """Returns a context in which the bare env uses the model `number`."""
        return self._wrapper.v_env_fn(self._map(lambda x, axis: jnp.take(x, number, axis)))

    def _map(self, function: Callable[[Any, int], Any]) -> Any:
        def part(axis: int | None, tree: Any) -> Any:
            return tree if axis is None else jax.tree.map(lambda x: function(x, axis), tree)

        return jax.tree.map(part, self._axes, self._batch, is_leaf=lambda x: x is None)


def brax(env: Any, episode_length: int | None, trust: bool) -> JaxEnvArgs:
    where = "JaxEnv.from_brax"
    base = require("brax.envs", package="brax", where=where).Env
    chain = wrapper_layers(where, env, base, "brax.envs.create or get_environment")
    return _adapt(where, chain, episode_length, trust, None)


def playground(env: Any, episode_length: int | None, trust: bool) -> JaxEnvArgs:
    where = "JaxEnv.from_playground"
    own = require("mujoco_playground", package="playground", where=where)
    chain = wrapper_layers(where, env, own.MjxEnv, "mujoco_playground.registry.load")
    return _adapt(where, chain, episode_length, trust, own.wrapper)


def _adapt(
    where: str, chain: list[Any], length: int | None, trust: bool, playground: Any
) -> JaxEnvArgs:
    """Reads the wrappers' settings and removes them. `playground` holds Playground's own."""
    training = require("brax.envs.wrappers.training", package="brax", where=where)
    resetters = [training.AutoResetWrapper]
    randomizers = {training.DomainRandomizationVmapWrapper: "_sys_v"}
    if playground:
        resetters.append(playground.BraxAutoResetWrapper)
        randomizers[playground.BraxDomainRandomizationVmapWrapper] = "_mjx_model_v"
    others = training.EpisodeWrapper, training.EvalWrapper, training.VmapWrapper
    packages = "brax.envs.base", "mujoco_playground._src.wrapper"
    remaining = unwrap(where, chain, [*resetters, *randomizers, *others], packages, trust)
    removed, models = chain[: -len(remaining)], None
    for place, layer in enumerate(removed):
        if type(layer) in randomizers:
            if len(remaining) > 1:
                raise ValueError(
                    f"{where}: {type(layer).__name__} steps the bare env, and so would skip "
                    f"{type(remaining[0]).__name__}. Put that change in a subclass of the env."
                )
            models = RandomizedModels(layer, vars(layer)[randomizers[type(layer)]])
            removed = removed[:place]
            break

    timers = [vars(layer) for layer in removed if is_exactly(layer, [training.EpisodeWrapper])]
    overwritten = {"steps", "episode_done", _DONE_COUNT} if timers else set()
    timers = timers or [chain[-1]._config if playground else {}]  # noqa: SLF001
    repeat = math.prod(timer.get("action_repeat", 1) for timer in timers)
    if length is None:
        length = min(timer.get("episode_length", 1000) for timer in timers)
    length = check_int(where, "episode_length", length)
    keeps_info = any(type(x) in resetters and not vars(x).get("_full_reset") for x in removed)
    physics = "data" if playground else "pipeline_state"
    return _emulate_wrappers(remaining[0], models, length, repeat, keeps_info, overwritten, physics)


def _emulate_wrappers(
    env: Any,
    models: RandomizedModels | None,
    length: int,
    repeat: int,
    keeps_info: bool,
    overwritten: set[str],
    physics: str,
) -> JaxEnvArgs:
    """Returns `JaxEnv` arguments that run a bare env as its wrappers would.

    Args:
        keeps_info: The autoreset wrapper restores the first state, and leaves `info` as it is.
        overwritten: The entries of `info` that the wrappers would fill even if the env has them.
        physics: The field of the library's state that this wrapper restores, beside `obs`.
    """

    def env_with(model: Array | None) -> contextlib.AbstractContextManager[Any]:
        return models.env_with(model) if models else contextlib.nullcontext(env)

    read: list[set[str]] = []  # The counters that the env reads, found at the first reset.

    def wrapper_counters(state: Any, counters: dict[str, Array]) -> dict[str, Array]:
        """Returns the counters that the wrappers would put in `info` for a step."""
        counters = {name: counters.get(name, zero) for name, zero in _initial_counters().items()}
        return {
            name: x for name, x in counters.items() if name in overwritten or name not in state.info
        }

    def advance(state: Any, action: Array, model: Any) -> Any:
        with env_with(model) as chosen:
            return chosen.step(state, action)

    def start(key: Array, model: Array | None) -> tuple[PhysicsState, Any]:
        with env_with(model) as chosen:
            state = chosen.reset(key)
        if not read:
            any_step = lambda state: advance(state, jnp.zeros(env.action_size), 0)  # noqa: E731
            read.append(_counters_read(any_step, state, wrapper_counters(state, {})))
        more: dict[str, Any] = {
            k: x for k, x in _initial_counters().items() if k in read[0] - {"steps"}
        }
        more |= {} if model is None else {"model": model}
        # A goal or a level in `info` may belong to the first state, and would not fit a fresh one.
        if keeps_info and state.info.keys() - {*_initial_counters(), _TIME_OUT}:
            more["first"] = {physics: getattr(state, physics), "obs": state.obs}
        return _packed(state, jnp.int32(0), more), state.obs

    def reset(key: Array) -> tuple[PhysicsState, Any]:
        return start(key, models.choose(key) if models else None)

    def reset_from(old: PhysicsState, key: Array) -> tuple[PhysicsState, Any]:
        return keep(old, *start(key, _unpacked(old)[2]["model"]))

    def keep(old: PhysicsState, fresh: PhysicsState, obs: Any) -> tuple[PhysicsState, Any]:
        """Returns the start `fresh`, with what the library's autoreset wrapper keeps of `old`."""
        (before, _, kept), (state, time, more) = _unpacked(old), _unpacked(fresh)
        if "first" in kept:
            state = _restarted(before, kept["first"])
            return _packed(state, time, kept), state.obs
        if _PRESERVED in state.info:
            state = state.replace(info=state.info | {_PRESERVED: before.info[_PRESERVED]})
        more = more | {name: x for name, x in kept.items() if keeps_info or name == _DONE_COUNT}
        return _packed(state, time, more), obs

    def step(running: PhysicsState, action: Array, key: Array) -> tuple[Any, ...]:
        def once(state: Any, _: None) -> tuple[Any, Array]:
            state = advance(state, action, more.get("model"))
            return state, state.reward

        state, time, more = _unpacked(running)
        own, counters = state.info, wrapper_counters(state, more | {"steps": time.astype(float)})
        state, rewards = jax.lax.scan(once, state.replace(info=own | counters), length=repeat)
        # An env may mark its own `done` as a truncation.
        done, own_limit = state.done != 0, state.info["truncation"] > counters.get("truncation", 0)
        state = state.replace(info={k: (own if k in counters else state.info)[k] for k in own})
        time = time + repeat
        terminated, truncated = done & ~own_limit, (done & own_limit) | (time >= length)
        counters = {
            "truncation": (truncated & ~terminated).astype(float),
            "episode_done": (terminated | truncated).astype(float),
            _DONE_COUNT: more.get(_DONE_COUNT, 0) + (terminated | truncated).astype(int),
        }
        more = {name: counters.get(name, x) for name, x in more.items()}
        return _packed(state, time, more), state.obs, rewards.sum(0), terminated, truncated

    space = gymnasium_spaces().Box(-1, 1, (env.action_size,), np.float32)
    return reset, step, space, reset_from if models else ResetAndMerge(reset, keep)


def _restarted(state: Any, first: dict[str, Any]) -> Any:
    """Returns `state` as the default autoreset wrapper passes it to an episode's first step."""
    last = {name: getattr(state, name) for name in first}
    # A Python int in the first state may have become a float since.
    first = jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), first, last)
    zeros = {k: jnp.zeros_like(x) for k, x in state.info.items() if k in ("steps", "truncation")}
    return state.replace(**first, done=jnp.zeros_like(state.done), info=state.info | zeros)


def _counters_read(step: Callable[[Any], Any], state: Any, counters: dict[str, Array]) -> set[str]:
    """Returns the names of the wrappers' counters that `step` may read, so the state needs them."""

    def traced(values: list[Array], state: Any) -> Any:
        state = step(state.replace(info=state.info | dict(zip(counters, values, strict=True))))
        return state.replace(info={k: x for k, x in state.info.items() if k not in counters})

    def shape(leaf: Any) -> jax.ShapeDtypeStruct:
        kind = jax.typeof(leaf)
        return jax.ShapeDtypeStruct(kind.shape, kind.dtype, weak_type=kind.weak_type)

    program = jax.make_jaxpr(traced)(*jax.tree.map(shape, (list(counters.values()), state))).jaxpr
    used = {id(x) for xs in (program.outvars, *(e.invars for e in program.eqns)) for x in xs}
    return {name for name, x in zip(counters, program.invars, strict=False) if id(x) in used}


def _initial_counters() -> dict[str, Array]:
    """Returns the counters that the wrappers put in `info` at a reset."""
    counters = dict.fromkeys(["steps", "truncation", "episode_done"], jnp.zeros((), float))
    return counters | {_DONE_COUNT: jnp.zeros((), int)}


def _packed(state: Any, time: Array, more: dict[str, Any]) -> PhysicsState:
    return (state, time, more) if more else (state, time)


def _unpacked(running: PhysicsState) -> PhysicsState:
    return (*running, {})[:3]
