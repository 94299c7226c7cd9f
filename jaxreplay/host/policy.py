"""Calls the policy and the critic on batches of host observations, with their carries and keys."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxreplay.host.runners import RunMode, Runner, Step, make_runner
from jaxreplay.host.spaces import Leaves, SpaceLayout, as_stored
from jaxreplay.policies.calling import (
    PolicyIdentity,
    call_critic,
    call_policy,
    check_action,
    check_carry,
    check_initial_carry,
    check_signature,
    leaves_like,
    one_env_zeros,
    takes_carry,
)
from jaxreplay.records import PyTree
from jaxreplay.validation.casting import to_stored

_MAX_OTHER_POLICIES = 8
"""How many of the policies passed as `policy=` keep their compiled programs."""

_KEYS_PER_BATCH = 256
_NUM_SEEDS = 2**30
"""ALE takes seeds of 31 bits, and env `i` adds `i`."""
_SEED_STRIDE = 663_608_943
"""`_NUM_SEEDS` over the golden ratio: `k` seeds in a row stay about `_NUM_SEEDS / 3k` apart."""

Inputs = Callable[[], tuple[Leaves, np.ndarray | None, np.ndarray]]
"""Returns the next step's observations, the ids of their envs, and its key's data."""


class Carry:
    """A recurrent state `[N, ...]`, kept on the host. With `initial=None` it has no leaves."""

    def __init__(self, initial: PyTree, num_envs: int, name: str):
        self.name, self.is_given = name, initial is not None
        check_initial_carry("Collector", name, initial, num_envs)
        leaves, treedef = jax.tree.flatten(initial)
        self.treedef: Any = treedef
        self._initial = []
        for leaf in leaves:
            array = as_stored(name, leaf)
            self._initial.append(np.broadcast_to(array, (num_envs, *array.shape[1:])).copy())
        self.leaves = self._initial

    def examples(self) -> dict[str, PyTree]:
        """Returns the entry that this carry adds to one env's `extras`."""
        example = self.treedef.unflatten([leaf[0] for leaf in self._initial])
        return {} if example is None else {self.name: example}

    def get(self, ids: np.ndarray | None) -> Leaves:
        """Returns the rows of the envs `ids`, or of all envs."""
        return self.leaves if ids is None else [leaf[ids] for leaf in self.leaves]

    def set(self, ids: np.ndarray | None, rows: list[Any]) -> None:
        """Replaces rows. It never writes in place, because a running program may read the array."""
        rows = [as_stored(self.name, x, y.dtype) for x, y in zip(rows, self.leaves, strict=True)]
        if ids is None:
            self.leaves = rows
            return
        self.leaves = [leaf.copy() for leaf in self.leaves]
        for leaf, new in zip(self.leaves, rows, strict=True):
            leaf[ids] = new

    def restart(self, envs: np.ndarray) -> None:
        """Resets the envs of a mask `[N]` to the initial state."""
        if self.leaves and envs.any():
            self.set(envs, [leaf[envs] for leaf in self._initial])


