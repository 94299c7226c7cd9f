"""Runs a command in a network namespace that has only the loopback. It needs Linux.

Usage: python benchmarks/loopback.py COMMAND ...

As Ray starts, it asks cloud metadata addresses where it is, even with usage statistics off, unless
it finds ~/ray_bootstrap_config.yaml. Its ports also accept any caller. So the tests and the
benchmarks start Ray only under this script.
"""

import os
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

BOOTSTRAP_FILE = "ray_bootstrap_config.yaml"
_INSIDE = "--inside-namespace"
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def is_isolated() -> bool:
    """Returns whether this process may start Ray."""
    return (
        os.environ.get("RAY_USAGE_STATS_ENABLED") == "0"
        and (Path.home() / BOOTSTRAP_FILE).exists()
        and [name for _, name in socket.if_nameindex()] == ["lo"]
    )


def run_isolated(command: list[str]) -> int:
    """Runs `command` with a new home folder, which also gets Ray's logs. Returns its status."""
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        Path(home, BOOTSTRAP_FILE).write_text("provider: {type: local}\n")
        environment = os.environ | {
            "HOME": home,
            "JAX_PLATFORMS": "cpu",
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray then takes 127.0.0.1 as its address.
        }
        environment.pop("RAY_ADDRESS", None)
        inside = [sys.executable, __file__, _INSIDE, *command]
        return subprocess.call([*unshare, *inside], env=environment)


def _bring_up_loopback() -> None:
    """Does what `ip link set lo up` does, on machines that lack `ip` too."""
    import fcntl  # Windows has none, and its tests import this module.

    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


if __name__ == "__main__":
    if not sys.argv[1:]:
        sys.exit(__doc__)
    if sys.argv[1] != _INSIDE:
        sys.exit(run_isolated(sys.argv[1:]))
    _bring_up_loopback()
    os.execvp(sys.argv[2], sys.argv[2:])
