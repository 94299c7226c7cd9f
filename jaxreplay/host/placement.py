"""Where collected steps go: to one device, across a mesh or processes, or nowhere."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from jaxreplay.backend.versions import no_mesh
from jaxreplay.core.blocks import as_words
from jaxreplay.host.blocks import BlockLayout, ObsSender, mesh_hidden_for
from jaxreplay.host.spaces import Leaves
from jaxreplay.host.steppers import Stepper
from jaxreplay.records import PyTree, Trajectory

T = TypeVar("T")

_PACKED_BYTES = 2**18
"""Up to this size a transfer's cost is per array, so a block is transferred whole."""


class Placement:
    """Puts leaves `[N, ...]` and `[T, N, ...]` on a device, or splits their envs over several.

    A list of `D` devices gives `[D, N / D, ...]` and `[D, T, N / D, ...]`.

    Attributes:
        first_env: Where this process's envs begin among those of all processes.
    """

    def __init__(self, device: Any, num_envs: int):
        self._parts, self._num_envs = 0, num_envs
        self._on_host = isinstance(device, str) and device == "host"
        device = None if self._on_host else device
        if isinstance(device, list | tuple | np.ndarray):
            self._parts, device = len(device), _one_part_each(list(device), num_envs)
        self._sharded = isinstance(device, NamedSharding)
        if isinstance(device, Sharding) and not self._sharded and device.num_devices == 1:
            (device,) = device.device_set
        self._targets = (device, device)
        self._shared = False
        self.first_env = 0
        if self._sharded and not self._parts:
            self._split(device, num_envs)
        elif not (device is None or self._parts or isinstance(device, jax.Device)):
            kind = "another kind of Sharding" if isinstance(device, Sharding) else repr(device)
            raise TypeError(
                f"Collector: device is {kind}, but must be a jax.Device, such as "
                "jax.devices()[0], a list of them, NamedSharding(mesh, PartitionSpec(axis)), or "
                '"host" for NumPy arrays.'
            )

    def _split(self, sharding: NamedSharding, num_envs: int) -> None:
        axis, *others = tuple(sharding.spec) or (None,)
        if any(other is not None for other in others):
            raise ValueError(
                f"Collector: device has the spec {sharding.spec}, but it must name only the mesh "
                "axis that envs are split over: PartitionSpec(axis_name). Time is added for you."
            )
        self._targets = (
            sharding.update(spec=PartitionSpec(axis)),
            sharding.update(spec=PartitionSpec(None, axis)),
        )
        self._shared = not sharding.is_fully_addressable
        names = () if axis is None else axis if isinstance(axis, tuple) else (axis,)
        count = int(np.prod([sharding.mesh.shape[name] for name in names]))
        owners: dict[int, set[int]] = {}
        indices: Any = self._targets[0].devices_indices_map((count,))
        for device, (index,) in indices.items():
            owners.setdefault(index.start or 0, set()).add(device.process_index)
        if any(len(processes) > 1 for processes in owners.values()):
            raise ValueError(
                f"Collector: {sharding.spec} repeats an env in several processes, but each "
                "process steps its own. Split the envs over every mesh axis that spans processes."
            )
        local = [shard for shard, processes in owners.items() if jax.process_index() in processes]
        if not local or num_envs % len(local):
            raise ValueError(
                f"Collector: {num_envs} envs cannot be split evenly over the {len(local)} shards "
                f"that {sharding.spec} gives this process. Use a multiple of {len(local)} envs."
            )
        self.first_env = min(local) * (num_envs // len(local))
        self._num_envs = count * (num_envs // len(local))

    def require_envs(self, where: str, num_envs: int) -> None:
        """Raises unless the steps are `[T, num_envs, ...]`."""
        if self._parts:
            raise ValueError(
                f"{where}: the collector's device is a list, which gives steps for pmap. Use "
                "collect() and your pmap, or device=NamedSharding(...) and buffer.shard(...)."
            )
        if num_envs != self._num_envs:
            raise ValueError(
                f"{where}: the buffer has {num_envs} envs, but the collector has {self._num_envs}. "
                f"Build it with num_envs={self._num_envs}, or use collect() and "
                "extend(env_ids=...)."
            )

    def sender(self) -> ObsSender | None:
        """A sender to the device, if there is only one."""
        return None if self._sharded or self._on_host else ObsSender(self._targets[0])

    def can_unpack(self, rows: BlockLayout) -> bool:
        """Whether a block can go to the device as one array."""
        return rows.can_unpack and not self._sharded

    def is_small(self, block: np.ndarray) -> bool:
        """Whether transferring it as one array is quicker than transferring its leaves."""
        return block.nbytes <= _PACKED_BYTES

    def committed(self, words: np.ndarray) -> Any:
        """`words` on the one device, if that was given."""
        return words if self._targets[0] is None else jax.device_put(words, self._targets[0])

    def trajectory(
        self, stepper: Stepper, rows: BlockLayout, block: np.ndarray, time_axis: bool
    ) -> Trajectory:
        """A block's steps on the device; without `time_axis`, its only step."""
        if not self._on_host and self.is_small(block) and self.can_unpack(rows):
            with mesh_hidden_for(self._targets[0]):
                steps = rows.unpacker(self._targets[0])(as_words(block, time_axis))
        else:
            steps = rows.treedef.unflatten(self.put(rows.leaves(block, time_axis), time_axis))
        if stepper.sender is None:
            return steps
        sent = stepper.sender.take(len(block), time_axis)
        obs, next_obs = map(stepper.source.obs.treedef.unflatten, sent)
        return steps.replace(obs=obs, next_obs=next_obs)

    def put(self, leaves: Leaves, time_axis: bool) -> list[Any]:
        """Transfers arrays that nobody writes again."""
        if self._on_host:
            return leaves
        target = self._targets[time_axis]
        if self._parts:
            axis = int(time_axis)
            leaves = [np.stack(np.split(leaf, self._parts, axis)) for leaf in leaves]
        if self._shared:
            return [jax.make_array_from_process_local_data(target, leaf) for leaf in leaves]
        return list(jax.device_put(leaves, target))

    def locally(self, call: Callable[..., T], params: PyTree, *args: Any) -> T:
        """Calls with this process's copy of `params`, so that its policy waits for no other."""
        if not self._shared:
            return call(params, *args)
        with no_mesh():  # The user's may span processes.
            return call(jax.tree.map_with_path(_local_copy, params), *args)


def _one_part_each(devices: list[Any], num_envs: int) -> NamedSharding:
    """The sharding of `pmap`'s arguments."""
    is_local = [
        isinstance(x, jax.Device) and x.process_index == jax.process_index() for x in devices
    ]
    if not (devices and all(is_local)) or len(set(devices)) < len(devices):
        raise TypeError(
            f"Collector: device is {devices}, but a list must hold devices of this process, each "
            "once, such as jax.local_devices()."
        )
    if num_envs % len(devices):
        raise ValueError(
            f"Collector: {num_envs} envs cannot be split evenly over {len(devices)} devices. "
            f"Use a multiple of {len(devices)} envs."
        )
    return NamedSharding(Mesh(devices, ("devices",)), PartitionSpec("devices"))


def _local_copy(path: Any, leaf: Any) -> Any:
    if not isinstance(leaf, jax.Array) or leaf.is_fully_addressable:
        return leaf
    if not leaf.is_fully_replicated:
        raise ValueError(
            f"Collector: params{jax.tree_util.keystr(path)} is split across processes, but each "
            "runs the policy alone. Replicate it: NamedSharding(mesh, PartitionSpec())."
        )
    return leaf.addressable_data(0)
