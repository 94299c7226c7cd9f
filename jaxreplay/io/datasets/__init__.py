"""Offline datasets, in and out."""
