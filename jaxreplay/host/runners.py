"""The two ways to run a user's policy or critic: jitted, or as it is."""

import abc
import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.host.programs import compiled_for
from jaxreplay.host.spaces import Leaves
from jaxreplay.policies.params import StaticParams, split_params, with_fresh_rngs
from jaxreplay.policies.tracing import jit_checked
from jaxreplay.records import PyTree

Body: TypeAlias = Callable[["Runner", PyTree, Leaves, Leaves, jax.Array], list[Any]]
"""`body(runner, params, carry, obs, key)` calls the runner's function, and checks its outputs."""

Step: TypeAlias = Callable[[Leaves, Leaves, np.ndarray], list[Any]]
"""`step(carry, obs, bits)`: a body that has its `params`, and takes a key's bits."""

_MOST_COMPILATIONS = 8

_key_from_bits = jax.jit(jax.random.wrap_key_data)


class Runner(abc.ABC):
    """Runs one function. No trace is shared between runners, as any function may have changed."""

    def __init__(self, who: str, function: Any, body: Body):
        self.who, self.function, self._body = who, function, body

    @abc.abstractmethod
    def bind(self, params: PyTree, inputs: Callable[[], tuple[Any, ...]]) -> Step:
        """The step for these `params`. `inputs` gives the arguments of its next call."""

    @abc.abstractmethod
    def rehearse(self, params: PyTree, inputs: Callable[[], tuple[Any, ...]]) -> None:
        """Runs the body once, so that it sees what the function returns."""

    @abc.abstractmethod
    def as_array(self, leaf: Any) -> Any:
        """A leaf that the function returned, as an array."""


class Jitted(Runner):
    """Compiles the function once for each structure of `params`."""

    def __init__(self, who: str, function: Any, body: Body):
        super().__init__(who, function, body)
        self._compiled: dict[StaticParams, Any] = {}
        self._traces_fields = True

    def bind(self, params: PyTree, inputs: Callable[[], tuple[Any, ...]]) -> Step:
        step, traced = self._jitted(params, inputs)
        return functools.partial(step, traced)

    def rehearse(self, params: PyTree, inputs: Callable[[], tuple[Any, ...]]) -> None:
        self._jitted(params, inputs)

    def _jitted(
        self, params: PyTree, inputs: Callable[[], tuple[Any, ...]]
    ) -> tuple[Any, list[Any]]:
        """The jitted body, and the leaves of `params` that are its first argument."""
        traced, static = split_params("Collector", params, self._traces_fields)
        if (step := self._compiled.get(static)) is None:
            body = functools.partial(self._traced_body, static)
            try:
                step = jit_checked(
                    "Collector", self.who, self.function, params, body, traced, *inputs()
                )
            except Exception:
                if split_params("Collector", params)[1] == static:
                    raise
            if step is None:  # An Equinox module branches on a number, or sizes an array by it.
                self._traces_fields = False
                return self._jitted(params, inputs)
            if len(self._compiled) == _MOST_COMPILATIONS:
                del self._compiled[next(iter(self._compiled))]
            self._compiled[static] = step
        return step, traced

    def as_array(self, leaf: Any) -> Any:
        return jnp.asarray(leaf)

    def _traced_body(
        self, static: StaticParams, traced: list[Any], carry: Leaves, obs: Leaves, bits: jax.Array
    ) -> list[Any]:
        key = jax.random.wrap_key_data(bits)
        return self._body(self, with_fresh_rngs(static.merge(traced), key), carry, obs, key)


class JittedForFixedParams(Jitted):
    """For `params` that are bound once. It reuses an earlier compilation of its program."""

    def bind(self, params: PyTree, inputs: Callable[[], tuple[Any, ...]]) -> Step:
        step, traced = self._jitted(params, inputs)
        return functools.partial(compiled_for(step, traced, *inputs()), traced)


class Unjitted(Runner):
    """Calls the function on copies of the NumPy arrays, which it is free to change."""

    _rehearsed: tuple[list[Any], list[Any]] | None = None

    def bind(self, params: PyTree, inputs: Callable[[], tuple[Any, ...]]) -> Step:
        return functools.partial(self._step, params)

    def rehearse(self, params: PyTree, inputs: Callable[[], tuple[Any, ...]]) -> None:
        # The result serves the step that follows, so a scripted policy loses none of its moves.
        carry, obs, bits = inputs()
        outputs = self._step(params, carry, obs, bits)  # It may advance a stream in `params`.
        self._rehearsed = [obs, bits, *jax.tree.leaves(params)], outputs

    def as_array(self, leaf: Any) -> Any:
        if isinstance(leaf, jax.Array):
            return leaf
        array = np.array(leaf.detach().cpu().numpy() if hasattr(leaf, "detach") else leaf)
        if array.dtype.kind in "OSU":
            raise TypeError(
                f"Collector: the {self.who} returned {leaf!r}, but only numbers and arrays of "
                "them can be stored. Leave it out, or encode it."
            )
        return array

    def _step(self, params: PyTree, carry: Leaves, obs: Leaves, bits: np.ndarray) -> list[Any]:
        if self._rehearsed is not None:
            (arguments, outputs), self._rehearsed = self._rehearsed, None
            now = [obs, bits, *jax.tree.leaves(params)]
            if len(now) == len(arguments) and all(map(_is_same, now, arguments)):
                return outputs
        carry, obs = ([leaf.copy() for leaf in leaves] for leaves in (carry, obs))
        return self._body(self, params, carry, obs, _key_from_bits(bits))


def _is_same(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) in (int, float) and first == second)
