"""The user's policy and critic: jitted, checked once, and given their keys and carries."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxreplay.host.spaces import Leaves, SpaceLayout, describe, stored_dtype
from jaxreplay.records import PyTree

_KEYS_PER_DRAW = 256


def key_stream(seed: int | None, stream: int) -> Iterator[np.ndarray]:
    """The bits of one key per step. Drawn on the host, they spare each step a split."""
    shape = jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0))).shape
    # The spawn key keeps these bits apart from those of an env that has the same seed.
    rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream,)))

    def draw() -> np.ndarray:
        return rng.integers(2**32, size=(_KEYS_PER_DRAW, *shape), dtype=np.uint32)

    # Not a generator, which an interrupt would end for good.
    return itertools.chain.from_iterable(map(lambda _: draw(), itertools.count()))  # noqa: C417


def _unpack(result: Any, who: str, names: tuple[str, ...]) -> tuple[Any, ...]:
    if not isinstance(result, tuple | list) or len(result) != len(names):
        hint = " With no extras, return None for them." if "extras" in names else ""
        raise TypeError(
            f"Collector: the {who} returned {describe(result)}, but must return "
            f"({', '.join(names)}).{hint}"
        )
    return tuple(result)


def _jit_policy(policy: Callable[..., Any], obs_def: Any, carry_def: Any) -> Any:
    def act(params: PyTree, carry: Leaves, obs: Leaves, bits: jax.Array) -> tuple[Any, ...]:
        args = obs_def.unflatten(obs), jax.random.wrap_key_data(bits)
        if carry_def is None:
            return *_unpack(policy(params, *args), "policy", ("action", "extras")), None
        result = policy(params, carry_def.unflatten(carry), *args)
        return _unpack(result, "policy", ("action", "extras", "carry"))

    return jax.jit(act)


def _jit_critic(critic: Callable[..., Any], obs_def: Any, carry_def: Any) -> Any:
    def value(params: PyTree, carry: Leaves, obs: Leaves) -> tuple[Any, ...]:
        if carry_def is None:
            return critic(params, obs_def.unflatten(obs)), None
        result = critic(params, carry_def.unflatten(carry), obs_def.unflatten(obs))
        return _unpack(result, "critic", ("value", "carry"))

    return jax.jit(value)


@functools.lru_cache(maxsize=32)
def _shared(wrap: Callable[..., Any], *args: Any) -> Any:
    """One compilation for all the actors and evaluations that use one function."""
    return wrap(*args)


def _jitted(
    wrap: Callable[..., Any], who: str, function: Any, obs: SpaceLayout, carry: Carry
) -> Any:
    if not callable(function):
        raise TypeError(f"Collector: the {who} is {describe(function)}, but must be a function.")
    args = function, obs.treedef, carry.treedef
    try:
        return _shared(wrap, *args)
    except TypeError:  # It cannot be hashed, as a frozen object that holds arrays cannot.
        return wrap(*args)


class Carry:
    """A recurrent state `[N, ...]` on the host. With `initial=None` it has no leaves."""

    def __init__(self, initial: PyTree, num_envs: int, name: str):
        self._name = name
        with_paths, treedef = jax.tree.flatten_with_path(initial)
        self.treedef: Any = None if initial is None else treedef
        self._names = [name + jax.tree_util.keystr(path) for path, _ in with_paths]
        self._initial = []
        for leaf_name, (_, leaf) in zip(self._names, with_paths, strict=True):
            array = np.array(leaf, stored_dtype(np.asarray(leaf).dtype))
            if array.shape[:1] not in ((num_envs,), (1,)):
                raise ValueError(
                    f"Collector: {leaf_name} has shape {array.shape}, but needs a first axis of "
                    f"{num_envs} envs, or of 1 to serve them all. Pass {leaf_name}[None]."
                )
            self._initial.append(np.broadcast_to(array, (num_envs, *array.shape[1:])).copy())
        self.leaves = self._initial

    def examples(self) -> dict[str, PyTree]:
        """What it adds to one env's `extras`."""
        if self.treedef is None:
            return {}
        return {self._name: self.treedef.unflatten([leaf[0] for leaf in self._initial])}

    def get(self, ids: np.ndarray | None) -> Leaves:
        """The rows of some envs, or of all."""
        return self.leaves if ids is None else [leaf[ids] for leaf in self.leaves]

    def set(self, ids: np.ndarray | None, rows: list[Any]) -> None:
        """Replaces rows. It writes no array in place, as a running computation may read it."""
        if ids is None:
            self.leaves = [np.asarray(leaf) for leaf in rows]
            return
        self.leaves = [leaf.copy() for leaf in self.leaves]
        for leaf, new in zip(self.leaves, rows, strict=True):
            leaf[ids] = new

    def restart(self, envs: np.ndarray) -> None:
        """Returns the envs of a mask `[N]` to the initial state."""
        if self.leaves and envs.any():
            self.set(envs, [leaf[envs] for leaf in self._initial])

    def check(self, given: Leaves, returned: PyTree) -> None:
        """Raises unless a network returns a state like the one that it was given."""
        if self.treedef is None:
            return
        leaves, treedef = jax.tree.flatten(returned)
        if treedef != self.treedef:
            raise TypeError(
                f"Collector: the {self._name} came back as {treedef}, but went in as "
                f"{self.treedef}. Return the same structure."
            )
        for name, old, new in zip(self._names, given, leaves, strict=True):
            if (old.shape, old.dtype) != (new.shape, new.dtype):
                raise ValueError(
                    f"Collector: {name} came back as {new.dtype}{list(new.shape)}, but went in as "
                    f"{old.dtype}{list(old.shape)}. Make {self._name}= match what is returned."
                )


