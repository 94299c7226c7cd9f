"""The structure, shapes and dtypes that records must have, checked and taken from the example."""

import contextlib
import functools
import math
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.records import PyTree, Trajectory, Transition

FLAGS = ("terminated", "truncated", "active")


@dataclass(frozen=True)
class Leaf:
    """One array of a record, without batch axes."""

    keys: tuple[Any, ...]
    path: str
    shape: tuple[int, ...]
    dtype: np.dtype
    is_flag: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def plain_keys(path: tuple[Any, ...]) -> tuple[Any, ...]:
    """A key path as bare names and numbers, so that a dict's key can name a class's field."""
    return tuple(getattr(k, "key", getattr(k, "name", getattr(k, "idx", k))) for k in path)


def ordered_like(like: PyTree, tree: PyTree) -> PyTree:
    """`tree`, with its dicts' keys in the order of `like`'s. JAX heeds an `OrderedDict`'s order."""

    def reorder(model: Any, node: Any) -> Any:
        if not (is_dict(model) and is_dict(node) and model.keys() == node.keys()):
            return node
        return type(model)((key, ordered_like(model[key], node[key])) for key in model)

    def is_dict(node: Any) -> bool:
        return type(node) in (dict, OrderedDict)

    with contextlib.suppress(ValueError, TypeError):  # The caller names other differences.
        return jax.tree.map(reorder, like, tree, is_leaf=lambda x: x is None or is_dict(x))
    return tree


@dataclass(frozen=True)
class Schema:
    """The structure, shapes and dtypes of one record."""

    structure: Any
    leaves: tuple[Leaf, ...]
    episodic: bool
    """Whether the records are `Transition`s."""

    @classmethod
    def of(cls, example: PyTree, plain: bool = False) -> "Schema":
        """With `plain`, a `Transition` or a `Trajectory` is a pytree like any other."""
        if isinstance(example, Trajectory) and not plain:
            example = example.transitions()
        if episodic := isinstance(example, Transition) and not plain:
            example = example.replace(next_obs=ordered_like(example.obs, example.next_obs))
        pairs, structure = jax.tree.flatten_with_path(example)
        if not pairs:
            raise ValueError("init: the example holds no arrays. Pass one record to be stored.")
        schema = cls(structure, tuple(_checked_leaf(*pair, episodic) for pair in pairs), episodic)
        if episodic:
            _check_transition(schema.example())
        return schema

    def example(self) -> PyTree:
        """The record as `ShapeDtypeStruct`s."""
        return self.structure.unflatten(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in self.leaves)

    @functools.cached_property
    def nbytes(self) -> int:
        """Of one record."""
        return sum(leaf.size * leaf.dtype.itemsize for leaf in self.leaves)

    @functools.cached_property
    def lacks_next_obs(self) -> bool:
        """Whether the records are `Transition`s whose `next_obs` is None."""
        return self.episodic and not self.under("next_obs")

    def under(self, field: str) -> tuple[int, ...]:
        """The numbers of the leaves in one field of a `Transition`."""
        return tuple(i for i, x in enumerate(self.leaves) if self.episodic and x.keys[0] == field)

    def field(self, where: str, keys: tuple[Any, ...]) -> PyTree:
        """The part of a record that `keys` lead to, with its leaves' numbers. It may raise."""
        if keys[:1] == ("next_obs",):
            advice = 'Use "obs" of the following step, which an episode\'s last does not have.'
            self.require_next_obs(f'{where}: the field "next_obs"', advice)
        parts = jax.tree.leaves_with_path(
            self.structure.unflatten(range(len(self.leaves))),
            is_leaf=lambda path, _: plain_keys(path) == keys,
            is_leaf_takes_path=True,
        )
        for path, part in parts:
            if plain_keys(path) == keys and jax.tree.leaves(part):
                return part
        prefixes = {x.keys[:k] for x in self.leaves for k in range(len(x.keys) + 1)}
        depth = max(k for k in range(len(keys)) if keys[:k] in prefixes)
        below = (x.keys[depth : depth + 1] for x in self.leaves if x.keys[:depth] == keys[:depth])
        known = [key for (key,) in dict.fromkeys(filter(None, below))]
        parent = "record" + "".join(f"[{key!r}]" for key in keys[:depth])
        raise ValueError(
            f"{where}: {parent} has no field {keys[depth]!r}. "
            + (f"Its fields are {', '.join(map(repr, known))}." if known else "It is one array.")
        )

    def require_episodes(self, what: str) -> None:
        """Raises for plain records, naming `what` needs episodes."""
        if not self.episodic:
            raise ValueError(
                f"{what} needs episodes, but this buffer stores plain records. "
                "Give init() an rp.Transition as the example."
            )

    def require_next_obs(self, what: str, advice: str = "") -> None:
        """Raises for steps without `next_obs`, naming `what` needs an episode's last one."""
        if self.lacks_next_obs:
            raise ValueError(
                f"{what} needs each episode's final observation, but this buffer's steps have no "
                f"next_obs. {advice or 'Give init() a Transition that has one.'}"
            )

    def require_representable(self, where: str) -> None:
        """Raises for a 64-bit leaf while JAX's 64-bit mode is off, which would misread it."""
        for leaf in self.leaves:
            if jax.dtypes.canonicalize_dtype(leaf.dtype) != leaf.dtype:
                raise ValueError(
                    f"{where}: record{leaf.path} is stored as {leaf.dtype}, but jax_enable_x64 is "
                    "off. Turn it on for this call, as it was for init()."
                )


