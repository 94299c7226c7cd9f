"""What an archive's checkpoint has beyond that of a buffer with one env: its ledger."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay.archive.archive import Archive, setup_of_archive
from jaxreplay.archive.ledger import WideCount
from jaxreplay.core import base
from jaxreplay.core.setup import Setup
from jaxreplay.core.state import State, host_cursor
from jaxreplay.io.checkpoints import arrays
from jaxreplay.io.checkpoints.folder import Folder


class SavedLedger(NamedTuple):
    """One state's entry in the manifest's `ledgers`, and its arrays."""

    offered: np.uint64
    nan_scores: np.int32
    by_slot: arrays.Arrays


def setup_of(where: str, buffer: Any) -> Setup:
    """Returns the `Setup` of anything that has checkpoints."""
    if not isinstance(buffer, base.BufferOrQueue | Archive):
        raise TypeError(
            f"{where}: buffer is a {type(buffer).__name__}, but must be an rp.Buffer, rp.Queue or "
            "rp.Archive."
        )
    return setup_of_archive(buffer) if isinstance(buffer, Archive) else base.setup_of(where, buffer)


def write_ledger(writer: arrays.Writer, data: str, name: str, state: State) -> dict[str, Any]:
    """Writes the positions and scores of the held records, and returns the manifest's entry."""
    ledger, size = jax.device_get(state.ledger), int(host_cursor(state).size[0])
    names = _array_names(size, ledger.scores is not None)
    content = {x: getattr(ledger, x).ravel()[:size] for x in names}
    return {
        "name": name,
        "offered": int(ledger.offered.high[0]) << 32 | int(ledger.offered.low[0]),
        "nan_scores": int(ledger.nan_scores[0]),
        "arrays": writer.write(f"{data}/{name}", content),
    }


def read_ledger(
    folder: Folder, path: str, entry: dict[str, Any], settings: dict[str, Any], size: int
) -> SavedLedger:
    """Undoes `write_ledger`, for a state of `size` records."""
    names = _array_names(size, settings["keep"] == "best")
    if size != min(entry["offered"], settings["capacity"]):
        raise ValueError(f"an archive that was offered {entry['offered']} records holds {size}")

    def vet(found: dict[str, Any]) -> None:
        if found != dict.fromkeys(names, ((size,), np.dtype(np.uint32))):
            raise ValueError(f"the arrays of {path} do not have a word for each record")

    by_slot = arrays.start_reading(folder, path, names, vet, entry["arrays"])()
    return SavedLedger(np.uint64(entry["offered"]), np.int32(entry["nan_scores"]), by_slot)


def with_ledger(state: State, saved: SavedLedger) -> State:
    """Gives a state, to which the saved records were added, their ledger."""
    empty = state.ledger
    words = divmod(int(saved.offered), 2**32)
    ledger = empty._replace(
        offered=WideCount(*np.array(words, np.uint32)[:, None]),
        nan_scores=np.array([saved.nan_scores]),
        **{
            name: np.pad(x, (0, empty.positions.size - len(x))).reshape(empty.positions.shape)
            for name, x in saved.by_slot.items()
        },
    )
    device = empty.positions.sharding if empty.positions.committed else None
    return state.replace(ledger=jax.device_put(ledger, device, may_alias=False))


def kind_mismatch(settings: dict[str, Any], buffer: Any) -> str | None:
    """Says why `buffer` cannot take the checkpoint, if either is an archive's."""
    saved, given = settings.get("keep"), getattr(buffer, "keep", None)
    if saved == given:
        return None
    kinds = (
        f"an Archive with keep={keep!r}" if keep else f"a {kind}"
        for keep, kind in ((saved, settings["kind"]), (given, type(buffer).__name__))
    )
    return (
        f"the checkpoint is of {', not '.join(kinds)}. Load it as it was saved, and add what "
        "read_all() gives to the other."
    )


def capacity_mismatch(manifest: dict[str, Any], archive: Archive) -> str | None:
    """Says why the saved records cannot go on in an archive of this capacity, if they cannot."""
    saved = manifest["settings"]["capacity"]
    offered = max(entry["offered"] for entry in manifest["ledgers"])
    if (held := min(offered, saved)) > archive.capacity:
        return (
            f"there are {held:,} records, but the archive holds {archive.capacity:,}. Raise its "
            "capacity, or load it as it was saved and add what read_all() gives to the smaller."
        )
    if offered > saved and archive.capacity > saved and archive.keep == "uniform":
        return (
            f"the reservoir has kept {saved:,} of {offered:,} records, so a larger one would "
            f"favour those that come next. Use a capacity of {saved:,}."
        )
    return None


def _array_names(size: int, scored: bool) -> list[str]:
    return ["positions", "scores"][: 1 + scored] if size else []
