"""A buffer's settings and its records' description, to and from the manifest."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.archive.archive import Archive
from jaxreplay.buffer import Buffer
from jaxreplay.io import trees
from jaxreplay.queue import Queue
from jaxreplay.records import PyTree
from jaxreplay.samplers.prioritized import Prioritized
from jaxreplay.samplers.uniform import Uniform
from jaxreplay.storage.compression import ChangedTiles
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.stacks import FrameStack
from jaxreplay.validation.schema import Schema
from jaxreplay.views.base import Items
from jaxreplay.views.nstep import NStep
from jaxreplay.views.sequences import Episodes, Sequences

_PARTS: dict[str, Any] = {
    kind.__name__: kind for kind in (Items, NStep, Sequences, Episodes, Uniform, Prioritized)
}


def describe(buffer: Buffer | Queue | Archive, layout: Layout) -> dict[str, Any]:
    """The manifest's `settings`, for a state of `layout`."""
    if isinstance(buffer, Archive):
        return {
            "kind": "Archive",
            "capacity": buffer.capacity,
            "num_envs": 1,
            "donate": bool(buffer.donate),
            "keep": buffer.keep,
            "sampler": _describe_part(buffer.sampler),
        }
    settings = {
        "kind": "Queue" if isinstance(buffer, Queue) else "Buffer",
        "capacity": buffer.capacity,
        "num_envs": buffer.num_envs,
        "donate": bool(buffer.donate),
    }
    if isinstance(buffer, Queue):
        return settings
    # A buffer also serves a state that keeps its frames in another way, and then that way counts.
    storing = given = buffer.frame_stack, buffer.mean_episode_length, buffer.compression
    if not _makes(buffer, layout):
        obs = layout.schema.example().obs if layout.schema.episodic else None
        stacks, tiles = (_like(obs, x) for x in (layout.stacks, layout.compressions))
        storing = stacks, layout.mean_episode_length, tiles
    return settings | {
        "view": _describe_part(buffer.view),
        "sampler": _describe_part(buffer.sampler),
        "skip_oldest": buffer.skip_oldest,
        **_describe_storage(*storing),
        "given": _describe_storage(*given),
    }


def _describe_storage(stack: PyTree, length: float | None, compression: PyTree) -> dict[str, Any]:
    return {
        "frame_stack": trees.encode(stack, dataclasses.asdict),
        "compression": trees.encode(compression, dataclasses.asdict),
        "mean_episode_length": None if length is None else float(length),
    }


def _makes(buffer: Buffer, layout: Layout) -> bool:
    """Whether the buffer's own settings keep frames as `layout` does."""
    settings = buffer.frame_stack, buffer.mean_episode_length, buffer.compression
    try:
        own = Layout.of(
            layout.schema, layout.capacity, *settings, layout.sure_steps, buffer.num_envs
        )
    except ValueError:  # These settings do not fit its records.
        return False
    return own == layout


def has_capped_reserve(layout: Layout) -> bool:
    """Whether a state of default settings has the smaller reserve that release 0.2 gave it."""
    return layout.can_fall_short_unasked and not any(layout.stacks)


def _like(obs: PyTree, per_leaf: tuple[Any, ...]) -> PyTree:
    return jax.tree.unflatten(jax.tree.structure(obs), per_leaf) if any(per_leaf) else None


def has_saved_storage(settings: dict[str, Any], buffer: Buffer) -> bool:
    """Whether `buffer` keeps frames as the saved state did, or as the buffer given to `save`."""
    own = _describe_storage(buffer.frame_stack, buffer.mean_episode_length, buffer.compression)
    saved = {name: settings.get(name) for name in own}
    return settings["kind"] == "Buffer" and own in (saved, settings.get("given"))


