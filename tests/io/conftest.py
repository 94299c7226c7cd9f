"""These tests compile many small programs and run each a few times, so optimising does not pay."""

import pytest


@pytest.fixture(autouse=True)
def _quick(quick_compiles):
    pass
