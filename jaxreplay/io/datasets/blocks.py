"""`Block`: the form in which every source yields its steps."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay.io import streams
from jaxreplay.records import Transition


class Block(NamedTuple):
    """Consecutive steps, with leaves `[T, ...]`."""

    label: str
    """How messages name the place of its first step."""
    steps: Transition
    first: np.ndarray


def joined(blocks: Iterable[Block]) -> Iterator[Block]:
    """Joins small blocks that are alike, so that later stages pay by the byte."""
    label, form, room = "", None, 0
    waiting: list[list[np.ndarray]] = []

    def whole(structure: Any) -> Block:
        leaves = (
            waiting[0] if len(waiting) == 1 else map(np.concatenate, zip(*waiting, strict=True))
        )
        return Block(label, *structure.unflatten(leaves))

    for block in blocks:
        leaves, structure = jax.tree.flatten(block[1:])
        own = structure, [(x.shape[1:], x.dtype) for x in leaves]
        if form is not None and (own != form or len(block.first) > room):
            yield whole(form[0])
            waiting = []
        if not waiting:
            label, form = block.label, own
            room = streams.chunk_length(sum(x[:1].nbytes for x in leaves))
        room -= len(block.first)
        if room < len(block.first):  # Another like it would not fit.
            waiting.append(leaves)
            yield whole(structure)
            waiting, form = [], None
        else:  # The source may reuse its arrays for the next episode.
            waiting.append([x.copy() for x in leaves])
    if form is not None:
        yield whole(form[0])