class Policy:
    """Calls the collector's policy, or a substitute whose outputs must fit the same columns.

    Attributes:
        main: The runner of the collector's own policy.
        is_plain: The bound policy is called directly, and not as part of a compiled program.
    """

    def __init__(
        self, policy: Any, mode: RunMode, obs: SpaceLayout, action: SpaceLayout, carry: Carry
    ):
        check_signature("Collector", "policy", policy, carry.is_given)
        self._obs, self._action, self.carry = obs, action, carry
        self._mode = mode
        self.main = make_runner(mode, "policy", policy, self._act)
        self._others: list[Runner] = []
        self._examples: tuple[PyTree, PyTree] | None = None
        self._dtypes: list[tuple[str, np.dtype]] = []
        self._needs_cast = False

    def replace(self, policy: Any) -> None:
        """Makes `policy` the collector's own."""
        self.main, self._others = self._new_runner("Collector", policy), []

    def examples(self, params: PyTree, inputs: Inputs) -> tuple[PyTree, PyTree]:
        """Checks what the policy returns, and returns zeros like one env's action and extras."""
        if self._examples is None:
            self.main.dry_run(params, _step_arguments(self.carry, inputs))
        assert self._examples is not None
        return self._examples

    def bind(
        self, params: PyTree, inputs: Inputs, other: Any, params_may_change: bool = False
    ) -> None:
        """Sets the `params` for the next steps, which use the policy `other` if it is not None."""
        runner = self.main if other is None else self._runner_of(other)
        self._step: Step = runner.bind(
            params, _step_arguments(self.carry, inputs), params_may_change
        )
        self.is_plain = runner.is_plain

    def start(
        self, obs: Leaves, ids: np.ndarray | None, key_data: np.ndarray, on_device: Any = None
    ) -> Any:
        """Dispatches the policy without waiting for it. Pass the result to `finish`.

        Args:
            on_device: `obs` on the device, if it is there already.
        """
        carry = self.carry.leaves if ids is None else self.carry.get(ids)
        return self._step(carry, obs if self.is_plain else on_device or obs, key_data), carry, ids

    def finish(self, started: Any) -> tuple[Leaves, Leaves]:
        """Waits for the policy. Returns the action, and the action, extras and carry to store."""
        outputs, carry, ids = started
        if len(outputs) > 1:
            for leaf in outputs:  # Start every transfer first, so as to wait only once.
                if type(leaf) is not np.ndarray:
                    leaf.copy_to_host_async()
        stored = list(map(np.asarray, outputs))
        action = stored[: len(self._action.specs)]
        if self._needs_cast:
            stored[: len(self._dtypes)] = map(_cast, stored, self._dtypes)
        if carry:
            self.carry.set(ids, stored[-len(carry) :])
            stored[-len(carry) :] = carry
        return action, stored

    def _runner_of(self, policy: Any) -> Runner:
        for runner in self._others:
            if PolicyIdentity(runner.function) == PolicyIdentity(policy):
                return runner
        runner = self._new_runner("collect", policy)
        self._others = [runner, *self._others][:_MAX_OTHER_POLICIES]
        return runner

    def _new_runner(self, where: str, policy: Any) -> Runner:
        with_carry = takes_carry(where, policy, self.carry.is_given)
        body = self._act if with_carry else self._act_without_carry
        return make_runner(self._mode, "policy", policy, body)

    def _act(
        self, runner: Runner, params: PyTree, carry: Leaves, obs: Leaves, key: Any
    ) -> list[Any]:
        given, seen = self.carry.treedef.unflatten(carry), self._obs.treedef.unflatten(obs)
        action, extras, new = call_policy("Collector", runner.call, params, given, seen, key)
        carry = _carry_leaves(runner, "carry", given, new)
        return [*self._leaves_to_store(runner, action, extras, len(obs[0])), *carry]

    def _act_without_carry(
        self, runner: Runner, params: PyTree, carry: Leaves, obs: Leaves, key: Any
    ) -> list[Any]:
        seen = self._obs.treedef.unflatten(obs)
        action, extras, _ = call_policy("Collector", runner.call, params, None, seen, key)
        return [*self._leaves_to_store(runner, action, extras, len(obs[0])), *carry]

    def _leaves_to_store(
        self, runner: Runner, action: PyTree, extras: PyTree, batch_size: int
    ) -> list[Any]:
        """Checks and returns the leaves to store. The first call fixes their shapes and dtypes."""
        actions = self._action_leaves(runner, action, batch_size)
        extras = runner.as_arrays("extras", extras, batch_size)
        if self._examples is None:
            tree = self._action.treedef.unflatten(actions)
            examples = {
                name: one_env_zeros("Collector", name, part, batch_size)
                for name, part in (("action", tree), ("extras", extras))
            }
            self._dtypes = [
                (name + jax.tree_util.keystr(path), leaf.dtype)
                for name, example in examples.items()
                for path, leaf in jax.tree.leaves_with_path(example)
            ]
            self._examples = examples["action"], examples["extras"]
        leaves = actions + leaves_like("Collector", "extras", self._examples[1], extras, batch_size)
        if any(x.dtype != dtype for x, (_, dtype) in zip(leaves, self._dtypes, strict=True)):
            self._needs_cast = True
        return leaves

    def _action_leaves(self, runner: Runner, action: PyTree, batch_size: int) -> list[Any]:
        layout, leaves = self._action, []
        for name, spec, part in zip(layout.names, layout.specs, layout.parts(action), strict=True):
            leaf: Any = part if part is None or isinstance(part, dict) else runner.as_array(part)
            check_action("Collector", runner.function, name, leaf, spec, batch_size)
            leaves.append(leaf)
        return leaves


