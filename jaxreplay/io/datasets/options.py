"""What `load_dataset` was told about the files, and what a pass over them has to report."""

import dataclasses
from collections.abc import Mapping, Sequence


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of `load_dataset` that bear on reading, once they are checked."""

    format: str | None = None
    columns: Mapping[str, str | Sequence[str] | None] = dataclasses.field(default_factory=dict)
    extras: Mapping[str, str | None] = dataclasses.field(default_factory=dict)
    """Each column to keep, and the observation whose row is read. None is the action's row."""
    ignore: Sequence[str] = ()
    time_limit: float | None = None
    final_obs: str | None = None
    first_row: str | None = None
    image_size: tuple[int, int] | None = None
    depth: int | None = None
    """The most frames in an observation, if the buffer must hold every step as it is."""

    def lacks(self, role: str) -> bool:
        """Whether `columns` says that no column has this role."""
        return role in self.columns and self.columns[role] is None

    def ignores(self, name: str) -> bool:
        return any(is_within(name, x) for x in self.ignore)


def is_within(name: str, group: str) -> bool:
    """Whether a column is `group` or one of its entries."""
    return f"{name}/".startswith(f"{group}/")


@dataclasses.dataclass
class Pass:
    """One pass over a dataset, and what it learns that no one table shows."""

    decodes: bool = True
    """If false, a camera's pictures are read as zeros."""
    formats: set[str] = dataclasses.field(default_factory=set)
    unmet: set[str] = dataclasses.field(default_factory=set)
    """The names in `ignore` that no table has had so far."""
    rewarded: dict[bool, str] = dataclasses.field(default_factory=dict)
    """The label of a table that has rewards, and of one that has none."""
    dropped: int = 0
    """Steps with no final observation."""
    discounts: bool = False
    """Whether a discount said more than the flags do."""
    unfinished: int = 0
    """The steps so far of the episode in which the last file or group stopped."""
