"""The ways to run a user's policy or critic: as it is, or in one program with its key."""

import abc
import contextlib
import functools
import hashlib
import operator
import pickle
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.host.spaces import Leaves
from jaxreplay.policies.params import StaticParams, split_params, tracing_explained, with_fresh_rngs
from jaxreplay.policies.uniform import RandomPolicy
from jaxreplay.records import PyTree

Body: TypeAlias = Callable[["Runner", PyTree, Leaves, Leaves, jax.Array], list[Any]]
"""`body(runner, params, carry, obs, key)` calls the runner's function, and checks its outputs."""

Step: TypeAlias = Callable[[Leaves, list[Any], np.ndarray], list[Any]]
"""`step(carry, obs, bits)`: a body that has its `params`, and takes a key's bits."""

Arguments: TypeAlias = Callable[[], tuple[Any, ...]]
"""Gives the arguments of a step's next call."""

MakeRunner: TypeAlias = Callable[[str, Any, Body], "Runner"]

_MOST_COMPILATIONS = 8

_key_from_bits = jax.jit(jax.random.wrap_key_data)


class Runner(abc.ABC):
    """Runs one function.

    Attributes:
        is_compiled: Its steps run none of the user's Python, which might never end.
        is_plain: The latest step calls the function as it is: on NumPy observations, and on
            `params` that it may change.
    """

    is_plain = False

    def __init__(self, who: str, function: Any, body: Body):
        self.who, self.function, self._body = who, function, body
        self.is_compiled = _is_jitted(function)

    @abc.abstractmethod
    def bind(self, params: PyTree, inputs: Arguments) -> Step:
        """The step for these `params`."""

    def bind_changing(self, params: PyTree, inputs: Arguments) -> Step:
        """The same, for `params` that another function may change between two steps."""
        return self.bind(params, inputs)

    @abc.abstractmethod
    def rehearse(self, params: PyTree, inputs: Arguments) -> None:
        """Runs the body once, so that it sees what the function returns."""

    def as_array(self, leaf: Any) -> Any:
        """A leaf that the function returned, as an array."""
        return jnp.asarray(leaf)

    def as_arrays(self, name: str, tree: PyTree, batch_size: int) -> PyTree:
        """The same for a pytree whose structure nothing declares. A list of numbers is an array."""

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


class Unjitted(Runner):
    """Calls the function on copies of the NumPy arrays, which it is free to change."""

    is_plain = True
    _rehearsed: tuple[list[Any], bytes, list[Any]] | None = None

    def bind(self, params: PyTree, inputs: Arguments) -> Step:
        return functools.partial(self._step, params)

    def rehearse(self, params: PyTree, inputs: Arguments) -> None:
        # The result serves the step that follows, so a scripted policy loses none of its moves.
        carry, obs, bits = inputs()
        outputs = self._step(params, carry, obs, bits)  # It may advance a stream in `params`.
        self._rehearsed = [obs, bits, *jax.tree.leaves(params)], _digest(params), outputs

    def as_array(self, leaf: Any) -> Any:
        if isinstance(leaf, jax.Array):
            return leaf
        array = np.array(_without_torch(leaf))
        if array.dtype.kind in "OSU":
            raise TypeError(
                f"Collector: the {self.who} returned {leaf!r}, but only numbers and arrays of "
                "them can be stored. Leave it out, or encode it."
            )
        return array

    def _step(self, params: PyTree, carry: Leaves, obs: Leaves, bits: np.ndarray) -> list[Any]:
        if self._rehearsed is not None:
            (arguments, digest, outputs), self._rehearsed = self._rehearsed, None
            now = [obs, bits, *jax.tree.leaves(params)]
            is_same = len(now) == len(arguments) and all(map(_is_same, now, arguments))
            if is_same and _digest(params) == digest:
                return outputs
        carry, obs = ([leaf.copy() for leaf in leaves] for leaves in (carry, obs))
        return self._body(self, params, carry, obs, _key_from_bits(bits))


