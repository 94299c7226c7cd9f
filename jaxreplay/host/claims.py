"""Who is stepping an env, so that two users never take each other's observations for their own."""

from __future__ import annotations

import weakref
from typing import Any

_HOLDERS: weakref.WeakValueDictionary[int, Claim] = weakref.WeakValueDictionary()
"""By the id of an env, which its claim keeps alive."""


class Claim:
    """One collector's or evaluation's hold on its envs.

    Attributes:
        lost: Someone else has reset the envs since `take`.
        exclusive: An actor's thread may step them at any moment.
    """

    def __init__(self, envs: Any):
        self._envs = _innermost(envs)
        self.lost = self.exclusive = False

    def take(self) -> None:
        """Takes the envs from whoever has them, before they are reset."""
        others = {_HOLDERS.get(id(env), self) for env in self._envs} - {self}
        if any(other.exclusive for other in others):
            raise RuntimeError(
                "Collector: these envs are being stepped by Actors, on another thread. "
                "Build other envs for evaluate, and for each collector."
            )
        for other in others:
            other.lost = True
        _HOLDERS.update({id(env): self for env in self._envs})
        self.lost = False


def _innermost(envs: Any) -> list[Any]:
    """The envs beneath all wrappers, and the members of a list or a `SyncVectorEnv`."""
    if isinstance(envs, list | tuple):
        return [inner for env in envs for inner in _innermost(env)]
    base = getattr(envs, "unwrapped", None)
    base = envs if base is None else base
    members = getattr(base, "envs", None)
    return [base, *(_innermost(members) if isinstance(members, list | tuple) else ())]