def _examples(tree: PyTree, batch_size: int, name: str) -> PyTree:
    """Zeros for one env, from the shapes that a network returns for a batch."""

    def example(path: Any, leaf: Any) -> np.ndarray:
        place = name + jax.tree_util.keystr(path)
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            raise TypeError(
                f"Collector: {place} is a PRNG key, but only numbers can be stored. "
                "Return jax.random.key_data(key)."
            )
        if leaf.shape[:1] != (batch_size,):
            raise ValueError(
                f"Collector: {place} has shape {leaf.shape}, but needs a first axis of "
                f"{batch_size} envs. The function is called on a batch: jax.vmap one that is "
                "written for a single env, and broadcast a value that all envs share."
            )
        return np.zeros(leaf.shape[1:], leaf.dtype)

    return jax.tree.map_with_path(example, tree)


class Policy:
    """Calls the policy on a batch of observations."""

    def __init__(self, policy: Any, obs: SpaceLayout, action: SpaceLayout, carry: Carry):
        self._act = _jitted(_jit_policy, "policy", policy, obs, carry)
        self._action, self.carry = action, carry

    def examples(self, params: PyTree, obs: Leaves, ids: np.ndarray | None) -> tuple[Any, Any]:
        """Checks what the policy returns, without running it. Gives one env's action and extras."""
        carry, batch_size = self.carry.get(ids), len(obs[0])
        bits = next(key_stream(0, 0))
        action, extras, new_carry = self._act.eval_shape(params, carry, obs, bits)
        self.carry.check(carry, new_carry)
        layout, leaves = self._action, []
        for name, spec, leaf in zip(layout.names, layout.specs, layout.parts(action), strict=True):
            shape = (batch_size, *spec.shape)
            if getattr(leaf, "shape", None) != shape:
                raise ValueError(
                    f"Collector: the policy's {name} is {describe(leaf)}, but the envs take "
                    f"{shape}: {batch_size} envs of {spec.shape}. Reshape it in the policy."
                )
            if spec.dtype.kind != "f" and leaf.dtype.kind not in "biu":
                raise TypeError(
                    f"Collector: the policy's {name} has dtype {leaf.dtype}, but the envs take "
                    f"{spec.dtype}. Return the chosen action, not logits or a float."
                )
            leaves.append(np.zeros(spec.shape, leaf.dtype))
        # An OrderedDict, unlike a dict, keeps its own order of leaves.
        order = [id(leaf) for leaf in jax.tree.leaves(action)]
        if order != [id(leaf) for leaf in layout.parts(action)]:
            raise TypeError(
                f"Collector: the policy's action is a {type(action).__name__} whose keys are out "
                "of order, but must flatten as a dict does. Return plain dicts."
            )
        self._num_actions = len(leaves)
        self._result_def: Any = jax.tree.structure((action, extras, new_carry))
        return layout.treedef.unflatten(leaves), _examples(extras, batch_size, "extras")

    def start(self, params: PyTree, obs: Leaves, ids: np.ndarray | None, bits: np.ndarray) -> Any:
        """Dispatches the policy. The host is free until it hands the result to `finish`."""
        carry = self.carry.leaves if ids is None else self.carry.get(ids)
        return self._act(params, carry, obs, bits), carry, ids

    def finish(self, started: Any) -> tuple[Leaves, Leaves]:
        """The action's leaves; and all that is stored: action, extras, and the incoming carry."""
        result, carry, ids = started
        outputs = self._result_def.flatten_up_to(result)
        if len(outputs) > 1:
            for leaf in outputs:  # So that an accelerator is waited for once.
                leaf.copy_to_host_async()
        stored = list(map(np.asarray, outputs))
        if carry:
            self.carry.set(ids, stored[-len(carry) :])
            stored[-len(carry) :] = carry
        return stored[: self._num_actions], stored


class Critic:
    """Starts the critic on a batch of observations, without waiting for it."""

    def __init__(self, critic: Any, obs: SpaceLayout, carry: Carry):
        self._value = _jitted(_jit_critic, "critic", critic, obs, carry)
        self.carry = carry

    def example(self, params: PyTree, obs: Leaves, ids: np.ndarray | None) -> PyTree:
        """Checks what the critic returns, without running it. Gives one env's value."""
        carry = self.carry.get(ids)
        value, new_carry = self._value.eval_shape(params, carry, obs)
        self.carry.check(carry, new_carry)
        return _examples(value, len(obs[0]), "the critic's value")

    def __call__(
        self, params: PyTree, obs: Leaves, ids: np.ndarray | None
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        """The leaves of the value and of the next carry, which is not yet kept."""
        value, carry = self._value(params, self.carry.get(ids), obs)
        return jax.tree.leaves(value), jax.tree.leaves(carry)
