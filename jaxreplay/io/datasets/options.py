"""What `load_dataset` was told about the files."""

import dataclasses
from collections.abc import Mapping


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of `load_dataset` that bear on reading, once they are checked."""

    format: str | None = None
    columns: Mapping[str, str | None] = dataclasses.field(default_factory=dict)
    """The column of a role, or None for a role or a column that is to be ignored."""
    extras: Mapping[str, str | None] = dataclasses.field(default_factory=dict)
    """Each column to keep, and the observation whose row is read. None is the action's row."""
    time_limit: float | None = None
    final_obs: str | None = None
    first_row: str | None = None
    depth: int | None = None
    """The most frames in an observation, if the buffer must hold every step."""

    def ignores(self, name: str) -> bool:
        """Whether `columns` has None for this role or column."""
        return name in self.columns and self.columns[name] is None
