"""The ring of frames of one observation leaf."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay.storage.arrays import NOWHERE, put, wrap
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.stacks import Split


def stack_addresses(layout: Layout, split: Split, env: Array, end: Array) -> Array:
    """Where the `[..., depth]` frames before slot `end`, in `(-ring, ring)`, are."""
    back = np.arange(-split.depth, 0, dtype=np.int32).reshape((1,) * end.ndim + (-1,))
    slot = wrap(end[..., None] + back, layout.ring)
    return (env * layout.frames_per_env(split) + (split.depth - 1))[..., None] + slot


def zero_address(layout: Layout, split: Split) -> int:
    """A frame that is never written."""
    return layout.frames_per_env(split) - 1


def write_run(
    ring: Array, layout: Layout, split: Split, env: Array, end: Array, run: Array, mask: Array
) -> Array:
    """Writes the frames `run`, `[..., k, frame_size]`, before slot `end` where `mask`."""
    frames = run.shape[-2]
    slot = wrap(end - frames, layout.ring)
    address = env * layout.frames_per_env(split) + (split.depth - 1) + slot
    ring = put(ring, jnp.where(mask, address, NOWHERE), run)
    if frames > 1:
        # A run that crosses the ring's end is written at both ends; the margins take the overhang.
        crosses = mask & (slot + frames > layout.ring)
        ring = put(ring, jnp.where(crosses, address - layout.ring, NOWHERE), run)
    return ring
