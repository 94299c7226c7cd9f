"""The kinds of argument and result that calls have: how each is checked, and split among shards."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxreplay.validation import arguments, records
from jaxreplay.validation.schema import Schema


class Site(NamedTuple):
    """What the checks of one call go by."""

    where: str
    schema: Schema
    num_envs: int
    static: dict[str, Any]
    rows: tuple[int, ...] = ()
    """The shape of the call's index."""


class Split(enum.Enum):
    """What each shard gets of an argument."""

    WHOLE = "all of it"
    BY_ROW = "all rows of the index, or with `local` its own"
    BY_ENV = "the steps of its envs, or with `env_ids` all of them"
    BY_BATCH = "the rows that it drew"


class Argument(NamedTuple):
    """A kind of argument that is not static."""

    split: Split
    from_host: Callable[[str, str, Any], Any] | None = None
    """`(where, name, value)`: checks a list or a NumPy array at every call, and copies it."""
    check: Callable[[Site, str, Any], Any] | None = None
    """Checks its shapes while the call is traced, and returns it as the call takes it."""


class Result(enum.Enum):
    """How the shards' results are joined. Any `Index` in them then names global envs."""

    BY_ENV = "a state, or arrays that the envs lead"
    SAME = "what is equal on all shards, as after a `psum` over `axis_name`"
    BY_ROW = "arrays that the axes of the index lead. Each row comes from the shard that holds it"
    READ = "likewise, a `Batch` that was read through the static `view`"
    DRAWN = "a `Batch` of which each shard drew a part, as the static `request` asks"
    GLOBAL = "the function is not run on each shard, but once, on global arrays"


def _check_key(site: Site, name: str, key: Any) -> Any:
    arguments.check_key(site.where, key)
    return key


def _check_option(site: Site, name: str, value: Any) -> Any:
    arguments.check_options(site.where, site.rows, **{name: value})
    return value


def _check_options(site: Site, name: str, options: dict[str, Any]) -> dict[str, Any]:
    arguments.check_options(site.where, site.rows, **options)
    return options


WHOLE = Argument(Split.WHOLE)
KEY = Argument(Split.WHOLE, lambda where, _, key: arguments.key_from_host(where, key), _check_key)
INDEX = Argument(
    Split.BY_ROW,
    arguments.index_from_host,
    lambda site, name, index: arguments.check_index(site.where, name, index),
)
"""It reaches the function as two int32 arrays of one shape. Two of them are broadcast together."""
MASK = Argument(
    Split.BY_ROW,
    arguments.mask_from_host,
    lambda site, name, x: arguments.check_per_row(site.where, name, x.astype(bool), site.rows),
)
"""A bool for each row of the index. A scalar is broadcast."""
FLAGS = Argument(Split.WHOLE, arguments.mask_from_host)
"""Bools whose shape the function checks."""
PRIORITY = Argument(
    Split.BY_ROW,
    lambda where, name, priority: arguments.priority_from_host(priority),
    lambda site, name, x: arguments.check_per_row(site.where, name, x, site.rows),
)
FRACTION = Argument(Split.BY_ROW, arguments.fraction_from_host, _check_option)
"""From 0 to 1: a scalar, or one for each row of the index."""
COUNT = Argument(
    Split.BY_ROW,
    arguments.count_from_host,
    lambda site, name, x: _check_option(site, name, arguments.check_integers(site.where, name, x)),
)
"""Likewise, an integer from 0."""
VIEW_OPTIONS = Argument(Split.BY_ROW, check=_check_options)
"""The keywords of `view.read`."""
FIELDS = Argument(
    Split.BY_ROW, check=lambda site, _, x: records.check_fields(site.schema, x, site.rows)
)
"""What `records.fields_from_host` gives."""
STEPS = Argument(
    Split.BY_ENV,
    check=lambda site, _, given: records.check_add_arguments(
        site.schema, site.num_envs, given, site.static["time_axis"]
    ),
)
"""What `records.add_arguments_from_host` gives."""
BATCHES = Argument(Split.BY_BATCH)