class Jitted(Runner):
    """Compiles the function once for each structure of `params`.

    No trace is shared between runners, as what the function closes over may have changed.
    """

    def __init__(self, who: str, function: Any, body: Body):
        super().__init__(who, function, body)
        self._jitted_for = functools.lru_cache(_MOST_COMPILATIONS)(
            lambda static: jax.jit(functools.partial(self._traced_body, static))
        )
        self._checked: Any = None
        self._traces_fields = self.is_compiled = True

    def bind(self, params: PyTree, inputs: Arguments) -> Step:
        traced, static = split_params("Collector", params, self._traces_fields)
        if (step := self._jitted_for(static)) is not self._checked:
            try:
                with tracing_explained("Collector", self.who):
                    step.trace(traced, *inputs())
            except Exception:
                if split_params("Collector", params)[1] == static:
                    raise
                # An Equinox module branches on a number, or sizes an array by it.
                self._traces_fields = False
                return self.bind(params, inputs)
            self._checked = step
        return functools.partial(step, traced)

    def rehearse(self, params: PyTree, inputs: Arguments) -> None:
        self.bind(params, inputs)

    def _params_at(self, params: PyTree, key: jax.Array) -> PyTree:
        return with_fresh_rngs(params, key)

    def _traced_body(
        self, static: StaticParams, traced: list[Any], carry: Leaves, obs: Leaves, bits: jax.Array
    ) -> list[Any]:
        key = jax.random.wrap_key_data(bits)
        return self._body(self, self._params_at(static.merge(traced), key), carry, obs, key)


class _JittedWithOwnRngs(Jitted):
    """Leaves the NNX streams in `params` alone, as a plain call does."""

    def _params_at(self, params: PyTree, key: jax.Array) -> PyTree:
        return params


class Inlined(Runner):
    """Runs a function that its author has jitted, with the results of `Unjitted`.

    Compiling it again freezes nothing more. It saves each step a dispatch for the key, the
    flattening of `params` and the checks. Where that would change a result, as with static
    arguments or an NNX module that changes, the function is called as it is.
    """

    def __init__(self, who: str, function: Any, body: Body):
        super().__init__(who, function, body)
        pure = _without_updates(function.__wrapped__) if _is_nnx_jitted(function) else function
        self._fast = _JittedWithOwnRngs(who, pure, body)
        self._plain = Unjitted(who, function, body)
        self._plain_for: set[Any] = set()
        self._reads_params = not isinstance(function, RandomPolicy)

    def bind(self, params: PyTree, inputs: Arguments) -> Step:
        step = self._inlined(params, inputs)
        self.is_plain = step is None
        return step or self._plain.bind(params, inputs)

    def bind_changing(self, params: PyTree, inputs: Arguments) -> Step:
        self.is_plain = True
        return self._plain.bind(params, inputs)

    def rehearse(self, params: PyTree, inputs: Arguments) -> None:
        if self._inlined(params, inputs) is None:
            self._plain.rehearse(params, inputs)

    def _inlined(self, params: PyTree, inputs: Arguments) -> Step | None:
        if self._plain_for and jax.tree.structure(params) in self._plain_for:
            return None
        try:
            return self._fast.bind(params if self._reads_params else None, inputs)
        except Exception:  # If the function is at fault, the plain call says so.
            self._plain_for.add(jax.tree.structure(params))
            return None


def unjitted_or_inlined(who: str, function: Any, body: Body) -> Runner:
    """The quickest runner that freezes nothing."""
    return (Inlined if _is_jitted(function) else Unjitted)(who, function, body)


def _is_jitted(function: Any) -> bool:
    return type(function) in (type(_key_from_bits), RandomPolicy) or _is_nnx_jitted(function)


def _is_nnx_jitted(function: Any) -> bool:
    kind = type(function)
    return kind.__module__.startswith("flax.nnx") and kind.__name__.endswith("JitWrapped")


def _without_updates(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, but it raises if it changes its arguments, which `nnx.jit` would write back."""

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


def _without_torch(leaf: Any) -> Any:
    if type(leaf) is list:
        return list(map(_without_torch, leaf))
    return leaf.detach().cpu().numpy() if hasattr(leaf, "detach") else leaf


def _digest(params: PyTree) -> bytes:
    """Changes when a leaf is changed in place, as a NumPy array or a torch module may be."""
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(params):
        if not isinstance(leaf, jax.Array):
            with contextlib.suppress(Exception):  # What does not pickle is known by its identity.
                digest.update(pickle.dumps(leaf))
    return digest.digest()


def _is_same(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) in (int, float) and first == second)
