"""The returns and lengths of episodes, summed as their steps arrive."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from jaxreplay.host.envs.base import StepResult, env_info


class Episode(NamedTuple):
    """An episode that has ended, as `Collector.episodes` lists them.

    Attributes:
        return_: The plain sum of its rewards: a float, or an array shaped like one reward.
        length: Its number of steps.
        env: The env that it ran in, counted within the collector.
        info: The info of its last step.

    Example:
        >>> episodes = [rp.Episode(9.0, 9, env=0, info={}), rp.Episode(12.0, 12, env=1, info={})]
        >>> float(np.mean([episode.return_ for episode in episodes]))
        10.5
    """

    return_: Any
    length: int
    env: int
    info: dict[Any, Any]


class EpisodeTally:
    """The running sums of each env's open episode. Unless `fresh`, those began earlier."""

    def __init__(self, num_envs: int, reward_shape: tuple[int, ...], fresh: bool):
        self.num_steps = 0
        self._returns = np.zeros((num_envs, *reward_shape))
        self._lengths = np.zeros(num_envs, np.int64)
        self._partial = set() if fresh else set(range(num_envs))

    def add(self, step: StepResult, ended: list[Episode]) -> None:
        """Counts one step of a batch of envs, and appends the episodes that it ends."""
        returns, lengths, ids = self._returns, self._lengths, step.ids
        if ids is None:
            returns += step.reward
            lengths += 1
        else:
            returns[ids] += step.reward
            lengths[ids] += 1
        self.num_steps += len(step.valid)
        # Undoing the few steps that are not valid is quicker than masking all the others.
        for row in step.restarts.nonzero()[0].tolist():
            env = row if ids is None else ids.item(row)
            if not step.valid[row]:
                self.num_steps -= 1
            elif env not in self._partial:
                total = returns.item(env) if returns.ndim == 1 else returns[env].copy()
                if (info := step.final_infos.get(row)) is None:
                    info = env_info(step.info, row, len(step.valid)) if step.info else {}
                ended.append(Episode(total, lengths.item(env), env, info))
            if self._partial and (step.terminated[row] or step.truncated[row]):
                self._partial.discard(env)
            returns[env] = lengths[env] = 0
