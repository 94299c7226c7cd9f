"""`Archive`: the public calls. Each calls the pure function of its name in `calls.py`."""

import dataclasses
from typing import Literal

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxreplay.archive import calls
from jaxreplay.archive.calls import offer_from_host
from jaxreplay.backend.memory import to_host
from jaxreplay.core import calls as buffer_calls
from jaxreplay.core import sampling
from jaxreplay.core.base import Container
from jaxreplay.core.setup import Setup
from jaxreplay.core.state import Kind, State, require_usable
from jaxreplay.inspection.check import raise_faults
from jaxreplay.records import Batch, Index, PyTree
from jaxreplay.samplers.base import Sampler
from jaxreplay.samplers.uniform import Uniform
from jaxreplay.storage.layout import Layout
from jaxreplay.validation.arguments import require_eager
from jaxreplay.validation.records import fields_from_host
from jaxreplay.validation.schema import Schema
from jaxreplay.validation.settings import (
    check_choice,
    check_hashable_instance,
    check_shape_setting,
)
from jaxreplay.views.base import Items


@dataclasses.dataclass(frozen=True)
class Archive(Container):
    """Keeps a uniform sample of all records, or the best-scoring ones. Any pytree is a record.

    In an `Index` of an archive, `env` is the record's slot, which is its row in `read_all`, and
    `position` is how many records were offered before it. It is stale once the record has been
    evicted.

    Args:
        capacity: The records stored.
        keep: With `"uniform"`, each record ever offered is stored with the same chance. With
            `"best"`, those with the highest scores are stored, and of equal ones the earlier.
        sampler: Which records are sampled: `Uniform`, `Prioritized` or one of your own.
        donate: Called eagerly, reuse the old state's memory. If false, each call copies it.

    Example:
        >>> archive = rp.Archive(2, keep="best")
        >>> state = archive.add(archive.init(0), np.arange(4), score=[-9.0, -1.0, -5.0, 2.0])
        >>> archive.read_all(state).data.tolist()
        [1, 3]
    """

    keep: Literal["uniform", "best"] = "uniform"
    _: dataclasses.KW_ONLY
    sampler: Sampler = dataclasses.field(default_factory=Uniform)
    donate: bool = True

    _empty_state = staticmethod(calls.empty_state)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("Archive", "keep", self.keep, ("uniform", "best"))
        check_hashable_instance("Archive", "sampler", self.sampler, Sampler, "rp.Uniform()")

    def add(
        self,
        state: State,
        records: PyTree,
        key: Array | None = None,
        *,
        score: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        priority: ArrayLike | None = None,
    ) -> State:
        """Offers `M` records, as if one after the other.

        Args:
            state: Donated, if the call is eager.
            records: Leaves `[M, ...]`. `M` may exceed the capacity.
            key: A new PRNG key, for `keep="uniform"`. `keep="best"` has no use for it.
            score: `[M]`, for `keep="best"`. It is rounded to float32, and keeps its sign. A
                record whose score is NaN is left out, and counted for `check`.
            mask: `[M]` bool. Rows where it is false are not offered.
            priority: `[M]`, for the sampler. By default, the largest seen so far.
        """
        where = "Archive.add"
        schema = self._setup.check_state(where, state)
        if score is not None:
            self._require_scores(where)
        elif self.keep == "best":
            raise TypeError(f"{where}: keep='best' needs score=, with one number per record.")
        elif key is None:
            raise TypeError(
                f"{where}: keep='uniform' chooses at random, so it needs a new key at each call, "
                "as in add(state, records, key)."
            )
        offer = offer_from_host(where, schema, records, score, mask, priority)
        return calls.add(self._setup, state, offer, key, where=where)

    def sample(
        self,
        state: State,
        key: Array,
        batch_size: int | tuple[int, ...],
        *,
        beta: ArrayLike | None = None,
        replace: bool = True,
    ) -> Batch:
        """Samples a `Batch` of `[batch_size]`. The arguments are those of `Buffer.sample`.

        With nothing to sample, an eager call raises `ValueError`. Under a trace, no row is `valid`.
        """
        shape = check_shape_setting("sample", "batch_size", batch_size)
        request = sampling.Request(shape, calls.NoData(), self.sampler, bool(replace), False, 0)
        batch, margin = calls.sample(self._setup, state, key, beta, request=request)
        if sampling.found_nothing(state, request, margin):
            raise ValueError(
                f"sample: there is nothing to sample. The archive has {self.size(state)} records, "
                f"and {self.sampler} allows none of them. Add more."
            )
        return batch

    def read(self, state: State, index: Index) -> Batch:
        """Reads a `Batch` shaped like `index`. A stale row is zeros, and not `valid`."""
        return calls.read(self._setup, state, index)

    def read_all(self, state: State) -> Batch:
        """Reads a `Batch` of `[capacity]`, by slot. The first `size` rows are `valid`."""
        return calls.read_all(self._setup, state)

    def write(
        self, state: State, index: Batch | Index, fields: PyTree, *, mask: ArrayLike | None = None
    ) -> State:
        """Overwrites any leaves at a batch's valid rows, or at an index, as `Buffer.write` does.

        Stale rows are skipped, and of duplicates the last wins. Indices and scores stay.
        """
        values = fields_from_host(self._setup.check_state("write", state), fields)
        index, valid = (index.index, index.valid) if isinstance(index, Batch) else (index, None)
        return calls.write(self._setup, state, index, values, mask, valid)

    def scores(self, state: State, index: Index) -> Array:
        """Returns each record's score as float32, or minus infinity where the index is stale."""
        self._require_scores("scores")
        return calls.scores(self._setup, state, index)

    def update_scores(
        self, state: State, index: Index, score: ArrayLike, *, mask: ArrayLike | None = None
    ) -> State:
        """Sets the scores that later adds must beat. No record is evicted until one does.

        Stale rows are skipped, NaN is left out and counted, and of duplicates the last wins.
        """
        self._require_scores("update_scores")
        return calls.update_scores(self._setup, state, index, score, mask)

    def update_priorities(
        self, state: State, index: Index, priority: ArrayLike, *, mask: ArrayLike | None = None
    ) -> State:
        """Sets the sampler's priorities, as `Buffer.update_priorities` does.

        They decide what is sampled, and never what is kept.
        """
        return calls.update_priorities(self._setup, state, index, priority, mask)

    def after(self, state: State, *batches: Batch) -> State:
        """Returns the same state, whose next change waits until `batches` have been read.

        Inside one `jit`, call it between a `sample` and an `add` that does not depend on it, or XLA
        copies the records. Eagerly it does nothing.
        """
        return buffer_calls.after(self._setup, state, batches)

    def stats(self, state: State) -> dict[str, Array]:
        """Returns scalars to log: `size`, `fill`, the records `offered` as float32, the `faults`
        that `check` reports, and the sampler's own."""
        return calls.stats(self._setup, state)

    def check(self, state: State) -> None:
        """*Host.* Raises `ValueError` if a bad score, priority or mask was left out.

        It also takes the batched states of `vmap` and `pmap`.
        """
        require_usable("check", state, batched=True)
        require_eager("check")
        own = self._setup.state_settings(state.store.layout.schema)
        if mismatch := state.settings.mismatch_with(own):
            raise ValueError(f"check: this state was made for {mismatch}.")
        if number := to_host(state.ledger.nan_scores).sum(dtype=np.int64):
            raise ValueError(
                f"check: {number} scores were left out because they were NaN. clear_faults() "
                "resets this count."
            )
        raise_faults(state)

    def clear_faults(self, state: State) -> State:
        """Resets the counts that `check` reports. The records stay."""
        return calls.clear_faults(self._setup, state)

    def _make_setup(self) -> Setup:
        kind = Kind.BEST_ARCHIVE if self.keep == "best" else Kind.UNIFORM_ARCHIVE
        return Setup(Items(), self.sampler, 1, self.capacity, self.donate, kind=kind)

    def _layout(self, example: PyTree) -> Layout:
        return Layout.of(Schema.of(example, plain=True), self.capacity)

    def _require_scores(self, where: str) -> None:
        if self.keep != "best":
            raise ValueError(
                f"{where}: an archive with keep='uniform' has no scores. To keep records by score, "
                "pass keep='best' to Archive. To sample some more often, give priorities."
            )
