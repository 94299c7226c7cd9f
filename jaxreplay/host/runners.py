"""Runs a policy or a critic: as a plain Python call, or compiled into one program."""

import abc
import contextlib
import functools
import hashlib
import operator
import pickle
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.host.spaces import Leaves
from jaxreplay.policies.params import (
    StaticParams,
    explain_tracing_errors,
    split_params,
    with_fresh_rngs,
)
from jaxreplay.policies.uniform import RandomPolicy
from jaxreplay.records import PyTree

Body: TypeAlias = Callable[["Runner", PyTree, Leaves, Leaves, jax.Array], list[Any]]
"""`body(runner, params, carry, obs, key)` calls `runner.call`, and checks what it returns."""

Step: TypeAlias = Callable[[Leaves, list[Any], np.ndarray], list[Any]]
"""`step(carry, obs, key_data)`: a `Body` with its runner and `params` already bound."""

Arguments: TypeAlias = Callable[[], tuple[Any, ...]]
"""Returns the arguments of the next call of a `Step`."""

RunMode: TypeAlias = Literal["plain", "inline", "jit"]
"""What to compile: nothing, only functions that the user has jitted, or every function."""

_MAX_COMPILATIONS = 8

_wrap_key_data = jax.jit(jax.random.wrap_key_data)


def make_runner(mode: RunMode, role: str, function: Any, body: Body) -> "Runner":
    """Returns a runner for `function`, whose `role` is "policy" or "critic"."""
    if mode == "jit":
        return CompiledRunner(role, function, body)
    plain = PlainRunner(role, function, body)
    if mode == "inline" and _is_jitted(function):
        return CompiledRunner(role, function, body, fallback=plain)
    return plain


class Runner(abc.ABC):
    """Runs one of the user's functions.

    Attributes:
        function: The function as the user gave it.
        call: What the body calls: `function`, or an equivalent that can be inlined.
        is_compiled: A step runs none of the user's Python, so it cannot hang there.
        is_plain: The bound step calls the function directly, with NumPy observations and with
            `params` that it may change in place.
    """

    is_plain = False

    def __init__(self, role: str, function: Any, body: Body):
        self.role, self._body = role, body
        self.function = self.call = function
        self.is_compiled = _is_jitted(function)

    @abc.abstractmethod
    def bind(self, params: PyTree, inputs: Arguments, params_may_change: bool = False) -> Step:
        """Returns the step for `params`, which another function may change between two steps."""

    @abc.abstractmethod
    def dry_run(self, params: PyTree, inputs: Arguments) -> None:
        """Runs or traces the body once, so that it learns what the function returns."""

    def as_array(self, leaf: Any) -> Any:
        """Converts a leaf that the function returned to an array."""
        return jnp.asarray(leaf)

    def as_arrays(self, name: str, tree: PyTree, batch_size: int) -> PyTree:
        """Converts a pytree of any structure to arrays. A list of numbers is one array."""

        def convert(node: Any) -> PyTree:
            if type(node) is not list or _holds_numbers(node):
                return self.as_array(node)
            if len(node) == batch_size and not self.is_compiled:
                raise TypeError(
                    f"Collector: {name} holds a list of {batch_size} arrays, which could be a row "
                    "for each env, or separate arrays. Return np.stack(rows), or a tuple."
                )
            return [self.as_arrays(name, item, batch_size) for item in node]

        return jax.tree.map(convert, tree, is_leaf=lambda node: type(node) is list)


class PlainRunner(Runner):
    """Calls the function on copies of the NumPy arrays, which it is free to change."""

    is_plain = True
    _dry_run: tuple[list[Any], bytes, list[Any]] | None = None
    """The arguments of a dry run, the digest of its `params`, and its outputs."""

    def bind(self, params: PyTree, inputs: Arguments, params_may_change: bool = False) -> Step:
        return functools.partial(self._step, params)

    def dry_run(self, params: PyTree, inputs: Arguments) -> None:
        # The next step reuses the outputs, so a scripted policy skips none of its actions.
        carry, obs, key_data = inputs()
        outputs = self._step(params, carry, obs, key_data)  # It may advance an RNG in `params`.
        self._dry_run = [obs, key_data, *jax.tree.leaves(params)], _digest(params), outputs

    def as_array(self, leaf: Any) -> Any:
        if isinstance(leaf, jax.Array):
            return leaf
        array = np.array(_torch_to_numpy(leaf))
        if array.dtype.kind in "OSU":
            raise TypeError(
                f"Collector: the {self.role} returned {leaf!r}, but only numbers and arrays of "
                "them can be stored. Leave it out, or encode it."
            )
        return array

    def _step(self, params: PyTree, carry: Leaves, obs: Leaves, key_data: np.ndarray) -> list[Any]:
        if self._dry_run is not None:
            (arguments, digest, outputs), self._dry_run = self._dry_run, None
            now = [obs, key_data, *jax.tree.leaves(params)]
            is_same = len(now) == len(arguments) and all(map(_is_same, now, arguments))
            if is_same and _digest(params) == digest:
                return outputs
        carry, obs = ([leaf.copy() for leaf in leaves] for leaves in (carry, obs))
        return self._body(self, params, carry, obs, _wrap_key_data(key_data))


