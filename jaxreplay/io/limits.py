"""Refuses a size that a file claims, before anything is allocated for it."""

from jaxreplay.backend.memory import default_device, format_bytes, host_device, memory_of


def require_memory(where: str, what: str, size: int, fix: str) -> None:
    limits = [limit for x in (default_device(), host_device()) if x and (limit := memory_of(x))]
    if limits and size > max(limits):
        raise ValueError(
            f"{where}: {what} would need {format_bytes(size)}, but this machine has "
            f"{format_bytes(max(limits))}. {fix}"
        )
