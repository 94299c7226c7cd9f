"""A buffer's settings and its records' description, to and from the manifest."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.buffer import Buffer
from jaxreplay.core.base import calls_of
from jaxreplay.io import trees
from jaxreplay.queue import Queue
from jaxreplay.records import PyTree
from jaxreplay.samplers import Prioritized, Uniform
from jaxreplay.storage.compression import ChangedTiles
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.stacks import FrameStack
from jaxreplay.validation.schema import Schema
from jaxreplay.views import Episodes, Items, NStep, Sequences

_PARTS: dict[str, Any] = {
    kind.__name__: kind for kind in (Items, NStep, Sequences, Episodes, Uniform, Prioritized)
}


def describe(buffer: Buffer | Queue, layout: Layout) -> dict[str, Any]:
    """The manifest's `settings`, for a state of `layout`."""
    settings = {
        "kind": "Queue" if isinstance(buffer, Queue) else "Buffer",
        "capacity": buffer.capacity,
        "num_envs": buffer.num_envs,
        "donate": bool(buffer.donate),
    }
    if isinstance(buffer, Queue):
        return settings
    # A buffer also serves a state that keeps its frames in another way, and then that way counts.
    storing = buffer.frame_stack, buffer.mean_episode_length, buffer.compression
    to_draw = calls_of("save", buffer).operations.steps_to_draw
    if not _makes(layout, *storing, to_draw, buffer.num_envs):
        obs = layout.schema.example().obs if layout.schema.episodic else None
        stacks, tiles = (_like(obs, x) for x in (layout.stacks, _as_roomy(layout, to_draw)))
        storing = stacks, layout.mean_episode_length, tiles
    frame_stack, length, compression = storing
    return settings | {
        "view": _describe_part(buffer.view),
        "sampler": _describe_part(buffer.sampler),
        "skip_oldest": buffer.skip_oldest,
        "frame_stack": trees.encode(frame_stack, dataclasses.asdict),
        "compression": trees.encode(compression, dataclasses.asdict),
        "mean_episode_length": None if length is None else float(length),
    }


def _makes(layout: Layout, *settings: Any) -> bool:
    try:
        return Layout.of(layout.schema, layout.capacity, *settings) == layout
    except ValueError:  # These settings do not fit its records.
        return False


def _as_roomy(layout: Layout, sure_steps: int) -> tuple[ChangedTiles | None, ...]:
    """The compressions, but with lower ratios where the state had more room for another view."""
    if layout.sure_steps <= sure_steps:
        return layout.compressions
    found: list[ChangedTiles | None] = []
    for number, asked in zip(layout.schema.under("obs"), layout.compressions, strict=True):
        plan = layout.tile_plans.get(number)
        ratio = plan.costs.ratio_at((plan.room + 1) / layout.frames) if plan else 0
        found.append(ChangedTiles(min(ratio, asked.ratio)) if asked and ratio >= 1 else None)
    return tuple(found)


def _like(obs: PyTree, per_leaf: tuple[Any, ...]) -> PyTree:
    return jax.tree.unflatten(jax.tree.structure(obs), per_leaf) if any(per_leaf) else None


def _describe_part(part: Any) -> dict[str, Any]:
    kind = type(part)
    if kind in _PARTS.values():
        return {kind.__name__: dataclasses.asdict(part)}
    return {"class": f"{kind.__module__}.{kind.__qualname__}"}


def is_saved_kind(settings: dict[str, Any], sampler: Any) -> bool:
    """Whether `sampler` is of a class, or a subclass of one, with the saved sampler's name."""
    ((name, content),) = settings["sampler"].items()
    saved = content.rpartition(".")[2] if name == "class" else name
    return any(kind.__name__ == saved for kind in type(sampler).__mro__)


def rebuild(settings: dict[str, Any]) -> Buffer | Queue:
    """Undoes `describe`, or raises `UnknownClass`."""
    size = settings["capacity"], settings["num_envs"]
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
