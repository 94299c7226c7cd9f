"""Reading infos, which are a vector env's dict of arrays or a list of one dict per env."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxreplay.host.spaces import Leaves, convert, stored_dtype

InfoKeys: TypeAlias = Sequence[str] | Mapping[str, Any]
EnvInfos: TypeAlias = Mapping[int, dict[Any, Any]]
"""The infos of a few envs, by their rows in a batch."""


def env_info(info: Any, row: int, batch_size: int) -> dict[Any, Any]:
    """One env's part of a batch's info."""
    if isinstance(info, list):
        return dict(info[row])
    picked = {}
    for key, value in info.items():
        is_mask = isinstance(key, str) and key.startswith("_") and key[1:] in info
        present = info.get(f"_{key}")
        if is_mask or key == "final_obs" or (present is not None and not present[row]):
            continue
        if isinstance(value, Mapping):
            picked[key] = env_info(value, row, batch_size)
        elif isinstance(value, np.ndarray | jax.Array) and value.shape[:1] == (batch_size,):
            value = np.asarray(value)
            picked[key] = value[row].copy() if value.ndim > 1 else value[row]
        else:
            picked[key] = value
    return picked


def copied_info(info: Any) -> Any:
    """One env's info with its own dicts, lists and arrays. Other objects may allow no copy."""
    if type(info) is dict:
        return {key: copied_info(value) for key, value in info.items()}
    if type(info) is list:
        return list(map(copied_info, info))
    return info.copy() if isinstance(info, np.ndarray) else info


class InfoColumns:
    """Some keys of the infos, each as an array `[B, ...]` or `[B, agents, ...]`.

    Args:
        argument: The argument of `Collector` that gave `keys`.
        info: A reset's, which shows the shape and dtype of keys that come with no default.
    """

    def __init__(
        self,
        argument: str,
        keys: InfoKeys,
        info: Any,
        batch_size: int,
        agents: Sequence[Any] | None,
    ):
        self._argument, self._batch_size, self._agents = argument, batch_size, agents
        if not isinstance(keys, Mapping):
            names = [keys] if isinstance(keys, str) else keys
            keys = {key: self._infer_default(key, info) for key in names}
        self._defaults = {}
        for key, default in keys.items():
            array = np.asarray(default)
            if array.dtype.kind not in "biuf":
                raise TypeError(
                    f"Collector: {argument}[{key!r}] is {default!r}, but only numbers and arrays "
                    "of them can be stored. Read other infos from collector.infos."
                )
            self._defaults[key] = array.astype(stored_dtype(array.dtype))

    def examples(self) -> dict[str, np.ndarray]:
        """One env's default for each key, in the order of `read`."""
        agents = () if self._agents is None else (len(self._agents),)
        return {key: np.broadcast_to(x, agents + x.shape) for key, x in self._defaults.items()}

    def read(self, info: Any, instead: EnvInfos, needed: np.ndarray | None = None) -> Leaves:
        """One step's values, with the default where an env did not give the key.

        Args:
            instead: Infos that replace some envs' parts of `info`.
            needed: The envs that must give every key.
        """
        if isinstance(info, list):
            info, instead = {}, {**dict(enumerate(info)), **instead}
        return [self._column(key, info, instead, needed) for key in self._defaults]

    def _column(
        self, key: str, info: Mapping[Any, Any], instead: EnvInfos, needed: np.ndarray | None
    ) -> np.ndarray:
        default, name = self._defaults[key], f"info[{key!r}]"
        agents = () if self._agents is None else (len(self._agents),)
        column = np.full((self._batch_size, *agents, *default.shape), default)
        given = np.full(self._batch_size, key in info) & np.asarray(info.get(f"_{key}", True))
        given[list(instead)] = False
        if given.any():
            values = np.asarray(info[key])[given]
            # Gymnasium keeps values of types that it does not know in object arrays.
            values = values.tolist() if values.dtype == object else values
            column[given] = convert(values, (len(values), *default.shape), default.dtype, name)
        for row, own in instead.items():
            for agent, part in enumerate(self._parts(own)):
                if key in part:
                    given[row] = True
                    place = (row, agent) if agents else (row,)
                    column[place] = convert(part[key], default.shape, default.dtype, name)
        if needed is not None and (needed & ~given).any():
            raise ValueError(
                f"Collector: {self._argument} names {key!r}, but a step's info lacks it. Give its "
                f"value for such steps: {self._argument}={{{key!r}: default}}."
            )
        return column

    def _parts(self, info: Mapping[Any, Any]) -> list[Mapping[Any, Any]]:
        return [info] if self._agents is None else [info.get(a, {}) for a in self._agents]

    def _infer_default(self, key: str, info: Any) -> Any:
        rows = range(self._batch_size)
        parts = [part for i in rows for part in self._parts(env_info(info, i, len(rows)))]
        for part in parts:
            if key in part:
                value = np.asarray(part[key])
                return np.zeros_like(value) if value.dtype.kind in "biuf" else part[key]
        raise ValueError(
            f"Collector: {self._argument} names {key!r}, but the info of a reset has only "
            f"{list(parts[0])}, so its shape is unknown. Give its value for steps that lack it: "
            f"{self._argument}={{{key!r}: 0.0}}."
        )
