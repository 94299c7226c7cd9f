"""The arguments of `Archive.add`, and their checks."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay.backend.meshes import is_explicitly_sharded
from jaxreplay.core.kinds import Argument, Site, Split
from jaxreplay.records import PyTree
from jaxreplay.validation import arguments, records
from jaxreplay.validation.casting import cast_device_value
from jaxreplay.validation.schema import Schema


class Offer(NamedTuple):
    """`M` records. Once checked, each array has `M` rows."""

    leaves: list[Any]
    """In the schema's order."""
    score: Any
    mask: Any
    priority: Any


def offer_from_host(
    where: str, schema: Schema, given: PyTree, score: Any, mask: Any, priority: Any
) -> Offer:
    """Flattens the records, and casts host values."""
    pairs = zip(schema.leaves, records.record_leaves(where, schema, given), strict=True)
    return Offer(
        [records.leaf_from_host(where, "records", leaf, x) for leaf, x in pairs],
        None if score is None else _score_from_host(where, "score", score),
        arguments.mask_from_host(where, "mask", mask),
        arguments.priority_from_host(priority),
    )


def _score_from_host(where: str, name: str, score: Any) -> Any:
    if any(isinstance(x, jax.Array) for x in jax.tree.leaves(score)):
        return jnp.asarray(score)
    array = np.asarray(score)
    if not (array.dtype.kind in "biu" or jnp.issubdtype(array.dtype, jnp.floating)):
        raise TypeError(f"{where}: {name} is {score!r}, but must be a number for each row.")
    with np.errstate(over="ignore"):  # It rounds as it would under `jit`.
        return array.astype(np.float32)


def _check_score(site: Site, name: str, score: Any) -> Array:
    score = arguments.check_per_row(site.where, name, score, site.rows)
    score = lax.stop_gradient(score).astype(jnp.float32)
    return jnp.where(score == 0, 0, score)  # `top_k` would put -0.0 below 0.0.


def _check_offer(site: Site, _: str, offer: Offer) -> Offer:
    where, pairs = site.where, list(zip(site.schema.leaves, offer.leaves, strict=True))
    if any(map(is_explicitly_sharded, jax.tree.leaves(offer))):
        raise ValueError(
            f"{where}: the records are sharded across a mesh, but an archive is not. Call it "
            "inside shard_map, or jax.device_put them first."
        )
    leads = [
        x.shape[: max(x.ndim - len(leaf.shape), 0)] for leaf, x in pairs if hasattr(x, "shape")
    ]
    if leads and min(map(len, leads)) > 1:
        raise ValueError(
            f"{where}: the records have the leading axes {leads[0]}, but must have one. Merge "
            "them, as with rp.flatten. To keep whole sequences, give init() one as the example."
        )
    site = site._replace(rows=next((x for x in leads if len(x) == 1), (1,)))
    leaves = []
    for leaf, x in pairs:
        x = records.check_leaf(where, "records", leaf, x, site.rows, f"{site.rows[0]} records")
        leaves.append(cast_device_value(where, f"records{leaf.path}", x, leaf.dtype))
    return Offer(
        leaves,
        None if offer.score is None else _check_score(site, "score", offer.score),
        arguments.check_per_row(where, "mask", offer.mask, site.rows),
        arguments.check_per_row(where, "priority", offer.priority, site.rows),
    )


SCORE = Argument(Split.BY_ROW, _score_from_host, _check_score)
"""A float32 for each row. A scalar is broadcast."""
OFFER = Argument(Split.WHOLE, check=_check_offer)
"""What `offer_from_host` gives."""
