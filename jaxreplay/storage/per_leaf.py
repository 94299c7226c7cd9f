"""Settings that are given once for a whole observation, or for each of its leaves."""

from typing import Any, NamedTuple

import jax

from jaxreplay.records import PyTree
from jaxreplay.validation.schema import ordered_like


class PerLeafSetting(NamedTuple):
    """An argument of `Buffer`: one `kind`, or a pytree like `obs` with one or None per leaf."""

    name: str
    kind: type
    example: str

    def flatten(self, setting: PyTree) -> tuple[tuple[Any, ...], Any]:
        """The setting as hashable leaves and structure."""
        leaves, structure = jax.tree.flatten(setting, is_leaf=lambda x: x is None)
        if not all(leaf is None or isinstance(leaf, self.kind) for leaf in leaves):
            kind = self.kind.__name__
            raise TypeError(
                f"Buffer: {self.name} is {setting!r}, but must be a {kind}, or a pytree like "
                f"obs with a {kind} or None for each leaf, such as {self.example}."
            )
        return tuple(leaves), structure

    def per_leaf(self, setting: PyTree, obs: PyTree) -> tuple[Any, ...]:
        """The value or None for each leaf of `obs`. A value covers the subtree below it."""
        values, structure = self.flatten(setting)
        numbers = jax.tree.unflatten(jax.tree.structure(obs), range(len(jax.tree.leaves(obs))))
        try:
            subtrees = structure.flatten_up_to(ordered_like(setting, numbers))
        except ValueError as error:
            raise ValueError(
                f"init: {self.name} has the structure {structure}, but example.obs has "
                f"{jax.tree.structure(obs)}. Give a {self.kind.__name__} or None for each of its "
                "entries."
            ) from error
        pairs = zip(values, subtrees, strict=True)
        found = {i: value for value, tree in pairs for i in jax.tree.leaves(tree)}
        return tuple(found[i] for i in sorted(found))
