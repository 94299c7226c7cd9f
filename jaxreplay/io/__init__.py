"""Checkpoints and offline datasets. Everything here runs on the host."""

from jaxreplay.io.checkpoints.loading import load
from jaxreplay.io.checkpoints.saving import save
from jaxreplay.io.datasets.exporting import export_episodes, export_minari
from jaxreplay.io.datasets.importing import load_dataset

__all__ = ["export_episodes", "export_minari", "load", "load_dataset", "save"]
