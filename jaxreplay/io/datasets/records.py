"""Reads our own records, which are taken as they are."""

from collections.abc import Iterator

import jax
import numpy as np

from jaxreplay.io import streams
from jaxreplay.io.datasets.blocks import Block
from jaxreplay.io.datasets.columns import Column, problem, read, require_length
from jaxreplay.records import Trajectory, Transition


def blocks_of(label: str, episode: Transition | Trajectory) -> Iterator[Block]:
    valid = marked = None
    if isinstance(episode, Trajectory):
        valid, marked, episode = episode.valid, episode.first, episode.transitions()
    table = jax.tree.map_with_path(
        lambda path, x: Column(label, jax.tree_util.keystr(path), x), episode
    )
    if table.terminated.shape:
        shape = (table.terminated.length, *table.terminated.shape)
        raise problem(
            label,
            f"terminated has shape {shape}, but must have only a time axis. "
            "Pass each env's steps apart, as jax.tree.map(lambda x: x[:, env], steps) gives them.",
        )
    require_length(label, table, table.reward)
    steps = read(table, 0, table.reward.length)
    steps = steps.replace(terminated=table.terminated.flags(), truncated=table.truncated.flags())
    first = np.zeros_like(steps.terminated)
    if marked is not None:
        first = Column(label, ".first", marked).flags()
    if valid is not None:
        keep = Column(label, ".valid", valid).flags()
        steps, first = jax.tree.map(lambda x: x[keep], (steps, first))
    first[:1] = True
    first[1:] |= (steps.terminated | steps.truncated)[:-1]
    for obs, next_obs in zip(*map(jax.tree.leaves, (steps.obs, steps.next_obs)), strict=True):
        first[1:] |= streams.rows_differ(obs[1:], next_obs[:-1].astype(obs.dtype, copy=False))
    length = streams.chunk_length(sum(x.row_bytes for x in jax.tree.leaves(table)))
    if 0 < len(first) <= length:
        yield Block(label, steps, first)
        return
    for start in range(0, len(first), length):
        yield Block(label, *streams.slice_leaves((steps, first), start, start + length))
