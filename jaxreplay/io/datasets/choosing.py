"""`episodes=`: which episodes a pass over a source keeps."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxreplay.validation.settings import check_int


def check_episodes(episodes: Any) -> frozenset[int] | None:
    """Returns the user's `episodes` as a set, or None for all."""
    if episodes is None:
        return None
    listed = episodes.tolist() if hasattr(episodes, "tolist") else episodes
    if isinstance(listed, str) or not isinstance(listed, Iterable):
        raise TypeError(f"load_dataset: episodes is {episodes!r}, but must be a list of numbers.")
    numbers = [check_int("load_dataset", "each of episodes", x, minimum=0) for x in listed]
    if not numbers or len(set(numbers)) < len(numbers):
        raise ValueError(
            "load_dataset: episodes= must name at least one episode, and none twice. To load them "
            "all, leave it out."
        )
    return frozenset(numbers)


@dataclasses.dataclass
class EpisodeChoice:
    """Meets a source's episodes in order, and says which to keep.

    Attributes:
        wanted: None for all.
        by_own_numbers: Whether a format's own numbers count. Those of several datasets would
            collide, so there the order does.
    """

    wanted: frozenset[int] | None = None
    by_own_numbers: bool = True
    _met: list[int] = dataclasses.field(default_factory=list)
    _found: set[int] = dataclasses.field(default_factory=set)

    def keeps(self, own_number: int | None = None) -> bool:
        """Meets the next episode."""
        if self.wanted is None:
            return True
        number = own_number if own_number is not None and self.by_own_numbers else len(self._met)
        self._met.append(number)
        if number in self.wanted:
            self._found.add(number)
        return number in self.wanted

    def kept_steps(self, first: np.ndarray) -> np.ndarray:
        """Meets the episodes that begin among the next steps. Returns a mask of those to keep."""
        goes_on = bool(self._met) and self._met[-1] in self._found
        kept = [goes_on, *(self.keeps() for _ in range(first.sum()))]
        return np.array(kept)[np.cumsum(first)]

    @property
    def has_all(self) -> bool:
        """Whether later files need not be read."""
        return self._found == self.wanted

    def require_all_found(self) -> None:
        if missing := sorted((self.wanted or set()) - self._found):
            has = f", numbered from {min(self._met)} to {max(self._met)}" if self._met else ""
            raise ValueError(
                f"load_dataset: episodes= names {missing[:10]}, which the source does not have. It "
                f"has {len(self._met):,} episodes{has}."
            )
