"""The public JAX calls that have another name, or another home, in an older jax."""

import importlib
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh


def _find(name: str, older_name: str) -> Any:
    module, _, attribute = name.rpartition(".")
    if not hasattr(importlib.import_module(module), attribute):
        module, _, attribute = older_name.rpartition(".")
    return getattr(importlib.import_module(module), attribute)


set_mesh = _find("jax.set_mesh", "jax.sharding.use_mesh")
current_mesh = _find("jax.sharding.get_mesh", "jax.sharding.get_abstract_mesh")
reshard = _find("jax.sharding.reshard", "jax.experimental.shard.reshard")
auto_axes = _find("jax.sharding.auto_axes", "jax.experimental.shard.auto_axes")
enable_x64 = _find("jax.enable_x64", "jax.experimental.enable_x64")
trace_state = _find("jax.extend.core.get_opaque_trace_state", "jax.core.get_opaque_trace_state")
single_device_sharding = _find(
    "jax.sharding.make_single_device_sharding", "jax.sharding.SingleDeviceSharding"
)


def no_mesh() -> AbstractContextManager[Any]:
    """Hides the mesh that the caller has set. Before jax 0.10, `set_mesh` does not take `None`."""
    return set_mesh(None if jax.__version_info__ >= (0, 10) else Mesh(np.empty((), object), ()))


def varying_zeros_like(x: Any, dtype: Any = None, shape: Any = None) -> jax.Array:
    """`jnp.zeros_like`, which from jax 0.7 varies over the same `shard_map` axes as `x`."""
    zeros = jnp.zeros_like(x, dtype, shape)
    if jax.__version_info__ >= (0, 7):
        return zeros
    axes = jax.typeof(x).vma - jax.typeof(zeros).vma
    return jax.lax.pvary(zeros, tuple(axes))  # type: ignore[attr-defined]


SPLITS_UPDATES = jax.__version_info__ >= (0, 12)
"""Whether a CPU splits even a kernel that updates an array in place among its threads."""
KEEPS_CPU_BARRIERS = jax.__version_info__ >= (0, 12)
"""Whether a CPU heeds `optimization_barrier` when it chooses its kernels."""
CAN_FUSE_CALLS = jax.__version_info__ >= (0, 12)
"""Whether a CPU can be told to compile a function into one kernel."""
