"""Checkpoints and offline datasets. Everything here runs on the host."""
