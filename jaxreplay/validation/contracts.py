"""Checks of what the methods of a sampler or a view return, since users write their own."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp

from jaxreplay.records import Index, PyTree


class Contract(NamedTuple):
    """Checks what one method of a sampler or a view returned, in the public call `where`."""

    where: str
    owner: Any
    method: str

    def check_rows(self, shape: tuple[int, ...], **arrays: Any) -> None:
        """Raises unless each of the arrays has this shape."""
        for name, array in arrays.items():
            with self._blaming(f"{name} as {_types(array)}", f"an array of shape {shape}"):
                chex.assert_shape([array], shape)

    def check_draw(self, draw: Any, batch_size: int) -> None:
        """Raises unless it is a `Draw` of `batch_size` rows."""
        if not isinstance(getattr(draw, "index", None), Index):
            wanted = "rp.custom.Draw(index, probability), with an rp.Index from the pool"
            raise self._broken(f"a {type(draw).__name__} of {_types(draw)}", wanted)
        rows = {"index.env": draw.index.env, "index.position": draw.index.position}
        self.check_rows((batch_size,), **rows, probability=draw.probability)
        if draw.mass is not None:
            self.check_rows((), mass=jnp.asarray(draw.mass))

    def check_data_and_valid(self, result: Any, shape: tuple[int, ...]) -> tuple[PyTree, Any]:
        """Returns a view's data and which rows are valid, where a scalar array stands for all."""
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise self._broken(_types(result), "a pair: the data, and which rows are valid")
        data, valid = result
        valid = jnp.broadcast_to(valid, shape) if getattr(valid, "shape", None) == () else valid
        self.check_rows(shape, valid=valid)
        return data, valid

    def check_envs_lead(self, one_env: PyTree, state: PyTree, num_envs: int) -> None:
        """Raises unless `state` is `num_envs` times `one_env` along each leaf's first axis."""
        came = f"{_types(state)} for {num_envs} envs"
        wanted = "arrays of numbers, with the envs along their first axis, such as [num_envs, ...]"
        with self._blaming(came, wanted):
            tiled = jax.tree.map(lambda x: jnp.asarray(x).repeat(num_envs, 0), one_env)
            chex.assert_trees_all_equal_shapes_and_dtypes(state, tiled)
        if any(jnp.issubdtype(x.dtype, jax.dtypes.prng_key) for x in jax.tree.leaves(state)):
            raise self._broken(came, wanted)

    def check_like(self, returned: PyTree, state: PyTree) -> PyTree:
        """Returns the state that a hook gave, if it has the shapes and dtypes of the old one."""
        with self._blaming(_types(returned), f"the state, as {_types(state)}"):
            chex.assert_trees_all_equal_shapes_and_dtypes(returned, state)
        return returned

    @contextlib.contextmanager
    def _blaming(self, came: str, wanted: str) -> Iterator[None]:
        try:
            yield
        except (AssertionError, AttributeError, TypeError, ValueError) as error:
            raise self._broken(came, wanted) from error

    def _broken(self, came: str, wanted: str) -> ValueError:
        return ValueError(
            f"{self.where}: {type(self.owner).__name__}.{self.method} returned {came}, but must "
            f"return {wanted}."
        )


def _types(tree: PyTree) -> str:
    """Such as `float32[4, 8]`, for each leaf."""
    names = [
        f"{x.dtype}{list(x.shape)}" if hasattr(x, "dtype") else repr(x)
        for x in jax.tree.leaves(tree)
    ]
    return ", ".join(names) or "None"
