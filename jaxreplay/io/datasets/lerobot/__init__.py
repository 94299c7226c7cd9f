"""LeRobot datasets: their metadata, rows and cameras, and the source that joins them."""

from jaxreplay.io.datasets.lerobot.source import LeRobot

__all__ = ["LeRobot"]
