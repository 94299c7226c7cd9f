"""Four devices of each chip, which can be compiled for but run nothing."""

from typing import Any

from jax.experimental import topologies

# An H100 SXM, from XLA's public description of the GPU.
_H100 = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320_000_000,
    "cuda_compute_capability": "{ major: 9 }",
}
CHIPS = ("v5e", "v6e", "h100")


def devices_of(chip: str) -> list[Any]:
    if chip != "h100":
        return topologies.get_topology_desc(f"{chip}:2x2", "tpu").devices
    figures = " ".join(f"{name}: {value}" for name, value in _H100.items())
    target = (
        f'gpu_device_info {{ {figures} }} platform_name: "CUDA" '
        'dnn_version_info { major: 9 minor: 10 } device_description_str: "NVIDIA H100 80GB HBM3"'
    )
    return topologies.get_topology_desc(
        chip, "cuda", topology="1x1x4", target_config=target
    ).devices
