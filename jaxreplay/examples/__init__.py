"""Whole agents to run and to copy: `python -m jaxreplay.examples.<name> --help`."""

from jaxreplay.validation.settings import require

# Checked here, so that each example can import these as a user's program would.
require("optax", "examples")
require("tqdm", "examples")
