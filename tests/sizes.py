"""The `shrink` fixture, which lets a few steps span many chunks, parts or bins."""

import pytest

_CONSTANTS = {
    "chunk_steps": "io.streams._MAX_CHUNK_STEPS",
    "chunk_bytes": "io.streams.CHUNK_BYTES",
    "part_bytes": "io.checkpoints.parts.PART_BYTES",
    "calls_per_compilation": "io.datasets.filling._CALLS_PER_COMPILATION",
    "large_array_bytes": "io.datasets.filling._LARGE_BYTES",
    "capped_reserve_bytes": "storage.layout._CAPPED_RESERVE_BYTES",
    "step_table_chunk": "inspection.step_table._CHUNK_STEPS",
    "statistics_chunk": "inspection.statistics._CHUNK_VALUES",
    "max_episodes": "plots.overview._MAX_EPISODES",
    "max_points": "plots.overview._MAX_POINTS",
    "max_bars": "plots.overview._MAX_BARS",
    "return_bins": "plots.overview._RETURN_BINS",
    "max_panels": "plots.closeups._MAX_PANELS",
}


@pytest.fixture
def shrink(monkeypatch):
    """Sets private size constants for one test, as in `shrink(chunk_steps=4)`."""

    def set_sizes(**sizes):
        for name, size in sizes.items():
            monkeypatch.setattr(f"jaxreplay.{_CONSTANTS[name]}", size)

    return set_sizes