class CompiledRunner(Runner):
    """Compiles the whole body, once for each structure of `params`.

    Runners share no trace, because what the function closes over may have changed.

    Args:
        fallback: Given for a function that the user has already jitted. Inlining that saves each
            step a dispatch for the key, the flattening of `params` and the checks, but must not
            change any result. Where it would, as with static arguments or an NNX module that
            updates itself, the fallback runs instead.
    """

    def __init__(self, role: str, function: Any, body: Body, fallback: PlainRunner | None = None):
        super().__init__(role, function, body)
        self._fallback = fallback
        if fallback and _is_nnx_jitted(function):
            self.call = _refusing_updates(function.__wrapped__)
        self._ignores_params = fallback is not None and isinstance(function, RandomPolicy)
        self._untraceable: set[Any] = set()  # The structures of `params` that need the fallback.
        self._jitted_for = functools.lru_cache(_MAX_COMPILATIONS)(
            lambda static: jax.jit(functools.partial(self._traced_body, static))
        )
        self._last_traced: Any = None
        self._traces_fields = self.is_compiled = True

    def bind(self, params: PyTree, inputs: Arguments, params_may_change: bool = False) -> Step:
        if self._fallback is None:
            return self._compile(params, inputs)
        step = None if params_may_change else self._try_to_compile(params, inputs)
        self.is_plain = step is None
        return step or self._fallback.bind(params, inputs)

    def dry_run(self, params: PyTree, inputs: Arguments) -> None:
        if self._fallback is None:
            self._compile(params, inputs)
        elif self._try_to_compile(params, inputs) is None:
            self._fallback.dry_run(params, inputs)

    def _try_to_compile(self, params: PyTree, inputs: Arguments) -> Step | None:
        if self._untraceable and jax.tree.structure(params) in self._untraceable:
            return None
        try:
            return self._compile(None if self._ignores_params else params, inputs)
        except Exception:  # If the function itself is at fault, the plain call raises again.
            self._untraceable.add(jax.tree.structure(params))
            return None

    def _compile(self, params: PyTree, inputs: Arguments) -> Step:
        traced, static = split_params("Collector", params, self._traces_fields)
        if (step := self._jitted_for(static)) is not self._last_traced:
            try:
                with explain_tracing_errors("Collector", self.role):
                    step.trace(traced, *inputs())
            except Exception:
                if split_params("Collector", params)[1] == static:
                    raise
                # An Equinox module branches on a number, or sizes an array by it.
                self._traces_fields = False
                return self._compile(params, inputs)
            self._last_traced = step
        return functools.partial(step, traced)

    def _traced_body(
        self, static: StaticParams, traced: list[Any], carry: Leaves, obs: Leaves, key_data: Any
    ) -> list[Any]:
        params, key = static.merge(traced), jax.random.wrap_key_data(key_data)
        if self._fallback is None:  # An inlined function sees its NNX streams as a plain call does.
            params = with_fresh_rngs(params, key)
        return self._body(self, params, carry, obs, key)


def _is_jitted(function: Any) -> bool:
    return type(function) in (type(_wrap_key_data), RandomPolicy) or _is_nnx_jitted(function)


def _is_nnx_jitted(function: Any) -> bool:
    kind = type(function)
    return kind.__module__.startswith("flax.nnx") and kind.__name__.endswith("JitWrapped")


def _refusing_updates(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `function` to raise if it changes its arguments, which `nnx.jit` would write back."""

    def checked(*args: Any) -> Any:
        structure: Any
        before, structure = jax.tree.flatten(args)
        result = function(*args)
        after, new_structure = jax.tree.flatten(args)
        if structure != new_structure or not all(map(operator.is_, before, after)):
            raise TypeError("The function changes its arguments.")
        return result

    return checked


def _holds_numbers(node: Any) -> bool:
    """Whether `node` is one number, or a list of numbers or of such lists."""
    if type(node) is list:
        return bool(node) and all(map(_holds_numbers, node))
    return isinstance(node, int | float | complex) or getattr(node, "shape", None) == ()


def _torch_to_numpy(leaf: Any) -> Any:
    if type(leaf) is list:
        return list(map(_torch_to_numpy, leaf))
    return leaf.detach().cpu().numpy() if hasattr(leaf, "detach") else leaf


def _digest(params: PyTree) -> bytes:
    """Hashes the leaves that can be changed in place, such as NumPy arrays and torch modules."""
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(params):
        if not isinstance(leaf, jax.Array):
            with contextlib.suppress(Exception):  # If it cannot be pickled, identity decides.
                digest.update(pickle.dumps(leaf))
    return digest.digest()


def _is_same(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) in (int, float) and first == second)