def _checked_leaf(key_path: tuple[Any, ...], value: Any, episodic: bool) -> Leaf:
    keys, path = plain_keys(key_path), jax.tree_util.keystr(key_path)
    if not hasattr(value, "dtype"):
        value = np.asarray(value)
    if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        raise TypeError(f"init: example{path} is a PRNG key. Store jax.random.key_data(key).")
    if not any(jnp.issubdtype(value.dtype, k) for k in (jnp.bool_, jnp.integer, jnp.floating)):
        raise TypeError(
            f"init: example{path} has dtype {value.dtype}, but a buffer stores bools, integers "
            "and real floats. Encode it as numbers, or leave it out."
        )
    info: Any = jnp.finfo if jnp.issubdtype(value.dtype, jnp.floating) else jnp.iinfo
    if value.dtype != bool and info(value.dtype).bits < 8:
        raise TypeError(
            f"init: example{path} has dtype {value.dtype}, but a buffer stores numbers of 8 bits "
            "or more. Cast it to such a dtype."
        )
    is_flag = episodic and keys[0] in FLAGS
    dtype = bool if is_flag else jax.dtypes.canonicalize_dtype(value.dtype)
    return Leaf(keys, path, tuple(value.shape), np.dtype(dtype), is_flag)


def _check_transition(example: Transition) -> None:
    for name in ("reward", *FLAGS, "env_discount"):
        value = getattr(example, name)
        optional = value is None and name in ("active", "env_discount")
        if not (optional or isinstance(value, jax.ShapeDtypeStruct)):
            raise TypeError(f"init: example.{name} is {value!r}, but must be a single array.")
    for name in ("terminated", "truncated"):
        if shape := getattr(example, name).shape:
            raise ValueError(
                f"init: example.{name} has shape {shape}, but must be one bool, of shape (). "
                "Give init() one step of one env, without time or env axes."
            )
    reward = example.reward.shape
    for name, allowed in (("env_discount", {(), reward}), ("active", {reward})):
        value = getattr(example, name)
        if value is not None and value.shape not in allowed:
            raise ValueError(
                f"init: example.{name} has shape {value.shape}, but with a reward of shape "
                f"{reward} it must have shape {' or '.join(map(str, sorted(allowed)))}."
            )
    if not jax.tree.leaves(example.obs):
        raise ValueError("init: example.obs holds no arrays. Without one, use a plain record.")
    if example.next_obs is None:
        return
    if jax.tree.flatten(example.obs) != jax.tree.flatten(example.next_obs):
        raise ValueError(
            f"init: example.next_obs is {example.next_obs}, but example.obs is {example.obs}. "
            "Give both the same structure, shapes and dtypes, or make next_obs None."
        )
