"""What a pass over a dataset learns that no one table shows, and how it is reported."""

import collections
import dataclasses
from collections.abc import Iterator

from jaxreplay.io.datasets.roles import ROLES


@dataclasses.dataclass
class Doubt:
    """A reason to refuse a dataset, which any of its tables can raise, confirm or dispel."""

    error: ValueError | None = None
    confirmed: bool = False
    dispelled: bool = False


@dataclasses.dataclass
class Findings:
    """What one pass over a dataset has to report."""

    formats: set[str] = dataclasses.field(default_factory=set)
    unmet: set[str] = dataclasses.field(default_factory=set)
    """The names that are to be ignored, and that no table has had so far."""
    dropped: int = 0
    """Steps with no final observation."""
    discounts: bool = False
    """Whether a discount said more than the flags do."""
    done_after: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    """The lengths of episodes whose only flag was a `done`."""
    unfinished: int = 0
    """The steps so far of the episode in which the last shard stopped."""
    mask_meanings: dict[str, set[str]] = dataclasses.field(default_factory=dict)
    """For each unused mask, the harmless meanings that have fitted every table."""
    notes: dict[str, None] = dataclasses.field(default_factory=dict)
    """Further warnings, each once."""
    hunches: dict[str, bool] = dataclasses.field(default_factory=dict)
    """Warnings that one table can dispel, and whether each still stands."""
    doubts: dict[str, Doubt] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(Doubt)
    )

    def note(self, warning: str) -> None:
        self.notes[warning] = None

    def raise_doubts(self) -> None:
        for name in self.unmet:
            raise ValueError(
                f"load_dataset: a key of columns is {name!r}, which is neither a column of the "
                f"dataset nor one of the roles {ROLES}."
            )
        for doubt in self.doubts.values():
            if doubt.error is not None and doubt.confirmed and not doubt.dispelled:
                raise doubt.error

    def warnings(self, total: int) -> Iterator[str]:
        """The warnings for a dataset of which `total` steps were read."""
        yield from self.notes
        yield from (warning for warning, stands in self.hunches.items() if stands)
        if self.dropped:
            yield (
                f"dropped {self.dropped:,} of {total + self.dropped:,} steps, because a time "
                "limit or the end of the data came and their final observation is missing. The "
                "step before each is marked as truncated."
            )
        if self.done_after and self.done_after[longest := max(self.done_after)] > 1:
            yield (
                f"every 'done' was read as a termination, but {self.done_after[longest]:,} "
                f"episodes end after exactly {longest} steps and none later. If that is a time "
                f"limit, pass time_limit={longest}; if not, time_limit=math.inf."
            )
