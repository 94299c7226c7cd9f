"""Runs a module as two JAX processes with CPU devices, over loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import jax


def run_pair(module, *arguments):
    """Returns both outputs. The module gets the coordinator's address and its id as flags."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = ["-m", module, *arguments, "--coordinator", address]
    return run_together(*([*command, "--process-id", number] for number in range(2)))


def run_together(*commands):
    """Runs Python with each list of arguments at once, and returns the outputs."""
    processes = [
        subprocess.Popen(
            [sys.executable, *map(str, command)],
            cwd=Path(__file__).parents[1],
            # Processes that talk can hang on programs from a cache that other tests have filled.
            env=os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for command in commands
    ]
    try:
        outputs = [process.communicate(timeout=600)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(process.returncode for process in processes), "\n".join(outputs)
    return outputs


def join_pair(devices=2):
    """Connects a module that `run_pair` started."""
    _, address, _, number = sys.argv[-4:]
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    jax.config.update("jax_disable_most_optimizations", True)
    jax.distributed.initialize(
        address,
        2,
        int(number),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