class Critic:
    """Dispatches the critic on a batch of observations, without waiting for it."""

    def __init__(self, critic: Any, mode: RunMode, obs: SpaceLayout, carry: Carry):
        check_signature("Collector", "critic", critic, carry.is_given)
        self.runner = make_runner(mode, "critic", critic, self._value)
        self._obs, self.carry = obs, carry
        self._example: list[PyTree] = []

    def example(self, params: PyTree, inputs: Inputs) -> PyTree:
        """Checks what the critic returns, and returns zeros like one env's value."""
        if not self._example:
            self.runner.dry_run(params, _step_arguments(self.carry, inputs))
        return self._example[0]

    def bind(self, params: PyTree, inputs: Inputs, params_may_change: bool) -> None:
        """Sets the `params` for the next steps."""
        arguments = _step_arguments(self.carry, inputs)
        self._step: Step = self.runner.bind(params, arguments, params_may_change)

    def __call__(
        self, obs: Leaves, ids: np.ndarray | None, key_data: np.ndarray, on_device: Any = None
    ) -> tuple[list[Any], list[Any]]:
        """Returns the leaves of the value and of the next carry, which the caller may keep."""
        seen = obs if self.runner.is_plain else on_device or obs
        outputs = self._step(self.carry.get(ids), seen, key_data)
        split = len(outputs) - len(self.carry.leaves)
        return outputs[:split], outputs[split:]

    def _value(
        self, runner: Runner, params: PyTree, carry: Leaves, obs: Leaves, key: Any
    ) -> list[Any]:
        given, seen = self.carry.treedef.unflatten(carry), self._obs.treedef.unflatten(obs)
        value, new = call_critic("Collector", runner.call, params, given, seen)
        name, batch_size = "the critic's value", len(obs[0])
        value = runner.as_arrays(name, value, batch_size)
        carry = _carry_leaves(runner, "critic_carry", given, new)
        if not self._example:
            self._example.append(one_env_zeros("Collector", name, value, batch_size))
        values = leaves_like("Collector", name, self._example[0], value, batch_size)
        return [*values, *carry]


def _carry_leaves(runner: Runner, name: str, given: PyTree, new: PyTree) -> list[Any]:
    """Checks the returned carry, and returns its leaves. A list is taken for an array's rows."""
    if given is None:
        return []
    treedef: Any = jax.tree.structure(given)
    with contextlib.suppress(ValueError):  # `check_carry` says how the structures differ.
        parts = treedef.flatten_up_to(new)
        new = treedef.unflatten(runner.as_array(x) if type(x) is list else x for x in parts)
    new = jax.tree.map(runner.as_array, new)
    check_carry("Collector", name, given, new)
    return jax.tree.leaves(new)


def _step_arguments(carry: Carry, inputs: Inputs) -> Callable[[], tuple[Any, ...]]:
    def arguments() -> tuple[Any, ...]:
        obs, ids, bits = inputs()
        return carry.get(ids), obs, bits

    return arguments


def _cast(leaf: np.ndarray, column: tuple[str, np.dtype]) -> np.ndarray:
    name, dtype = column
    if leaf.dtype == dtype or dtype.kind not in "biu":
        return leaf
    fix = "The first step of the collector's policy set that dtype. Make it return a wider one."
    return to_stored(f"Collector: the policy's {name}", leaf, dtype, fix)


def following_seed(seed: int | None) -> int:
    """Returns a seed far from `seed` and from those before it, so that no env gets one twice."""
    if seed is None:
        return int(np.random.default_rng().integers(_NUM_SEEDS))
    return (seed + _SEED_STRIDE) % _NUM_SEEDS


class KeyStream:
    """Generates the data of one key per step with NumPy, which saves a `split` on the device."""

    def __init__(self, seed: int | None, stream: int):
        self._shape = jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0))).shape
        # The spawn key separates this stream from that of an env with the same seed.
        self._rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream,)))
        self._upcoming: list[np.ndarray] = []

    def peek(self) -> np.ndarray:
        """Returns the key data that `take` will return next."""
        if not self._upcoming:
            size = (_KEYS_PER_BATCH, *self._shape)
            self._upcoming = list(self._rng.integers(2**32, size=size, dtype=np.uint32)[::-1])
        return self._upcoming[-1]

    def take(self) -> np.ndarray:
        """Returns the next key's data."""
        if not self._upcoming:
            self.peek()
        return self._upcoming.pop()
