"""Describes a buffer's settings and records as JSON, and rebuilds them. Folders use it too."""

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
from jaxreplay.samplers.recency import Recency
from jaxreplay.samplers.uniform import Uniform
from jaxreplay.storage.compression import ChangedTiles
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.stacks import FrameStack
from jaxreplay.validation.schema import Schema
from jaxreplay.views.base import Items
from jaxreplay.views.nstep import NStep
from jaxreplay.views.sequences import Episodes, Sequences
from jaxreplay.views.window import Window

_BUILT_IN: dict[str, Any] = {
    kind.__name__: kind
    for kind in (Items, NStep, Sequences, Episodes, Window, Uniform, Prioritized, Recency)
}


def describe(buffer: Buffer | Queue | Archive, layout: Layout) -> dict[str, Any]:
    """Returns the manifest's `settings`, for a state of `layout`."""
    if isinstance(buffer, Archive):
        return {
            "kind": "Archive",
            "capacity": buffer.capacity,
            "num_envs": 1,
            "donate": bool(buffer.donate),
            "keep": buffer.keep,
            "sampler": _describe_component(buffer.sampler),
        }
    settings = {
        "kind": "Queue" if isinstance(buffer, Queue) else "Buffer",
        "capacity": buffer.capacity,
        "num_envs": buffer.num_envs,
        "donate": bool(buffer.donate),
    }
    if isinstance(buffer, Queue):
        return settings
    # A buffer accepts a state that stores frames differently. Then the state's way is saved.
    stored = given = buffer.frame_stack, buffer.mean_episode_length, buffer.compression
    if not _produces_layout(buffer, layout):
        obs = layout.schema.example().obs if layout.schema.episodic else None
        stacks, tiles = (_shaped_like(obs, x) for x in (layout.stacks, layout.compressions))
        stored = stacks, layout.mean_episode_length, tiles
    return settings | {
        "view": _describe_component(buffer.view),
        "sampler": _describe_component(buffer.sampler),
        "skip_oldest": buffer.skip_oldest,
        **_describe_storage(*stored),
        "given": _describe_storage(*given),
    }


def _describe_storage(stack: PyTree, length: float | None, compression: PyTree) -> dict[str, Any]:
    return {
        "frame_stack": trees.encode(stack, dataclasses.asdict),
        "compression": trees.encode(compression, dataclasses.asdict),
        "mean_episode_length": None if length is None else float(length),
    }


def _produces_layout(buffer: Buffer, layout: Layout) -> bool:
    """Whether the buffer's own settings store frames as `layout` does."""
    settings = buffer.frame_stack, buffer.mean_episode_length, buffer.compression
    try:
        own = Layout.of(
            layout.schema, layout.capacity, *settings, layout.sure_steps, buffer.num_envs
        )
    except ValueError:  # These settings do not fit its records.
        return False
    return own == layout


def _shaped_like(obs: PyTree, per_leaf: tuple[Any, ...]) -> PyTree:
    return jax.tree.unflatten(jax.tree.structure(obs), per_leaf) if any(per_leaf) else None


def has_saved_storage(settings: dict[str, Any], buffer: Buffer) -> bool:
    """Whether `buffer` stores frames as the saved state did, or as the buffer given to `save`."""
    own = _describe_storage(buffer.frame_stack, buffer.mean_episode_length, buffer.compression)
    saved = {name: settings.get(name) for name in own}
    return settings["kind"] == "Buffer" and own in (saved, settings.get("given"))


def _describe_component(part: Any) -> dict[str, Any]:
    """Describes a view or a sampler: by its fields if it is built in, or else by its class."""
    kind = type(part)
    if kind is Window:
        offsets = trees.encode(part.offsets, lambda x: list(x) if isinstance(x, range) else x)
        return {"Window": {"offsets": offsets, "pad": part.pad, "min_ahead": part.min_ahead}}
    if kind in _BUILT_IN.values():
        return {kind.__name__: dataclasses.asdict(part)}
    return {"class": trees.class_name(kind)}


def sampler_class(settings: dict[str, Any]) -> str:
    """Returns the name of the saved sampler's class, with its module."""
    ((name, content),) = settings["sampler"].items()
    return content if name == "class" else trees.class_name(_BUILT_IN[name])


def rebuild(settings: dict[str, Any]) -> Buffer | Queue | Archive:
    """Undoes `describe`, or raises `UnknownClass`."""
    size = settings["capacity"], settings["num_envs"]
    if settings["kind"] == "Archive":
        sampler = _rebuild_component(settings["sampler"])
        return Archive(size[0], settings["keep"], sampler=sampler, donate=settings["donate"])
    if settings["kind"] == "Queue":
        return Queue(*size, donate=settings["donate"])
    return Buffer(
        *size,
        view=_rebuild_component(settings["view"]),
        sampler=_rebuild_component(settings["sampler"]),
        skip_oldest=settings["skip_oldest"],
        frame_stack=trees.decode(settings["frame_stack"], lambda x: FrameStack(**x)),
        compression=trees.decode(settings.get("compression"), lambda x: ChangedTiles(**x)),
        mean_episode_length=settings["mean_episode_length"],
        donate=settings["donate"],
    )


def _rebuild_component(described: dict[str, Any]) -> Any:
    ((name, fields),) = described.items()
    if name not in _BUILT_IN:
        raise trees.UnknownClass(fields)
    if name == "Window":
        fields = fields | {"offsets": trees.decode(fields["offsets"])}
    return _BUILT_IN[name](**fields)


def describe_record(layout: Layout) -> dict[str, Any]:
    """Returns the manifest's `record`."""
    schema, stacks = layout.schema, layout.stacks
    return {
        "structure": trees.encode(schema.example()),
        "leaves": _describe_leaves(schema),
        "stacks": [stack and dataclasses.asdict(stack) for stack in stacks],
    }


def _describe_leaves(schema: Schema) -> list[dict[str, Any]]:
    return [{"path": x.path, "shape": list(x.shape), "dtype": x.dtype.name} for x in schema.leaves]


def rebuild_record(record: dict[str, Any]) -> PyTree:
    """Returns an example of the saved records, or raises `UnknownClass`."""
    leaves = [
        jax.ShapeDtypeStruct(tuple(x["shape"]), jnp.dtype(x["dtype"])) for x in record["leaves"]
    ]
    return trees.decode_with_leaves(record["structure"], leaves)


def record_mismatch(record: dict[str, Any], schema: Schema) -> str | None:
    """Says how records of `schema` differ from the saved ones, if they do."""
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
