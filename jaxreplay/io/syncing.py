"""Waits until what was written to a local disk would survive a power cut."""

import os
import sys
from pathlib import Path


def sync(descriptor: int) -> None:
    """Syncs an open file."""
    os.fsync(descriptor)
    if sys.platform == "darwin":  # There, `fsync` leaves the data in the drive's cache.
        import fcntl

        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def sync_path(path: Path) -> None:
    """Syncs a file, or a folder's list of names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync(descriptor)
    finally:
        os.close(descriptor)
