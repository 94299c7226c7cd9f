"""Runs a module as two JAX processes of two CPU devices each, over loopback."""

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
    command = [sys.executable, "-m", module, *map(str, arguments), "--coordinator", address]
    processes = [
        subprocess.Popen(
            [*command, "--process-id", str(number)],
            cwd=Path(__file__).parents[1],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for number in range(2)
    ]
    try:
        outputs = [process.communicate(timeout=400)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], "\n".join(outputs)
    return outputs


def join_pair():
    """Connects a module that `run_pair` started."""
    _, address, _, number = sys.argv[-4:]
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address,
        2,
        int(number),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
