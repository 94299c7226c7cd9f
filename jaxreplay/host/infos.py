"""Reading infos, which are a vector env's dict of arrays or a list of one dict per env."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from jaxreplay.host.spaces import Leaves, convert, stored_dtype

InfoKeys: TypeAlias = Sequence[str] | Mapping[str, Any]


def step_info(info: Any, row: int, batch_size: int) -> dict[Any, Any]:
    """The info of the step that one env took, even if it has since been reset."""
    if isinstance(info, list):
        return dict(info[row].get("final_info", info[row]))
    if "final_info" in info and info["_final_info"][row]:
        info = info["final_info"]
    return _row(info, row, batch_size)


def _row(info: Mapping[Any, Any], row: int, batch_size: int) -> dict[Any, Any]:
    picked = {}
    for key, value in info.items():
        is_mask = isinstance(key, str) and key.startswith("_") and key[1:] in info
        present = info.get(f"_{key}")
        if is_mask or key == "final_obs" or (present is not None and not present[row]):
            continue
        if isinstance(value, Mapping):
            picked[key] = _row(value, row, batch_size)
        elif isinstance(value, np.ndarray) and value.shape[:1] == (batch_size,):
            picked[key] = value[row].copy() if value.ndim > 1 else value[row]
        else:
            picked[key] = value
    return picked


class InfoColumns:
    """The info keys that go into `extras`, each as an array `[B, ...]` or `[B, agents, ...]`."""

    def __init__(self, keys: InfoKeys, info: Any, batch_size: int, agents: Sequence[Any] | None):
        self._batch_size, self._agents = batch_size, agents
        if not isinstance(keys, Mapping):
            names = [keys] if isinstance(keys, str) else keys
            keys = {key: self._infer_default(key, info) for key in names}
        self._defaults = {}
        for key, default in keys.items():
            array = np.asarray(default)
            if array.dtype.kind not in "biuf":
                raise TypeError(
                    f"Collector: info_keys[{key!r}] is {default!r}, but only numbers and arrays "
                    "of them can be stored. Read other infos from collector.infos."
                )
            self._defaults[key] = array.astype(stored_dtype(array.dtype))

    def examples(self) -> dict[str, np.ndarray]:
        """One env's default for each key, in the order of `read`."""
        agents = () if self._agents is None else (len(self._agents),)
        return {key: np.broadcast_to(x, agents + x.shape) for key, x in self._defaults.items()}

    def read(self, info: Any) -> Leaves:
        """One step's values, with the default where an env did not give the key."""
        return [self._column(info, key, default) for key, default in self._defaults.items()]

    def _column(self, info: Any, key: str, default: np.ndarray) -> np.ndarray:
        name = f"info[{key!r}]"
        if isinstance(info, list):
            return np.array(
                [self._of_env(step_info(info, i, len(info)), key) for i in range(len(info))]
            )
        column = np.repeat(default[None], self._batch_size, axis=0)
        reset = info.get("_final_info", np.zeros(self._batch_size, bool))
        for part, rows in (info, ~reset), (info.get("final_info", {}), reset):
            if key in part and (rows := rows & part.get(f"_{key}", True)).any():
                values = np.asarray(part[key])[rows]
                # Gymnasium keeps values of types that it does not know in object arrays.
                values = values.tolist() if values.dtype == object else values
                column[rows] = convert(values, (len(values), *default.shape), default.dtype, name)
        return column

    def _of_env(self, info: Mapping[Any, Any], key: str) -> np.ndarray:
        default = self._defaults[key]
        values = [
            convert(part.get(key, default), default.shape, default.dtype, f"info[{key!r}]")
            for part in self._parts(info)
        ]
        return values[0] if self._agents is None else np.array(values)

    def _parts(self, info: Mapping[Any, Any]) -> list[Mapping[Any, Any]]:
        return [info] if self._agents is None else [info.get(a, {}) for a in self._agents]

    def _infer_default(self, key: str, info: Any) -> Any:
        rows = range(self._batch_size)
        parts = [part for i in rows for part in self._parts(step_info(info, i, len(rows)))]
        for part in parts:
            if key in part:
                value = np.asarray(part[key])
                return np.zeros_like(value) if value.dtype.kind in "biuf" else part[key]
        raise ValueError(
            f"Collector: info_keys names {key!r}, but the info of a reset has only "
            f"{list(parts[0])}, so its shape is unknown. Give its value for steps that lack it: "
            f"info_keys={{{key!r}: 0.0}}."
        )
