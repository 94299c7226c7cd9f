"""Observations that include keys of the info, such as an action mask."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxreplay.host.envs.base import EnvSource, ResetResult, StepResult
from jaxreplay.host.infos import InfoColumns, InfoKeys
from jaxreplay.host.spaces import Leaves, SpaceLayout, Spec


class InfoObservations(EnvSource):
    """Wraps a source, so that it observes `{"observation": obs, key: info[key]}`.

    A multi-agent observation is such a dict already, and gains the keys that it lacks.
    """

    def __init__(self, source: EnvSource, keys: InfoKeys):
        self._source, self._keys = source, [keys] if isinstance(keys, str) else keys
        self.num_envs, self.batch_size = source.num_envs, source.batch_size
        self.agents, self.optional_fields = source.agents, source.optional_fields
        self._columns: InfoColumns | None = None

    def reset(self, seed: int | None) -> ResetResult:
        return self._observed(self._source.reset(seed))

    def recover(self) -> ResetResult:
        return self._observed(self._source.recover())

    def step(self, action: Leaves) -> StepResult:
        step = self._source.step(action)
        # Nothing is read after a termination, and many envs give no mask there.
        ended = step.terminated
        obs = next_obs = self._joined(step.next_obs, step.info, step.final_infos, ~ended)
        if step.obs is not step.next_obs:
            obs = self._joined(step.obs, step.info, step.reset_infos, np.ones_like(ended))
        return step._replace(obs=obs, next_obs=next_obs)

    def can_reset(self) -> bool:
        return self._source.can_reset()

    def fixed_seed(self) -> int | None:
        return self._source.fixed_seed()

    def close(self) -> None:
        self._source.close()

    def abort(self) -> None:
        self._source.abort()

    def _observed(self, start: ResetResult) -> ResetResult:
        if self._columns is None:
            self._lay_out(start.info)
        # A pool that plays on after an error may have just ended an episode.
        needed = np.full(self.batch_size, start.ids is None)
        return start._replace(obs=self._joined(start.obs, start.info, {}, needed))

    def _lay_out(self, info: Any) -> None:
        inner, keys = self._source.obs, self._keys
        self.action, self.reward_shape = self._source.action, self._source.reward_shape
        places = inner.treedef.unflatten(range(len(inner.specs)))
        places = {"observation": places} if self.agents is None else places
        if self.agents is not None and "action_mask" in places and "action_mask" in keys:
            kept = [key for key in keys if key != "action_mask"]  # It is read from the info too.
            keys = {key: keys[key] for key in kept} if isinstance(keys, Mapping) else kept
        if taken := [key for key in keys if key in places]:
            raise ValueError(
                f"Collector: obs_info_keys names {taken[0]!r}, but the observation has that key "
                "already. Rename it in the info, with a wrapper."
            )
        self._columns = InfoColumns("obs_info_keys", keys, info, self.batch_size, self.agents)
        examples = self._columns.examples()
        places |= {key: len(inner.specs) + i for i, key in enumerate(examples)}
        specs = [*inner.specs, *(Spec(x.shape, x.dtype) for x in examples.values())]
        self._order = jax.tree.leaves(places)
        self.obs = SpaceLayout(jax.tree.map(specs.__getitem__, places), "obs")

    def _joined(self, obs: Leaves, info: Any, instead: Any, needed: np.ndarray) -> Leaves:
        assert self._columns is not None
        has_defaults = isinstance(self._keys, Mapping)
        leaves = obs + self._columns.read(info, instead, None if has_defaults else needed)
        return [leaves[i] for i in self._order]