def with_more_room(buffer: Buffer, layout: Layout, factor: float) -> Buffer:
    """`buffer`, with about `factor` times the frames, and the tiles for each, that `layout` has."""

    def lowered(tiles: ChangedTiles) -> ChangedTiles | None:
        return ChangedTiles(tiles.ratio / factor) if tiles.ratio >= factor else None

    reserve = layout.frames * factor - layout.capacity
    length = max(layout.depth * layout.capacity / reserve, 0.5)
    compression = jax.tree.map(lowered, buffer.compression)
    return dataclasses.replace(buffer, mean_episode_length=length, compression=compression)


def _describe_part(part: Any) -> dict[str, Any]:
    kind = type(part)
    if kind in _PARTS.values():
        return {kind.__name__: dataclasses.asdict(part)}
    return {"class": trees.class_name(kind)}


def sampler_class(settings: dict[str, Any]) -> str:
    """The saved sampler's class, with its module."""
    ((name, content),) = settings["sampler"].items()
    return content if name == "class" else trees.class_name(_PARTS[name])


def rebuild(settings: dict[str, Any]) -> Buffer | Queue | Archive:
    """Undoes `describe`, or raises `UnknownClass`."""
    size = settings["capacity"], settings["num_envs"]
    if settings["kind"] == "Archive":
        sampler = _rebuild_part(settings["sampler"])
        return Archive(size[0], settings["keep"], sampler=sampler, donate=settings["donate"])
    if settings["kind"] == "Queue":
        return Queue(*size, donate=settings["donate"])
    return Buffer(
        *size,
        view=_rebuild_part(settings["view"]),
        sampler=_rebuild_part(settings["sampler"]),
        skip_oldest=settings["skip_oldest"],
        frame_stack=trees.decode(settings["frame_stack"], lambda x: FrameStack(**x)),
        compression=trees.decode(settings.get("compression"), lambda x: ChangedTiles(**x)),
        mean_episode_length=settings["mean_episode_length"],
        donate=settings["donate"],
    )


def _rebuild_part(described: dict[str, Any]) -> Any:
    ((name, fields),) = described.items()
    if name not in _PARTS:
        raise trees.UnknownClass(fields)
    return _PARTS[name](**fields)


def describe_record(layout: Layout) -> dict[str, Any]:
    """The manifest's `record`."""
    schema, stacks = layout.schema, layout.stacks
    return {
        "structure": trees.encode(schema.example()),
        "leaves": _describe_leaves(schema),
        "stacks": [stack and dataclasses.asdict(stack) for stack in stacks],
    }


def _describe_leaves(schema: Schema) -> list[dict[str, Any]]:
    return [{"path": x.path, "shape": list(x.shape), "dtype": x.dtype.name} for x in schema.leaves]


def rebuild_record(record: dict[str, Any]) -> PyTree:
    """An example of the saved records. May raise `UnknownClass`."""
    leaves = [
        jax.ShapeDtypeStruct(tuple(x["shape"]), jnp.dtype(x["dtype"])) for x in record["leaves"]
    ]
    return trees.filled(record["structure"], leaves)


def record_mismatch(record: dict[str, Any], schema: Schema) -> str | None:
    """How records of `schema` differ from the saved ones."""
    saved, given = record["leaves"], _describe_leaves(schema)
    if (paths := [x["path"] for x in saved]) != (ours := [x["path"] for x in given]):
        found = [f"example{path} is missing" for path in paths if path not in ours]
        found += [f"example{path} was not saved" for path in ours if path not in paths]
        return "; ".join(found) or f"its leaves are in the order {paths}, not {ours}"
    for old, new in zip(saved, given, strict=True):
        if old != new:
            narrowed = old["dtype"].endswith("64") and not jax.config.jax_enable_x64
            return (
                f"record{old['path']} was saved as {old['dtype']} of shape {tuple(old['shape'])}, "
                f"not {new['dtype']} of shape {tuple(new['shape'])}"
                + (" (64-bit leaves need jax_enable_x64)" if narrowed else "")
            )
    if bool(record["stacks"]) != schema.episodic:
        return "only one of the two is an rp.Transition"
    return None
